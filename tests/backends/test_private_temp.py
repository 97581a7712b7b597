"""Each check and station has its own temporary directories, and still sees what it needs in the host's."""

import asyncio
import shutil
import socket
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from tests.backends.runner_harness import build_shell_station


@pytest.fixture
def create_host_directory():
    """Yield a function that creates a directory directly under /tmp."""
    directories = []

    def create_directory():
        directories.append(Path(tempfile.mkdtemp(prefix="crucible-test-", dir="/tmp")))
        return directories[-1]

    yield create_directory
    for directory in directories:
        shutil.rmtree(directory)


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("is_sandboxed", [pytest.param(True, marks=pytest.mark.sandboxed), False])
async def test_concurrent_check_and_station_do_not_share_temp_files(
    runner_harness, environment, is_sandboxed
):
    environment.configure(sandbox={"enabled": is_sandboxed})
    name = uuid.uuid4().hex
    directories = ["$TMPDIR", "/tmp", "/var/tmp"] if is_sandboxed else ["$TMPDIR"]
    paths = " ".join(f"{directory}/{name}" for directory in directories)

    def build_script(own_name, other_name):
        wait_script = f"touch {own_name}; until [ -e {other_name} ]; do sleep 0.02; done"
        return f"echo {own_name} | tee {paths} > /dev/null; {wait_script}; cat {paths}"

    check_task = asyncio.create_task(runner_harness.run_check(build_script("check", "station")))
    request = runner_harness.build_request(build_shell_station(build_script("station", "check")))
    result = await runner_harness.runner.run_dispatch(replace(request, log_path=""), runner_harness.callbacks)

    assert result.text.split() == ["station"] * len(directories)
    assert (await check_task)[1].split() == ["check"] * len(directories)
    assert not list(environment.tmp.iterdir()) and not Path("/tmp", name).exists()


@pytest.mark.sandboxed
async def test_output_of_earlier_run_is_hidden(runner_harness, create_host_directory):
    output_file = create_host_directory() / "report.txt"
    output_file.write_text("stale\n")
    script = f"mkdir {output_file.parent} && echo new >> {output_file} && cat {output_file}"

    assert await runner_harness.run_check(script) == (0, "new\n")
    assert output_file.read_text() == "stale\n"


@pytest.mark.sandboxed
async def test_toolchains_and_caches_under_tmp_are_visible(
    runner_harness, environment, create_host_directory
):
    on_path, linked, named, cache, aliases = (create_host_directory() for _ in range(5))
    for toolchain in (on_path, linked, named):
        write_program(toolchain / "bin/tool", f"cat {toolchain}/version")
        (toolchain / "version").write_text("1\n")
    (environment.bin / "linked-tool").symlink_to(linked / "bin/tool")
    alias = aliases.with_suffix(".link")
    alias.symlink_to(on_path)
    environment.env.update(PATH=f"{alias}/bin:{environment.env['PATH']}", TOOL_CACHE=str(cache))
    del environment.env["CRUCIBLE_SANDBOX_WRITABLE"]
    (cache / "entry").write_text("2\n")
    script = f"tool; linked-tool; {named}/bin/tool; cat $TOOL_CACHE/entry; ! touch {on_path}/a"
    script = f"exec 2> /dev/null; rm $TOOL_CACHE/entry; {script}"

    try:
        assert await runner_harness.run_check(script) == (0, "1\n1\n1\n2\n")
    finally:
        alias.unlink()


@pytest.mark.sandboxed
async def test_sibling_of_checkout_in_tmp_is_visible(runner_harness, create_host_directory):
    checkout, library = create_host_directory(), create_host_directory()
    (library / "package.json").write_text("{}")
    runner_harness.execution_environment = replace(
        runner_harness.execution_environment, checkout=str(checkout)
    )

    assert await runner_harness.run_check(f"cd {checkout} && cat ../{library.name}/*.json") == (0, "{}")


@pytest.mark.sandboxed
async def test_database_socket_under_tmp_is_reachable(runner_harness, create_host_directory):
    socket_path = str(create_host_directory() / ".s.PGSQL.5432")
    source = f"import socket; socket.socket(socket.AF_UNIX).connect('{socket_path}')"

    with socket.create_server(socket_path, family=socket.AF_UNIX):
        assert await runner_harness.run_check(f'{sys.executable} -S -c "{source}"') == (0, "")
