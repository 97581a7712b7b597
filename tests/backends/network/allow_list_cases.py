"""A sandbox reaches only the allowed hosts, directly or through the operator's proxy."""

import base64
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from crucible.backends.requests import CommandRequest
from crucible.backends.sandbox.network.reserved_ports import reserve_host_port
from crucible.domain.events import Answer
from tests.backends.network.remote_hosts import (
    ECHO_PORT,
    OWN_ADDRESS,
    REMOTE_ADDRESS,
    REMOTE_IPV6_ADDRESS,
    copy_stream,
    send_greeting_response,
)
from tests.backends.runner_harness import build_shell_station

ECHO_CLIENT_SOURCE = f"""
import os, socket, threading
for address in {(REMOTE_ADDRESS, REMOTE_IPV6_ADDRESS, "allowed.test")}:
    payload = os.urandom(3_000_000)
    with socket.create_connection((address, {ECHO_PORT})) as connection:
        def send_payload():
            connection.sendall(payload)
            connection.shutdown(socket.SHUT_WR)
        threading.Thread(target=send_payload).start()
        print("tcp", connection.makefile("rb").read() == payload)
    try:
        socket.create_connection((address, 444))
    except ConnectionRefusedError:
        print("refused")
    client = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    client.connect((address, {ECHO_PORT}))
    client.send(b"udp")
    print(client.recv(100).decode())
with socket.create_server(("{OWN_ADDRESS}", 3000)), socket.create_connection(("{OWN_ADDRESS}", 3000)):
    print("own-address")
"""


def build_fetch_command(*urls, options=""):
    """Return a command that prints one line for each URL: its body, or `failed`."""
    return "; ".join(f"curl -fs {options} {url} || echo failed" for url in urls)


async def run_command(runner_harness, command):
    request = CommandRequest(command, runner_harness.execution_environment, str(runner_harness.log_path), 120)
    result = await runner_harness.runner.run_command(request)
    return result, runner_harness.log_path.read_text().splitlines()


@pytest.mark.parametrize(
    ("network", "nameserver"), [(True, "local"), (["*.test", "192.0.2.0/24", REMOTE_IPV6_ADDRESS], "remote")]
)
async def test_allowed_hosts_are_reachable_over_tcp_and_udp(
    remote_hosts, runner_harness, environment, network, nameserver
):
    remote_hosts.select_nameserver(nameserver)
    environment.configure(sandbox={"network": network})

    _, lines = await run_command(runner_harness, shlex.join([sys.executable, "-Suc", ECHO_CLIENT_SOURCE]))

    assert lines == ["tcp True", "refused", "udp"] * 3 + ["own-address"]


async def test_other_hosts_get_no_connection_and_no_query(
    remote_hosts, runner_harness, environment, network_mode
):
    remote_hosts.select_nameserver("local")
    environment.configure(sandbox={"network": ["allowed.test", "*.files.test", "!denied.files.test"]})
    await remote_hosts.start_server(copy_stream, OWN_ADDRESS, 8000)
    denied_hosts = (REMOTE_ADDRESS, f"{OWN_ADDRESS}", "denied.test", "denied.files.test")
    urls = [
        f"http://{REMOTE_ADDRESS}",
        f"http://{OWN_ADDRESS}:8000",
        "https://denied.test",
        "denied.files.test",
    ]
    command = build_fetch_command(*urls, "https://allowed.test", "http://a.files.test")
    direct_command = build_fetch_command("http://192.0.2.8", options="--noproxy '*'")

    result, lines = await run_command(runner_harness, f"{command}; {direct_command}")

    assert (await runner_harness.runner.probe_sandbox()).network_mode == network_mode
    assert lines == ["failed"] * 4 + ["hello"] * 2 + ["failed"]
    assert result.denied_hosts[:4] == denied_hosts
    assert remote_hosts.queried_names == {"allowed.test", "a.files.test"}
    assert len(remote_hosts.requests) == 2


