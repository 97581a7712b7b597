"""Updates the detected checks for the subprojects that a change adds, moves or deletes."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from crucible.config.checks import Check
from crucible.domain.evidence import FileChange
from crucible.domain.task import TaskChange
from crucible.engine.resources import ProjectResources
lazy from crucible.analysis.toolchains.detect import detect_project
lazy from crucible.analysis.toolchains.subprojects import list_subproject_directories
lazy from crucible.git.commit_export import export_commit

# Crucible adds these to PATH only if they exist when the check starts.
_PATH_COMMAND = 'export PATH="$PWD/.venv/bin:$PWD/node_modules/.bin:$PATH"'


def find_removed_checks(
    resources: ProjectResources, change: TaskChange, files: Sequence[FileChange]
) -> dict[str, Check]:
    """Return the detected checks whose directory the change deletes. A configured check always applies."""
    if resources.project.config.checks:
        return {}
    deleted_paths = [file.path for file in files if file.status == "deleted"]
    return {
        name: check
        for name, check in (change.pinned_checks | resources.config.checks).items()
        if any(path.startswith(f"{check.cwd}/") for path in deleted_paths)
        and not resources.repository.git.read_fields("ls-tree", "-d", "-z", change.tree, "--", check.cwd)
    }


def detect_added_checks(
    resources: ProjectResources, change: TaskChange, files: Sequence[FileChange], *, has_removed_checks: bool
) -> dict[str, Check]:
    """Return the checks of new subprojects or, if `has_removed_checks`, of every directory that has none.

    Each one installs its own dependencies, because setup is detected without the change.
    """
    if resources.project.config.checks:
        return {}
    new_directories = list_subproject_directories(file.path for file in files if file.status == "added")
    if not (new_directories or has_removed_checks):
        return {}
    with tempfile.TemporaryDirectory(prefix="crucible-") as directory:
        export_commit(resources.repository.checkout, change.tree, root := Path(directory, "files"))
        detected = detect_project(root, resources.project.root)
    existing_checks = resources.config.checks
    checked_directories = {check.cwd for check in existing_checks.values()}
    checks = {}
    for name, check in detected.checks.items():
        is_relevant = has_removed_checks or check.cwd in new_directories
        if is_relevant and check.cwd not in checked_directories and name not in existing_checks:
            setups = [
                chain.setup for chain in detected.toolchains if chain.directory == check.cwd and chain.setup
            ]
            command = " && ".join([*setups, _PATH_COMMAND, check.command]) if setups else check.command
            checks[name] = check.model_copy(update={"command": command})
    return checks
