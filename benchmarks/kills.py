"""Sends SIGKILL to `crucible work` at random times, and checks that each task is merged exactly once.

Every second kill targets the whole process group.
Run: python -m benchmarks.kills [KILL_COUNT]
"""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from unittest import mock

from benchmarks.measuring import CRUCIBLE, create_temporary_environment, time_command
from crucible.config.task_spec import TaskSpec
from crucible.domain.task import OPEN_STATES
from crucible.engine.client import EngineClient
from tests.support.scripted_project import FIXED, ScriptedProject

WORK_COMMAND = [*CRUCIBLE, "work", "--approve", "ship"]
OPEN_TASK_COUNT = 3


def refill_queue(client):
    missing_count = OPEN_TASK_COUNT - len(client.queries.list_task_rows(OPEN_STATES))
    asyncio.run(client.create_tasks([TaskSpec(goal="Add a file.")] * missing_count))


def kill_work_process(client, delay_seconds, send_signal):
    """Start `work`, and kill it `delay_seconds` after its first event. Return False if it exited first."""
    initial_sequence = client.queries.get_last_sequence()
    with subprocess.Popen(
        WORK_COMMAND,
        cwd=client.project.root,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        while client.queries.get_last_sequence() == initial_sequence and process.poll() is None:
            time.sleep(0.005)
        time.sleep(delay_seconds)
        if process.poll() is not None:
            return False
        send_signal(process.pid, signal.SIGKILL)
    return True


def assert_merged_once(environment, client, tasks):
    commit_counts = Counter(
        environment.run_git("log", "--format=%(trailers:key=Crucible-Task,valueonly)").split()
    )
    assert commit_counts == {row.id: 1 for row in client.queries.list_task_rows()}
    assert commit_counts == {task.id: 1 for task in tasks}
    for task in tasks:
        dispatches = client.queries.list_dispatches(task.id)
        finished_counts = Counter(dispatch.station for dispatch in dispatches if dispatch.state == "done")
        assert finished_counts == dict.fromkeys(("build", "review", "verify", "ship"), 1), task.id
        assert client.records.audit_task(task.id).ok, task.id
    assert environment.run_git("status", "--porcelain") == ""
    environment.run_git("fsck", "--no-dangling")


def main(target_kill_count=200):
    rng, kill_count = random.Random(1), 0
    with (
        create_temporary_environment() as environment,
        mock.patch.dict(os.environ, environment.env, clear=True),
    ):
        environment.commit_files({"calc.py": FIXED}, "Start")
        ScriptedProject(environment).script_station("build", {"write": {"{task}.txt": "{task}\n"}})
        with closing(EngineClient(environment.load_project())) as client:
            refill_queue(client)
            full_run_seconds = time_command(environment, WORK_COMMAND)
            while kill_count < target_kill_count:
                refill_queue(client)
                send_signal = os.killpg if kill_count % 2 else os.kill
                if kill_work_process(client, rng.uniform(0, full_run_seconds * 0.6), send_signal):
                    kill_count += 1
                stopped_tasks = client.queries.list_task_rows(["waiting", "stuck"])
                assert not stopped_tasks, stopped_tasks
            time_command(environment, WORK_COMMAND)
            tasks = client.queries.list_tasks(["shipped"])
            assert_merged_once(environment, client, tasks)
    print(f"{kill_count} kills: {len(tasks)} tasks merged once each, audits passed, no dispatch repeated")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
