"""Importing and scheduling 10,000 tasks against 1,000, and `status` with a million events against none.

Scheduling is `work --dry-run`, which takes every task through the scheduler that `work` uses.

Run: python -m benchmarks.queue_scale
"""

import compileall
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import crucible
from tests.support.isolated_environment import IsolatedEnvironment

RUN_COUNT = 5
EVENT_COUNT = 1_000_000


def build_plan(task_count):
    """Return a YAML plan with dependencies, priorities, limited lanes, epics and overlapping scopes."""
    rng, lines = random.Random(7), ["tasks:"]
    for number in range(task_count):
        dependencies = ", ".join(
            f"t{index}" for index in rng.sample(range(number), min(number, rng.randrange(3)))
        )
        lines += [
            f"  - id: t{number}",
            f"    goal: Make part {number} of the product do what its specification says.",
            f"    depends_on: [{dependencies}]",
            f"    priority: {rng.choice(['critical', 'high', 'normal', 'low'])}",
            f"    lane: {rng.choice(['db', 'web', 'core'])}",
            f"    epic: epic-{number // 100}",
            f"    allowed_paths: [src/area{rng.randrange(20)}/**, tests/test_{number}.py]",
        ]
    return "\n".join(lines)


def time_crucible(environment, *command):
    start_time = time.perf_counter()
    process = environment.run_crucible(*command)
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - start_time, process.stdout


def create_environment(directory):
    environment = IsolatedEnvironment(Path(tempfile.mkdtemp(dir=directory)).resolve())
    environment.commit_files({"README.md": "# Sample\n"})
    environment.configure(limits={"lanes": {"db": 1, "web": 2}})
    time_crucible(environment, "status")
    return environment


def time_queue_preview(environment, task_count):
    environment.write_files({"plan.yaml": build_plan(task_count)})
    import_seconds, _ = time_crucible(environment, "task", "import", "plan.yaml")
    schedule_seconds, output = time_crucible(environment, "work", "--dry-run")
    assert output.count("Make part") == task_count
    return import_seconds + schedule_seconds


def add_history(environment):
    """Duplicate the stored events up to `EVENT_COUNT`, and add five priced dispatches for each task."""
    with closing(sqlite3.connect(environment.data_dir / "crucible.db")) as connection, connection:
        while missing_count := EVENT_COUNT - connection.execute("SELECT count(*) FROM events").fetchone()[0]:
            columns = "task_id, time, data, hash"
            connection.execute(
                f"INSERT INTO events ({columns}) SELECT {columns} FROM events LIMIT ?", [missing_count]
            )
        for _ in range(5):
            connection.execute(
                "INSERT INTO usage (time, task_id, model, input, output, cached, cost, seconds) "
                "SELECT updated, id, 'model', 1000, 100, 0, 0.01, 1 FROM tasks"
            )


def main():
    compileall.compile_dir(Path(crucible.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        empty, small, large = create_environment(directory), [], []
        for _ in range(3):
            small.append(time_queue_preview(create_environment(directory), 1000))
            large.append(time_queue_preview(full := create_environment(directory), 10_000))
        print(f"Import and schedule: 1,000 tasks {min(small):.2f}s, 10,000 tasks {min(large):.2f}s")
        print(f"ratio {min(large) / min(small):.1f} (goal: at most 12; best of 3)")
        add_history(full)
        runs = [
            [time_crucible(environment, "status")[0] for environment in (empty, full)]
            for _ in range(RUN_COUNT)
        ]
        empty_seconds, full_seconds = map(min, zip(*runs, strict=True))
        print(
            f"status: empty {empty_seconds:.3f}s, "
            f"10,000 queued tasks and {EVENT_COUNT:,} events {full_seconds:.3f}s"
        )
        print(f"ratio {full_seconds / empty_seconds:.2f} (goal: at most 1.5; best of {RUN_COUNT})")


if __name__ == "__main__":
    main()
