"""A station or a check that exceeds `limits.memory` or `limits.processes` is stopped, with that reason."""

import shlex
import sys

import pytest

from tests.backends.runner_harness import build_shell_station
from tests.support.scripted_project import CHECK

ALLOCATION_COMMAND = shlex.join([sys.executable, "-Sc", "import signal; data = b'x' * 2**27; signal.pause()"])
FORK_COMMAND = "for index in $(seq 30); do sleep 600 & done; wait"


@pytest.mark.parametrize(
    ("command", "expected_setting"),
    [(ALLOCATION_COMMAND, "limits.memory=100MiB"), (FORK_COMMAND, "limits.processes=20")],
)
async def test_station_is_stopped_at_limit(runner_harness, environment, command, expected_setting):
    environment.configure(limits={"memory": "100MiB", "processes": 20})

    failure = (await runner_harness.run_dispatch(build_shell_station(command))).failure

    assert failure.kind == "resource_limit" and expected_setting in failure.cause


async def test_memory_that_forked_workers_share_counts_once(runner_harness, environment):
    environment.configure(limits={"memory": "400MiB"})
    source = "import os, time; data = b'x' * 2**26; [os.fork() for _ in range(3)]; time.sleep(0.6)"

    assert await runner_harness.run_check(shlex.join([sys.executable, "-Sc", source])) == (0, "")


async def test_stopped_check_names_limit_in_task_reason(scripted_project, environment):
    command = f"if {CHECK}; then {FORK_COMMAND}; fi"
    environment.configure(checks={"tests": command}, limits={"processes": 20, "rounds": 0})

    task = await scripted_project.run_new_task(route="quick")

    assert task.state == "stuck" and "limits.processes=20" in task.reason
