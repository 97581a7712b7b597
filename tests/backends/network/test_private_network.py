"""Each check and station has its own ports, and still reaches the host's services."""

import asyncio
import shlex
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from crucible.backends.requests import CommandRequest
from tests.backends.runner_harness import build_shell_station
from tests.support.ports import reserve_port
from tests.support.scripted_project import wait_until

pytestmark = pytest.mark.sandboxed


def build_python_command(source):
    return shlex.join([sys.executable, "-S", "-c", f"import os, socket, time\n{source}"])


@pytest.fixture
def port():
    with reserve_port() as reserved_port:
        yield reserved_port


@pytest.fixture
def open_host_ports(environment):
    environment.configure(sandbox={"host_ports": True})


async def send_greeting(reader, writer):
    writer.write(b"hello")
    writer.close()


async def test_checks_and_station_bind_same_port_concurrently(runner_harness, environment, port):
    command = build_python_command(f"""
server = socket.create_server(("127.0.0.1", {port}))
open(f"bound-{{os.urandom(8).hex()}}", "w")
while sum(name.startswith("bound-") for name in os.listdir()) < 3:
    time.sleep(0.02)
socket.create_connection(server.getsockname())
server.accept()""")
    request = CommandRequest(command, runner_harness.execution_environment, "", 120)
    runs = [
        runner_harness.runner.run_command(replace(request, log_path=str(environment.root / name)))
        for name in "ab"
    ]

    *checks, dispatch = await asyncio.gather(
        *runs, runner_harness.run_dispatch(build_shell_station(command, timeout=120))
    )

    assert [check.exit_code for check in checks] == [0, 0] and dispatch.failure is None


@pytest.mark.parametrize(
    ("bind_address", "client_addresses"),
    [
        ("127.0.0.1", ["127.0.0.1"]),
        ("127.0.1.1", ["127.0.1.1"]),
        ("::1", ["::1"]),
        ("::", ["::1", "127.0.0.1"]),
    ],
)
async def test_host_service_is_reachable(runner_harness, open_host_ports, bind_address, client_addresses):
    family = socket.AF_INET6 if ":" in bind_address else socket.AF_INET
    listener = socket.create_server((bind_address, 0), family=family, dualstack_ipv6=bind_address == "::")
    command = build_python_command(f"""
for address in {client_addresses}:
    print(socket.create_connection((address, {listener.getsockname()[1]})).makefile().read())""")

    async with await asyncio.start_server(send_greeting, sock=listener):
        assert await runner_harness.run_check(command) == (0, "hello\n" * len(client_addresses))


async def test_service_that_starts_during_check_is_reachable(runner_harness, open_host_ports, port):
    command = build_python_command(f"""
open("started", "w")
while (client := socket.socket()).connect_ex(("127.0.0.1", {port})):
    time.sleep(0.02)
print(client.makefile().read())""")
    check_task = asyncio.create_task(runner_harness.run_check(command))
    await wait_until((runner_harness.worktree / "started").exists)

    async with await asyncio.start_server(send_greeting, "127.0.0.1", port):
        assert await check_task == (0, "hello\n")


async def test_data_sent_just_before_exit_is_delivered_and_no_descriptor_leaks(
    runner_harness, open_host_ports
):
    await runner_harness.run_check("true")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptors_before = set(Path("/proc/self/fd").iterdir())

        await runner_harness.run_check(
            build_python_command(f"socket.create_connection({listener.getsockname()}).sendall(b'last')")
        )

        await wait_until(lambda: len(list(Path("/proc/self/fd").iterdir())) <= len(descriptors_before))
        with listener.accept()[0] as connection:
            assert connection.recv(100) == b"last"


@pytest.mark.parametrize("has_private_ports", [True, False])
async def test_private_ports_setting_selects_namespace(runner_harness, environment, has_private_ports):
    environment.configure(sandbox={"private_ports": has_private_ports})

    _, output = await runner_harness.run_check("readlink /proc/self/ns/net")

    assert (output.strip() != str(Path("/proc/self/ns/net").readlink())) == has_private_ports
    assert (await runner_harness.runner.probe_sandbox()).has_private_ports == has_private_ports


@pytest.mark.parametrize("has_tun_device", [True, False])
def test_probe_of_non_root_user_falls_back_to_proxy(environment, has_tun_device):
    source = """
import asyncio
from crucible.backends.sandbox.probe import probe_sandbox
from crucible.config.sandbox import Sandbox
probe = asyncio.run(probe_sandbox(Sandbox()))
print(probe.sandbox.name, probe.network_mode, "/dev/net/tun" in probe.routing_problem)"""
    mask_command = "" if has_tun_device else "mount -t tmpfs none /dev/net &&"
    script = f'{mask_command} exec unshare --map-user=1000 --map-group=1000 "$@"'
    argv = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", sys.executable, "-c", source]

    output = subprocess.check_output(argv, text=True)

    assert output.split() == [
        "bubblewrap",
        "routed" if has_tun_device else "proxied",
        str(not has_tun_device),
    ]
