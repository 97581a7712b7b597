"""Compares a pull request's branch with its base, as both are on the forge."""

from crucible.domain.task import Task
from crucible.forges import Forge
from crucible.git.repository import Repository
lazy from crucible.git.rewritten_commits import is_base_update


def is_updated_delivery(repository: Repository, forge: Forge, task: Task, head: str) -> bool:
    """Return whether `head` only updates the task's commit with its base, as "Update branch" does."""
    if not (task.delivery and task.delivery.number):
        return False
    repository.fetch_branch(task.delivery.branch, forge.push_remote)
    if repository.git.try_read("cat-file", "-e", head) is None:  # The branch was rewritten again.
        return False
    base_ref = repository.fetch_branch(forge.get_pull_request(task.delivery.number).base, forge.remote)
    return is_base_update(repository, task.delivery, head, base_ref)


def list_base_conflicts(repository: Repository, forge: Forge, commit: str, base: str) -> tuple[str, ...]:
    """Return the paths in which `commit` conflicts with the forge's branch `base`."""
    return repository.merge_commits(repository.fetch_branch(base, forge.remote), commit).conflicts
