"""How often a 5 s check runs while sixteen ready tasks are merged, with the default number of jobs.

Run: python -m benchmarks.queue_landing
"""

import json
import tempfile
import time
from pathlib import Path

from tests.support.isolated_environment import IsolatedEnvironment
from tests.support.scripted_project import ScriptedProject

TASK_COUNT = 16


def main():
    with tempfile.TemporaryDirectory() as directory:
        environment = IsolatedEnvironment(Path(directory).resolve())
        environment.commit_files({"README.md": "# Sample\n"})
        scripted_project = ScriptedProject(environment)
        scripted_project.script_station("build", {"write": {"{task}.txt": "{task}\n"}})
        run_log = scripted_project.script_directory / "runs"
        environment.configure(checks={"slow": f"echo >> {run_log}; sleep 5"})
        plan = [{"id": f"t{number}", "goal": "Write your own file."} for number in range(TASK_COUNT)]
        assert environment.run_crucible("task", "import", "-", stdin=json.dumps(plan)).returncode == 0
        # Run each task up to its gate.
        assert environment.run_crucible("work", "--jobs", TASK_COUNT).returncode == 3
        run_log.write_text("")
        start_time = time.perf_counter()
        process = environment.run_crucible("work", "--approve", "ship")
        elapsed_seconds, check_run_count = time.perf_counter() - start_time, len(run_log.read_text())
        assert process.returncode == 0 and len(scripted_project.list_commit_subjects()) == TASK_COUNT + 1, (
            process.stdout
        )
    print(
        f"{TASK_COUNT} tasks merged in {elapsed_seconds:.1f}s, "
        f"with {check_run_count} runs of the check (goal: at most 3)"
    )
    print(f"ratio to one run for each task {check_run_count / TASK_COUNT:.2f}")


if __name__ == "__main__":
    main()
