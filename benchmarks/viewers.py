"""CPU time to open each viewer at 160x50 and to jump to its other end, at 1x and 10x the data size.

Run: python -m benchmarks.viewers
"""

import asyncio
import os
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

from benchmarks.measuring import create_temporary_environment
from crucible.config.task_spec import TaskSpec
from crucible.domain.events import OperatorMessage, SupervisorMessage
from crucible.domain.task import Task, TaskChange
from crucible.engine import service
from crucible.engine.client import EngineClient, EngineOptions
from crucible.store import Store
from crucible.ui import screens
from tests.ui.screens.driver import open_viewer

SAMPLE_LINES = Path(service.__file__).read_text().splitlines(keepends=True)
SESSION_ID = "session"


def get_cpu_seconds():
    """Include child processes, such as git."""
    return time.process_time() + sum(os.times()[2:4])


def create_large_change(environment, repository, line_count, file_count):
    """Return a change to every line of one file, in a repository with `file_count` other files."""
    old_lines = (SAMPLE_LINES * (line_count // len(SAMPLE_LINES) + 1))[:line_count]
    other_files = {f"{index // 100}/{index}.txt": "x\n" for index in range(file_count)}
    base = environment.commit_files({"big.py": "".join(old_lines)} | other_files)
    tip = environment.commit_files({"big.py": "".join(f"\t{line}" for line in old_lines)})
    base_tree, tree = map(repository.get_tree, (base, tip))
    files = repository.list_changes(base_tree, tree)
    return TaskChange(str(environment.repo), base, base_tree, tip, tree, files)


def populate_store(store, change, scale):
    """Return the id of the task that has `change`."""
    [task] = store.tasks.add([Task("", TaskSpec(goal="Rewrite it."), change=change)])
    store.tasks.add(Task("", TaskSpec(goal=f"Job {index}"), "shipped") for index in range(10_000 * scale))
    for index in range(2500 * scale):
        store.events.append(OperatorMessage(f"Message {index}"), SESSION_ID)
        store.events.append(SupervisorMessage("Some **prose** with `code` in it. " * 20), SESSION_ID)
    for _ in range(100 * scale):
        store.artifacts.write(task.id, "report.md", "Some **prose**.\n\n" * 50)
    return task.id


async def measure_viewer(viewer_coroutine, jump_key):
    """Return the CPU seconds to open the viewer, and to redraw it after `jump_key`."""
    start_seconds = get_cpu_seconds()
    async with open_viewer(viewer_coroutine, (160, 50)) as viewer:
        opened_seconds, output_length = get_cpu_seconds(), len(viewer.raw_output)
        await viewer.send_keys(jump_key)
        await viewer.wait_until(lambda: len(viewer.raw_output) > output_length)
        return opened_seconds - start_seconds, get_cpu_seconds() - opened_seconds


async def measure_viewers(environment, scale):
    project = environment.load_project()
    client = EngineClient(project, EngineOptions(is_interactive=True))
    change = create_large_change(environment, client.queries.repository, 25_000 * scale, 1000 * scale)
    with closing(Store(project)) as store:
        task_id = await store.write(populate_store, store, change, scale)
    viewers = {
        f"diff, {50_000 * scale:,} lines": (lambda: screens.show_diff(client, task_id), "G"),
        f"files, {1000 * scale:,}": (lambda: screens.show_files(client, task_id), "G"),
        f"tasks, {10_000 * scale:,}": (lambda: screens.show_tasks(client), "G"),
        f"transcript, {5000 * scale:,} events": (lambda: screens.show_transcript(client, SESSION_ID), "g"),
        f"artifacts, {100 * scale:,}": (lambda: screens.show_artifacts(client, task_id), "G"),
    }
    async with client:
        for name, (show_viewer, jump_key) in viewers.items():
            samples = sorted([await measure_viewer(show_viewer(), jump_key) for _ in range(3)])
            open_seconds, jump_seconds = samples[1]
            print(f"{name:30}open {open_seconds:5.2f} s   jump {jump_seconds:5.2f} s", flush=True)


def main():
    for scale in (1, 10):
        with (
            create_temporary_environment() as environment,
            mock.patch.dict(os.environ, environment.env, clear=True),
        ):
            asyncio.run(measure_viewers(environment, scale))


if __name__ == "__main__":
    main()
