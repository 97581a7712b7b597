import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from crucible.domain.events import Question
from crucible.engine.task_locks import get_task_lock
from crucible.utils.file_lock import FileLock


def find_issues(queue_harness):
    with closing(queue_harness.create_client()) as client:
        return client.queue.find_cleanup_issues()


async def fix_all_issues(queue_harness):
    with closing(queue_harness.create_client()) as client:
        messages = [await issue.fix() for issue in client.queue.find_cleanup_issues()]
    assert find_issues(queue_harness) == []
    return messages


def create_orphaned_worktree(environment, name):
    directory = environment.load_project().worktrees_dir / name
    environment.run_git("worktree", "add", "-q", "--detach", directory)
    return directory


async def test_locked_resources_are_skipped(queue_harness, environment):
    queue_harness.add_tasks(gated="Write your own file.")
    await queue_harness.run_queue(approve=())
    queue_harness.add_tasks(live="x")
    queue_harness.update_task("live", state="running")
    await queue_harness.store.write(queue_harness.store.questions.open, Question(0, "question", "Continue?"))
    temporary_worktree = create_orphaned_worktree(environment, "copy-1")
    with (
        get_task_lock(environment.load_project(), "live").locked(),
        FileLock(temporary_worktree.with_suffix(".lock")).locked(),
        queue_harness.store.sessions.locked("chat"),
    ):
        assert find_issues(queue_harness) == []

    assert len(await fix_all_issues(queue_harness)) == 3
    assert queue_harness.get_task_states() == {"gated": "waiting", "live": "queued"}
    assert [question.task_id for question in queue_harness.store.questions.list_open()] == ["gated"]
    assert not temporary_worktree.exists() and Path(queue_harness.get_task("gated").change.directory).exists()


async def test_orphaned_worktree_is_recoverable_with_commits_and_edits(queue_harness, environment):
    directory = create_orphaned_worktree(environment, "T-9-abc123")
    environment.run_git("commit", "-q", "--allow-empty", "-m", "By an agent", cwd=directory)
    (directory / "README.md").write_text("edited\n")
    (directory / "new.txt").write_text("untracked\n")
    (directory / "__pycache__").mkdir()
    (directory / "__pycache__" / "a.pyc").touch()
    [message] = await fix_all_issues(queue_harness)

    assert not directory.exists() and len(environment.run_git("worktree", "list").splitlines()) == 1
    environment.run_git("gc", "-q", "--prune=now")
    environment.run_git(*message.partition("run: git ")[2].split())
    recovered = environment.root / "rescued"
    assert [(recovered / name).read_text() for name in ("README.md", "new.txt")] == [
        "edited\n",
        "untracked\n",
    ]
    assert "By an agent" in environment.run_git("log", cwd=recovered)


async def test_files_outside_snapshot_are_moved_to_backup(queue_harness, environment):
    environment.commit_files({".gitignore": ".env\n"})
    (create_orphaned_worktree(environment, "T-8-abc123") / ".env").write_text("mine")
    unregistered = environment.load_project().worktrees_dir / "T-9-abc123.lost-1"
    unregistered.mkdir()
    (unregistered / ".env").write_text("mine")

    backups = [Path(re.search(r"/\S+$", message)[0]) for message in await fix_all_issues(queue_harness)]
    assert [(backup / ".env").read_text() for backup in backups] == ["mine", "mine"]
    assert len(environment.run_git("worktree", "list").splitlines()) == 1


async def test_only_crucible_worktree_entries_are_pruned(queue_harness, environment):
    environment.run_git("worktree", "add", "-q", "--detach", environment.root / "on-a-usb-stick")
    directory = create_orphaned_worktree(environment, "T-9-abc123")
    environment.run_git("commit", "-q", "--allow-empty", "-m", "By an agent", cwd=directory)
    for deleted_directory in (directory, environment.root / "on-a-usb-stick"):
        shutil.rmtree(deleted_directory)
    [message] = await fix_all_issues(queue_harness)

    assert environment.run_git("log", "-1", "--format=%s", message.split()[-1]) == "By an agent"
    assert "on-a-usb-stick" in environment.run_git("worktree", "list") and "T-9" not in environment.run_git(
        "worktree", "list"
    )


async def test_doctor_reports_orphaned_task_and_fix_requeues_it(scripted_project, environment, store):
    await scripted_project.run_new_task(approve=())
    await store.write(store.tasks.save, replace(store.tasks.get("T-1"), state="running"))

    assert "crucible doctor --fix" in environment.run_crucible("doctor").stdout
    assert "fixed" in environment.run_crucible("doctor", "--fix").stdout
    assert store.tasks.get("T-1").state == "queued"
    assert store.tasks.get("T-1").status_reason.code == "process_ended"
