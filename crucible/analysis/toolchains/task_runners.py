"""Detects checks among Make and just recipes, for a project in which no other toolchain provides tests."""

import shlex
import shutil

from crucible.analysis.toolchains.base import CheckCandidate, ProjectManifests, Toolchain, build_checks
from crucible.analysis.toolchains.commands.declared import RECIPE_NAMES, DeclaredCommands
from crucible.analysis.toolchains.commands.recipes import RECIPE_FILE_NAMES


def detect_toolchain(manifests: ProjectManifests, declared: DeclaredCommands) -> Toolchain | None:
    if not manifests.has_any_file(*(*names for names in RECIPE_FILE_NAMES.values())):
        return None
    steps = declared.list_task_steps(manifests.directory)
    programs = sorted(RECIPE_FILE_NAMES, key=lambda program: shutil.which(program) is None)
    for program in programs:
        safe_names = [
            step.command.argv[1] for step in steps if step.command.argv[0] == program and step.is_safe
        ]
        candidates = [
            CheckCandidate(role, shlex.join([program, name]))
            for role, names in RECIPE_NAMES.items()
            if (name := next((name for name in names if name in safe_names), None))
        ]
        if candidates:
            return Toolchain(program.title(), program, build_checks(candidates))
    return None
