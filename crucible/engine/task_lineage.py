"""Resolves what a new task is based on: its branch, and the task that it follows or reverts."""

from collections.abc import Collection, Sequence

from crucible.actions import SuggestedAction
from crucible.config.task_spec import TaskSpec
from crucible.domain.task import OPEN_STATES, Task
from crucible.engine.resources import ProjectResources
from crucible.errors import RefusedError, UsageError


def resolve_lineage(
    resources: ProjectResources, specs: Sequence[TaskSpec], current_branch: str | None
) -> list[TaskSpec]:
    """Return `specs` with the settings that `follows` and `revert` imply, after validating each `base`."""
    batch = {spec.id.lower(): spec for spec in specs if spec.id}
    resolved_specs = []
    for spec in specs:
        if reference := spec.predecessor_id:
            if predecessor_spec := batch.get(reference.lower()):
                spec = _link_spec(spec, str(predecessor_spec.id), predecessor_spec, predecessor_spec.base)
            else:
                spec = _link_to_stored_task(resources, spec, reference, current_branch)
        if spec.id:
            batch[spec.id.lower()] = spec
        resolved_specs.append(spec)
    _validate_bases(resources, [spec for spec in resolved_specs if spec.base], current_branch)
    return resolved_specs


def _link_spec(spec: TaskSpec, predecessor_id: str, predecessor: TaskSpec, base: str | None) -> TaskSpec:
    updates: dict[str, object] = {"depends_on": (*spec.depends_on, predecessor_id), "base": spec.base or base}
    if spec.revert:  # Reverting a change also removes its tests.
        title = spec.title or f'Revert "{predecessor.label}"'
        updates |= {"revert": predecessor_id, "title": title, "changes_tests": True}
    else:
        updates["follows"] = predecessor_id
    return spec.model_copy(update=updates)


def _link_to_stored_task(
    resources: ProjectResources, spec: TaskSpec, reference: str, current_branch: str | None
) -> TaskSpec:
    predecessor = resources.store.tasks.get(reference)
    if spec.revert:
        _require_revertible(predecessor, spec, resources.store.tasks.list_by_state(OPEN_STATES))
    base = _find_inherited_base(resources, predecessor, current_branch)
    linked_spec = _link_spec(spec, predecessor.id, predecessor.spec, base)
    if predecessor.state == "discarded":  # It will never be delivered, so it only provides context.
        return linked_spec.model_copy(update={"depends_on": spec.depends_on})
    return linked_spec


def _find_inherited_base(
    resources: ProjectResources, predecessor: Task, current_branch: str | None
) -> str | None:
    """Return the predecessor's branch, unless it is deleted or the current branch has its change."""
    repository, branch, delivery = resources.repository, predecessor.branch, predecessor.delivery
    if branch in (None, current_branch) or not repository.get_tip(branch):
        return None
    if delivery and current_branch and repository.branch_contains(current_branch, delivery.commit):
        return None
    return branch


def _require_revertible(task: Task, spec: TaskSpec, open_tasks: Collection[Task]) -> None:
    if task.state != "shipped":
        can_discard = task.state in (*OPEN_STATES, "proposed")
        raise RefusedError(
            f"Cannot revert {task.id}: it is {task.state}, not shipped.",
            actions=(SuggestedAction("discard", task.id, purpose="To drop it"),) if can_discard else (),
        )
    for other in open_tasks:
        if other.spec.revert == task.id and spec.base in (None, other.branch):
            raise RefusedError(f"{other.id} already reverts {task.id}, and is {other.state}.")


def _validate_bases(
    resources: ProjectResources, specs: Sequence[TaskSpec], current_branch: str | None
) -> None:
    if not specs:
        return
    repository = resources.repository
    if not repository.is_git:
        raise UsageError(f"base={specs[0].base} requires a git repository.")
    refs = repository.git("for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes").splitlines()
    for spec in specs:
        if spec.base == current_branch:
            continue
        if f"refs/heads/{spec.base}" not in refs:
            raise UsageError(f"There is no local branch {spec.base}.", _suggest_branch(str(spec.base), refs))
        if spec.include_uncommitted or not resources.project.config.options.worktree:
            setting = "include_uncommitted" if spec.include_uncommitted else "options.worktree=false"
            raise UsageError(
                f"{setting} uses your files, but the base {spec.base} is not checked out.",
                f"Remove that setting, or run: git switch {spec.base}",
            )


def _suggest_branch(name: str, refs: Sequence[str]) -> str:
    for remote_name in (ref.removeprefix("refs/remotes/") for ref in refs if ref.startswith("refs/remotes/")):
        local_name = remote_name.partition("/")[2]
        if name in (remote_name, local_name):
            if f"refs/heads/{local_name}" in refs:
                return f"Use {local_name} as the base."
            return f"To create it, run: git branch {local_name} {remote_name}"
    return "To list the branches, run: git branch"
