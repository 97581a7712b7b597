"""Sixteen independent tasks on real Claude Code, 2 s for each model reply: `--jobs 8` against `--jobs 1`.

Each takes the standard route: build (two replies), then review, verify and ship in parallel. The same agents
are also run by a plain script, whose time is the least that any orchestrator could take on this machine.

Run: python -m benchmarks.queue_jobs [TASK_COUNT]
"""

import json
import re
import shlex
import sys
from pathlib import Path

from benchmarks.measuring import create_temporary_environment, print_ratio, time_command
from benchmarks.one_task import CLAUDE
from benchmarks.task_timing import WORK_COMMAND, get_child_cpu_seconds
from tests.support.agent_clis import AGENT_CLIS, install_agent_cli
from tests.support.modelserver import ModelServer, Reply
from tests.support.scripted_project import format_verdict

REPLY_SECONDS = 2
STATION_NAMES = ("build", "review", "verify", "ship")


def respond_to_request(request):
    station, task = re.search(r"# Station (\w+), task ([\w-]+)", request.user_text).groups()
    if station == "build" and not request.tool_results:
        return Reply(
            calls=[AGENT_CLIS["claude"].build_write_call(Path(f"{task}.txt"), f"{task}\n")],
            delay=REPLY_SECONDS,
        )
    return Reply(
        {"build": "Written.", "ship": f"Add {task}"}.get(station, format_verdict()), delay=REPLY_SECONDS
    )


def time_queue(task_count, job_count):
    """Return the wall-clock seconds and the CPU seconds to process the queue."""
    with create_temporary_environment() as environment, ModelServer(respond_to_request) as server:
        environment.commit_files({"README.md": "# Sample\n"})
        install_agent_cli(environment, "claude", server.url)
        environment.configure(checks={"lint": "true"})
        plan = [{"id": f"t{number}", "goal": "Write your own file."} for number in range(task_count)]
        assert environment.run_crucible("task", "import", "-", stdin=json.dumps(plan)).returncode == 0
        start_cpu_seconds = get_child_cpu_seconds()
        elapsed_seconds = time_command(environment, [*WORK_COMMAND, "--jobs", str(job_count)])
        assert len(list(environment.repo.glob("t*.txt"))) == task_count
        return elapsed_seconds, get_child_cpu_seconds() - start_cpu_seconds


def time_plain_script(task_count, job_count):
    """Return the wall-clock seconds of the agents alone: no sandbox, worktree, check or merge."""
    with create_temporary_environment() as environment, ModelServer(respond_to_request) as server:
        environment.commit_files({"README.md": "# Sample\n"})
        install_agent_cli(environment, "claude", server.url)
        agent = f"{CLAUDE} --permission-mode acceptEdits"
        build, *judges = (f'echo "# Station {name}, task t$0" | {agent}' for name in STATION_NAMES)
        script = shlex.quote(f"{build}; {' & '.join(judges)}; wait")
        elapsed_seconds = time_command(
            environment, f"seq {task_count} | xargs -n1 -P{job_count} sh -c {script}"
        )
        assert len(list(environment.repo.glob("t*.txt"))) == task_count
        return elapsed_seconds


def main(task_count=16):
    parallel_seconds, cpu_seconds = time_queue(task_count, 8)
    print(f"--jobs 8: {parallel_seconds:.1f} s, with {cpu_seconds:.0f} s of CPU", flush=True)
    print_ratio("--jobs 8, against a plain script", parallel_seconds, time_plain_script(task_count, 8))
    serial_seconds, _ = time_queue(task_count, 1)
    label = f"{task_count} tasks with --jobs 1, against --jobs 8"
    print_ratio(label, serial_seconds, parallel_seconds, min_ratio=6)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
