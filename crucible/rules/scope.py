"""Checks a task's changed paths against its allowed and forbidden patterns."""

import posixpath

from crucible.config.schema import Config
from crucible.domain.evidence import Finding
from crucible.domain.task import Task
from crucible.utils.globs import filter_matching_paths


def list_forbidden_paths(task: Task, config: Config) -> tuple[str, ...]:
    return (*config.workspace.forbidden_paths, *task.spec.forbidden_paths)


def has_scope(task: Task, config: Config) -> bool:
    return bool(task.spec.allowed_paths or list_forbidden_paths(task, config))


def find_scope_violations(task: Task, config: Config) -> tuple[Finding, ...]:
    """Return a finding for each changed path that is out of scope.

    A symbolic link also counts as a change to its target, because a write through it would modify the target.
    """
    link_targets = {file.path: _resolve_link_target(file.path, file.link) for file in task.files if file.link}
    paths = [*(file.path for file in task.files), *(*(path, f"{path}/*") for path in link_targets.values())]
    forbidden = {
        *filter_matching_paths(task.spec.forbidden_paths, paths),
        *filter_matching_paths(config.workspace.forbidden_paths, paths),
    }
    allowed = set(filter_matching_paths(task.spec.allowed_paths, paths) if task.spec.allowed_paths else paths)

    def describe_violation(path: str, *aliases: str) -> str | None:
        if path.startswith(("/", "../")) or path in (".", ".."):
            return "outside the project"
        if forbidden.intersection((path, *aliases)):
            return "a forbidden path"
        return None if allowed.intersection((path, *aliases)) else "outside the allowed paths"

    findings = []
    for file in task.files:
        target = link_targets.get(file.path)
        if violation := describe_violation(file.path):
            findings.append(Finding("blocking", f"{file.status}, and is {violation}", file.path))
        elif target and (violation := describe_violation(target, f"{target}/*")):
            findings.append(Finding("blocking", f"links to {file.link}, which is {violation}", file.path))
    return tuple(findings)


def _resolve_link_target(path: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))
