"""The time that 50,000 files add between stations, and to the start of a second task.

Run: python -m benchmarks.large_repository
"""

import asyncio
import os
import statistics
import time
from unittest import mock

from benchmarks.measuring import create_temporary_environment, measure_medians, print_ratio, time_command
from crucible.config.task_spec import TaskSpec
from crucible.domain.events import DispatchProgress, DispatchStarted
from tests.support.scripted_project import BROKEN, FIXED, ScriptedProject, create_and_advance_task

FILE_COUNT, RUN_COUNT = 50_000, 5


async def time_task_stages(scripted_project):
    """Return the seconds until build starts, from its reply to review, and from the last reply to the end."""
    starts, replies = [], {}

    def record_timestamp(event):
        if isinstance(event, DispatchStarted):
            starts.append(time.perf_counter())
        elif isinstance(event, DispatchProgress):
            replies[len(starts)] = time.perf_counter()

    async with scripted_project.create_client(approve=["ship"]) as client:
        with client.subscribe_to_local_events(record_timestamp):
            start_time = time.perf_counter()
            task = await create_and_advance_task(client, TaskSpec(goal="Fix add.", route="quick"))
            end_time = time.perf_counter()
    assert task.state == "shipped", task.reason
    return starts[0] - start_time, starts[1] - replies[1], end_time - replies[len(starts)]


def measure_repository(file_count):
    with (
        create_temporary_environment() as environment,
        mock.patch.dict(os.environ, environment.env, clear=True),
    ):
        environment.write_files(
            {f"src/{index % 50}/{index % 1000}/file{index}.txt": f"{index}\n" for index in range(file_count)}
            | {"calc.py": BROKEN}
        )
        environment.run_git("add", ".")
        environment.run_git("-c", "gc.auto=0", "commit", "-qm", "Start")
        environment.run_git("gc", "-q")
        scripted_project = ScriptedProject(environment)
        scripted_project.script_station("build", {"write": {"calc.py": FIXED + "# {task}\n"}})
        runs = [asyncio.run(time_task_stages(scripted_project)) for _ in range(RUN_COUNT + 1)][1:]
        worktree_numbers = iter(range(RUN_COUNT + 1))
        git_seconds = measure_medians(
            RUN_COUNT,
            status=lambda: time_command(environment, ["git", "status"]),
            add=lambda: time_command(
                environment,
                ["git", "worktree", "add", "--detach", environment.tmp / str(next(worktree_numbers))],
            ),
        )
    return *map(statistics.median, zip(*runs, strict=True)), git_seconds


def main():
    _, small_review, small_ship, _ = measure_repository(0)
    start, review, ship, git_seconds = measure_repository(FILE_COUNT)
    print_ratio(
        "added time from build to review, against git status", review - small_review, git_seconds["status"], 2
    )
    print_ratio(
        "added time from review to delivery, against git status", ship - small_ship, git_seconds["status"], 2
    )
    print_ratio("a second task's start, against git worktree add", start, git_seconds["add"], 0.2)


if __name__ == "__main__":
    main()
