"""Computes the change of a task that reverts another one, with git alone."""

from dataclasses import replace

from crucible.domain.evidence import Evidence
from crucible.domain.task import Task, require_change
from crucible.engine.resources import ProjectResources
from crucible.engine.task_workspaces import TaskWorkspaces
from crucible.engine.transactions import Recorder, transaction
from crucible.errors import CrucibleError
from crucible.git.commits import apply_change
from crucible.git.repository import Repository
from crucible.rules.task_progress import ACTION_NAME
from crucible.utils.concurrency import run_in_thread
lazy from crucible.engine.delivery.conflicts import build_conflict_objection


class _RevertRecorder(Recorder):
    @transaction
    def set_commit_message(self, task_id: str, message: str) -> Task:
        task = self._tasks.get(task_id)
        return self._tasks.save(replace(task, commit_message=task.commit_message or message))


async def run_revert(resources: ProjectResources, workspaces: TaskWorkspaces, task: Task) -> None:
    """Record the reverted files as the task's change. A conflict becomes an objection for the builder."""
    target, repository = resources.store.tasks.get(task.spec.revert or ""), resources.repository
    if target.state != "shipped" or target.delivery is None:
        raise CrucibleError(f"Cannot revert {target.id}: it is {target.state}, not shipped.")
    commit, base = target.delivery.commit, require_change(task).base
    merge = await run_in_thread(
        lambda: repository.merge_trees(commit, task.tree, _get_parent_tree(repository, commit))
    )
    subject = await run_in_thread(repository.git, "log", "-1", "--no-show-signature", "--format=%s", commit)
    is_on_branch = target.delivery.mode == "merge"  # A forge may squash, and `apply` creates no commit.
    origin = f"commit {commit}" if is_on_branch else target.delivery.url or f"task {target.id}"
    task = await _RevertRecorder(resources, task.session_id).set_commit_message(
        task.id, f'Revert "{subject}"\n\nThis reverts {origin}.'
    )
    is_absent = merge.tree == task.tree and not merge.conflicts
    text = f"The base does not contain {target.id}." if is_absent else f"Reverted {commit[:10]}."
    evidence = [Evidence("report", ACTION_NAME, merge.tree, "passed", text, text)]
    if merge.conflicts:
        summary = f"later commits conflict with reverting {target.id}. The worktree has the merge."
        evidence.append(
            await run_in_thread(build_conflict_objection, repository, merge, commit, base, summary)
        )
    if task.in_place and merge.tree != task.tree:
        await run_in_thread(apply_change, repository, task.tree, merge.tree)
    await workspaces.rebase(task, base, merge.tree, evidence)


def _get_parent_tree(repository: Repository, commit: str) -> str:
    if repository.git.try_read("cat-file", "-e", commit) is None:
        raise CrucibleError(
            f"Cannot revert {commit[:10]}: git no longer has it.", "Use `git revert` instead."
        )
    parent = repository.git.try_read("rev-parse", "--quiet", "--verify", f"{commit}^")
    return repository.get_tree(parent or repository.empty_commit)