@pytest.mark.parametrize(
    ("scheme", "address"), [("http", "127.0.0.1"), ("http", "192.0.2.9"), ("socks5h", "127.0.0.1")]
)
async def test_operator_proxy_carries_only_allowed_hosts(
    remote_hosts, runner_harness, environment, scheme, address
):
    handler = remote_hosts.serve_http_proxy if scheme == "http" else remote_hosts.serve_socks_proxy
    await remote_hosts.start_server(handler, address, 3128)
    environment.configure(sandbox={"network": ["allowed.test", "files.test"]})
    environment.env.update(ALL_PROXY=f"{scheme}://user:pass%40word@{address}:3128", NO_PROXY="files.test")
    commands = [
        build_fetch_command("https://allowed.test", "http://allowed.test", "http://files.test"),
        build_fetch_command("https://denied.test", options=f"--proxy http://{address}:3128"),
        "curl -s http://denied.test; printenv ALL_PROXY",
    ]

    result, lines = await run_command(runner_harness, "; ".join(commands))

    assert lines[:4] == ["hello"] * 3 + ["failed"]
    assert "denied.test is not in sandbox.network" in lines[4] and "pass" not in lines[5]
    assert "denied.test" in result.denied_hosts
    credentials = base64.b64encode(b"user:pass@word").decode() if scheme == "http" else "user:pass@word"
    assert ["allowed.test" in text and credentials in text for text in remote_hosts.proxy_requests] == [
        True
    ] * 2


async def test_only_listed_and_unreserved_host_ports_are_reachable(
    remote_hosts, runner_harness, environment, network_mode
):
    for port in (8001, 8002, 8003):
        await remote_hosts.start_server(send_greeting_response, "127.0.0.1", port)
    environment.configure(sandbox={"host_ports": [8001, 8003]})
    urls = [f"http://127.0.0.1:{port}" for port in (8001, 8002, 8003)]
    proxy_options = "--noproxy '' --proxy http://127.0.0.1:64919"

    with reserve_host_port(8003):
        command = f"{build_fetch_command(*urls)}; {build_fetch_command(*urls, options=proxy_options)}"
        result, lines = await run_command(runner_harness, command)

    assert (lines, result.denied_hosts) == (["hello", "failed", "failed"] * 2, ("localhost:8002",))


@pytest.mark.parametrize("answer", [Answer(0), Answer(0, allow=False)])
async def test_station_connection_waits_for_one_prompt(remote_hosts, runner_harness, network_mode, answer):
    runner_harness.callbacks.answer = answer
    command = build_fetch_command("https://allowed.test", "http://allowed.test")

    result = await runner_harness.run_dispatch(build_shell_station(command))

    assert [request.host for request in runner_harness.callbacks.requests] == ["allowed.test"]
    assert result.text.split() == ["hello" if answer.allow else "failed"] * 2
    assert result.denied_hosts == (() if answer.allow else ("allowed.test",))
    assert ("sandbox.network" in runner_harness.callbacks.get_text("notice")) != answer.allow


async def test_offline_command_ignores_granted_hosts(remote_hosts, runner_harness, environment):
    environment.configure(sandbox={"network": False})
    runner_harness.execution_environment = replace(runner_harness.execution_environment, allowed_hosts=("*",))

    assert (await run_command(runner_harness, build_fetch_command("http://allowed.test")))[1] == ["failed"]


async def test_link_local_address_is_not_allowed_or_learned_by_wildcard(remote_hosts, runner_harness):
    subprocess.run(
        ["ip", "route", "add", "local", "169.254.7.7", "dev", "lo", "src", OWN_ADDRESS], check=True
    )
    await remote_hosts.start_server(copy_stream, "169.254.7.7", ECHO_PORT)
    runner_harness.execution_environment = replace(runner_harness.execution_environment, allowed_hosts=("*",))

    result, lines = await run_command(
        runner_harness, build_fetch_command(f"169.254.7.7:{ECHO_PORT}", "allowed.test")
    )

    assert lines == ["failed", "hello"]
    assert (result.denied_hosts, result.contacted_hosts) == (("169.254.7.7",), ("allowed.test",))


async def test_shared_network_gets_proxy_variables(remote_hosts, runner_harness, environment):
    environment.configure(sandbox={"private_ports": False, "network": ["allowed.test", "!denied.test"]})

    result, lines = await run_command(
        runner_harness, build_fetch_command("https://allowed.test", "denied.test")
    )

    assert (lines, result.denied_hosts) == (["hello", "failed"], ("denied.test",))
