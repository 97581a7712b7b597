"""Writes the fixtures in this directory. It must run on commit 97d3a0d; see README.md."""

import json
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

from tests.compatibility.fake_gitea import serve_fake_gitea
from tests.compatibility.fixture_project import (
    FIXTURE_DIRECTORY,
    ORIGINAL_ROOT,
    UNREACHABLE_REF_PREFIX,
    FixtureProject,
    restore_v1_project,
    wait_until,
)
from tests.compatibility.json_output import collect_json_keys
from tests.support.modelserver import ModelServer, Reply, ToolCall, build_scripted_policy

LINT_SCRIPT = """\
echo run >> "$HOME/lint-runs"
if [ -n "$BLOCK_STATIONS" ] && [ -e killed-in-check.txt ]; then
  echo partial > check-output.txt
  touch "$HOME/killed-in-check.blocked"
  exec sleep 60
fi
! grep BUG ./*.txt
"""
INITIAL_FILES = {
    "crucible.json": json.dumps({"checks": {"lint": "sh lint.sh", "tests": "sh run_tests.sh"}}),
    "lint.sh": LINT_SCRIPT,
    "run_tests.sh": 'for file in tests/test_*.sh; do sh "$file" || exit 1; done\n',
    "tests/test_readme.sh": "test -f readme.txt\n",
    "readme.txt": "A fixture.\n",
    "main.py": "# TODO: Parse the arguments.\n",
}
KILLED_TASK_IDS = ("killed-in-build", "killed-in-check", "killed-in-review")


def commit_files(project, files, message):
    for name, content in files.items():
        (project.checkout / name).parent.mkdir(exist_ok=True)
        (project.checkout / name).write_text(content)
    project.run_git("add", *files)
    project.run_git("commit", "--quiet", "--message", message)


def add_task(project, task_id, *arguments):
    """Queue a task in a lane of its own, so that `work --lane` can run it alone."""
    project.run_cli("task", "add", "--id", task_id, "--lane", task_id, *arguments)


def run_task(project, task_id, *arguments):
    add_task(project, task_id, *(arguments or [f"Add {task_id}.txt."]))
    project.run_cli("work", "--lane", task_id, exit_codes=(0, 1, 3))


def create_hook_records(project):
    project.run_cli("install", "hook")
    commit_files(project, {"hook.txt": "Checked by the hook.\n"}, "Pass the hook")
    project.run_git("tag", "hook-checked")
    project.environment["CRUCIBLE_BYPASS"] = "Urgent fix"
    commit_files(project, {"bypass.txt": "Not checked.\n"}, "Bypass the hook")
    del project.environment["CRUCIBLE_BYPASS"]
    project.run_cli("install", "hook", "--uninstall")


def create_stopped_tasks(project):
    for task_id in ("at-gate", "canceled", "stuck", "discarded", "proposed", "pr-open", "pr-closed"):
        run_task(project, task_id)
    project.run_cli("task", "cancel", "canceled")
    project.run_cli("task", "discard", "discarded")
    project.run_cli("task", "ship", "proposed", "--mode", "branch")
    pull_request_states = {}
    with serve_fake_gitea(project, pull_request_states):
        project.run_cli("task", "ship", "pr-open", "--mode", "pr")
        project.run_cli("task", "ship", "pr-closed", "--mode", "pr")
        pull_request_states[2] = "closed"
        with project.start_cli("work", "--watch", "--lane", "none"):
            wait_until(lambda: project.get_task_states()["pr-closed"] == "waiting")
    run_task(project, "question", "--ask", "Which color?")
    run_task(project, "done", "--run", "echo hello", "--epic", "release")
    run_task(project, "shipped", "Add shipped.txt.", "--acceptance", "It exists.", "--epic", "release")
    project.run_cli("task", "ship", "shipped")


