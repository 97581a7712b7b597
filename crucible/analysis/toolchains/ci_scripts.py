"""Detects the test scripts that CI runs, for a project in which nothing else provides tests."""

import re
import shlex
from collections.abc import Sequence
from itertools import dropwhile, groupby, takewhile

from crucible.analysis.toolchains.base import CheckCandidate, ProjectManifests, Toolchain, build_checks
from crucible.analysis.toolchains.commands.declared import DeclaredCommands, get_check_env
from crucible.analysis.toolchains.commands.expansion import Step
from crucible.analysis.toolchains.commands.shell import Command, join_arguments

_TEST_PATH_PATTERN = re.compile(r"(?i)(?:^|[/_.-])(?:unit|run)?tests?(?:$|[/_.-])")
_EXCLUDED_NAME_PATTERN = re.compile(r"(?i)install|set-?up|prepare|bootstrap|e2e|bench|fuzz|docker")
_TEST_RUNNERS = ("bats", "prove", "shellspec")


def detect_toolchain(manifests: ProjectManifests, declared: DeclaredCommands) -> Toolchain | None:
    """Use the first job that starts tests, with the scripts around them, which build or compare results."""
    for _, job in groupby(declared.ci_steps, key=lambda step: step.command.origin):
        steps = dropwhile(lambda step: not _is_script(manifests, step), job)
        commands = [step.command for step in takewhile(lambda step: _is_script(manifests, step), steps)]
        if test := next((command for command in commands if _starts_tests(manifests, command)), None):
            candidate = CheckCandidate("tests", _join_commands(commands), get_check_env(test))
            return Toolchain("Shell", "sh", build_checks([candidate]))
    return None


def _find_script(manifests: ProjectManifests, command: Command) -> str | None:
    """Return the path of the repository's file that `command` executes."""
    program, *arguments = command.argv
    if program in ("sh", "bash"):
        program = next((f"./{word}" for word in arguments if not word.startswith("-")), "")
    return path if "/" in program and (path := command.resolve_path(program)) in manifests.files else None


def _is_script(manifests: ProjectManifests, step: Step) -> bool:
    command = step.command
    if not (step.is_safe and command.is_enforced and command.is_resolved):
        return False
    if _EXCLUDED_NAME_PATTERN.search(" ".join(command.argv)):
        return False
    if _find_script(manifests, command):
        return True
    return command.argv[0] in (*_TEST_RUNNERS, "make") or command.argv[:2] == ("git", "diff")


def _starts_tests(manifests: ProjectManifests, command: Command) -> bool:
    path = _find_script(manifests, command)
    return bool(_TEST_PATH_PATTERN.search(path)) if path else command.argv[0] in _TEST_RUNNERS


def _join_commands(commands: Sequence[Command]) -> str:
    return " && ".join(
        join_arguments(command.argv)
        if command.cwd == "."
        else f"(cd {shlex.quote(f'./{command.cwd}')} && {join_arguments(command.argv)})"
        for command in commands
    )
