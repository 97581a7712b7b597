"""The test checks and the setup that apply to a past commit: the configured ones, or else its own."""

import tempfile
from dataclasses import replace
from pathlib import Path

from crucible.config.project import BaseRules, Project
from crucible.engine.active_config import resolve_effective_config
from crucible.engine.setup_specs import resolve_setup
from crucible.engine.steps.test_transfer import list_required_test_checks
from crucible.execution.requests import SetupSpec
from crucible.git.commit_export import export_commit
from crucible.rules.required_checks import RequiredCheck
from crucible.utils.frozen import frozen_dataclass


@frozen_dataclass
class CommitChecks:
    checks: list[RequiredCheck]
    setup: SetupSpec


def resolve_commit_checks(project: Project, commit: str) -> CommitChecks:
    """Detect from the files of `commit`, which may predate the project's current package manager."""
    with tempfile.TemporaryDirectory(prefix="crucible-") as temporary_directory:
        if not project.config.checks:
            (directory := Path(temporary_directory).resolve() / project.root.name).mkdir()
            export_commit(project.root, commit, directory)
            project = replace(project, base_rules=BaseRules(directory, ()))
        checks = list_required_test_checks(resolve_effective_config(project).checks)
        return CommitChecks(checks, resolve_setup(project))