def create_session(project):
    def run_turn(arguments, *calls):
        replies = [Reply(calls=[call]) for call in calls]
        policy = build_scripted_policy(
            *replies, "Both tasks are waiting.", when=lambda request: request.tools
        )
        with ModelServer(policy) as server:
            project.configure_model(server.url)
            project.run_cli("run", *arguments, exit_codes=(3,))

    run_turn(
        ["Add two files, one station at a time."],
        ToolCall("remember", {"text": "Never add a dependency."}),
        ToolCall("todos", {"todos": [{"text": "Ship both files", "state": "in_progress"}]}),
        ToolCall("build", {"brief": "Add the first file."}),
        ToolCall("continue_task", {"task_id": "T-1", "note": "Keep the file short."}),
        ToolCall("build", {"brief": "Add the second file."}),
    )
    project.run_cli("task", "skip", "T-1", "review", "--reason", "Reviewed in person")
    run_turn(
        ["--continue", "Verify the first file."],
        ToolCall("verify", {"task_id": "T-1", "brief": "Verify the line endings."}),
    )


def create_unfinished_tasks(project):
    add_task(project, "in-place", "Add in-place.txt.", "--no-worktree")
    project.run_cli("work", "--lane", "in-place", "--no-worktree", exit_codes=(3,))
    add_task(
        project,
        "queued",
        *("Add queued.txt.", "--priority", "high", "--epic", "release", "--allowed-path", "queued.txt"),
        *("--forbidden-path", "tests/", "--check", "exists=test -f queued.txt"),
    )
    add_task(project, "blocked", "Add blocked.txt.", "--depends-on", "queued")
    for task_id in KILLED_TASK_IDS:
        add_task(project, task_id, f"Add {task_id}.txt.")
    project.environment["BLOCK_STATIONS"] = "1"
    with project.start_cli("work", "--jobs", "3", *(f"--lane={task_id}" for task_id in KILLED_TASK_IDS)):
        wait_until(lambda: len(list(project.home.glob("*.blocked"))) == len(KILLED_TASK_IDS))
    time.sleep(2)  # The reaper process terminates the orphaned stations.


def write_git_bundle(project):
    """Bundle every object. Private indexes and proof trees use objects that no ref reaches."""
    all_objects = project.run_git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split()
    reachable = project.run_git("rev-list", "--objects", "--no-object-names", "--glob=refs/*").split()
    for object_id in set(all_objects) - set(reachable):
        project.run_git("update-ref", f"{UNREACHABLE_REF_PREFIX}{object_id}", object_id)
    project.run_git("bundle", "create", FIXTURE_DIRECTORY / "repository.bundle", "--glob=refs/*")


def write_project_archive(project):
    def clear_owner(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    paths = [
        *(path for path in project.checkout.iterdir() if path.name != ".git"),
        *(project.checkout / ".git" / name for name in ("index", "worktrees", "crucible")),
        *(project.user_data_directory / name for name in ("trust", "worktrees")),
    ]
    with tarfile.open(FIXTURE_DIRECTORY / "project.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, path.relative_to(project.root), filter=clear_owner)


def generate_fixtures():
    project = FixtureProject(ORIGINAL_ROOT)
    commit_files(project, INITIAL_FILES, "Start")
    project.run_cli("trust", "--yolo")
    create_hook_records(project)
    create_stopped_tasks(project)
    project.run_cli(
        "task", "export", "shipped", "--format=bundle", "-o", FIXTURE_DIRECTORY / "task-bundle.tar.gz"
    )
    create_session(project)
    create_unfinished_tasks(project)
    write_git_bundle(project)
    write_project_archive(project)
    shutil.rmtree(ORIGINAL_ROOT)
    with tempfile.TemporaryDirectory() as directory:
        json_keys = collect_json_keys(restore_v1_project(Path(directory)))
    (FIXTURE_DIRECTORY / "json-keys.json").write_text(json.dumps(json_keys, indent=1) + "\n")


if __name__ == "__main__":
    generate_fixtures()
