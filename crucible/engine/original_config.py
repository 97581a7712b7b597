"""Prevents a task from running under a config that lacks the rules that it was created with."""

from pathlib import Path

from crucible.domain.task import Task
from crucible.engine.resources import ProjectResources
from crucible.errors import CrucibleError


def require_original_config(resources: ProjectResources, task: Task) -> None:
    """Raise if another directory, another branch or an in-place edit removed any of the task's rules."""
    missing_files = {*map(Path, task.config_files)} - {layer.path for layer in resources.project.layers}
    for path in missing_files:
        if path.exists():
            raise CrucibleError(
                f"{task.id} requires the config {path}.", f"Add --cwd {path.parent} to the command."
            )
        if task.in_place:
            raise CrucibleError(
                f"{task.id} requires the config {path}, which no longer exists.", "Restore it."
            )
    missing = [path.name for path in missing_files]
    missing += [f"the check {name}" for name in task.check_names if name not in resources.config.checks]
    if missing and task.branch not in (None, resources.repository.get_current_branch()):
        raise CrucibleError(
            f"{task.id} requires {missing[0]}, which the current branch does not have.",
            f"Switch back to {task.branch}.",
        )
