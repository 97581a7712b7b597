"""Finds the parts of a command that its first failure skips, and rewrites it so that every part runs."""

import re
import shlex
from collections.abc import Iterable

from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.expansion import expand_step, list_recipe_lines
from crucible.analysis.toolchains.commands.package_scripts import (
    PACKAGE_MANAGERS,
    list_script_bodies,
    parse_script_calls,
)
from crucible.analysis.toolchains.commands.recipes import RECIPE_FILE_NAMES, read_recipes
from crucible.analysis.toolchains.commands.shell import Command, parse_script, split_and_list
from crucible.analysis.toolchains.commands.tools import identify_tool, remove_launchers
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.text import split_words

_MAX_DEPTH = 10
_SHORT_CIRCUIT_PATTERN = r"&&|\|\|[\s{]*exit\b|\b(?:set|(?:ba)?sh) -[a-z]*e|\berrexit\b"
# These affect the commands that follow them in one shell.
_SHELL_STATE_PATTERN = r"(?:cd|pushd|export|source|set|\.) |\w+=\S*$"
_SCRIPT_CALL_PATTERN = rf"(?:{'|'.join(PACKAGE_MANAGERS)})(?: run)? \w[\w:.-]*"
_RECIPE_CALL_PATTERN = rf"(?:{'|'.join(RECIPE_FILE_NAMES)})(?: \w[\w.-]*)+"


def build_exhaustive_command(manifests: ProjectManifests, script: str, cwd: str) -> str | None:
    """Return a command that runs all parts of `script` in order, and prints a line for each that fails.

    Returns `script` if no failure can skip a part, and None if the parts cannot be separated.
    """
    parts = _ChainSplitter(manifests, cwd).split_script(script)
    if parts is None or len(parts) == 1:
        return script if parts else None
    return "\n".join(f"({part}\n) || echo {shlex.quote(f'error: failed: {part}')}" for part in parts)


def ends_with_tests(manifests: ProjectManifests, script: str, cwd: str) -> bool:
    """Return whether `script` has one test run, and only coverage reports follow it.

    A missed coverage threshold then cannot hide the failure of another part.
    """
    script = re.sub(r"(?<!\S)/\S*/(?=python[\d.]* )", "", script)
    commands = parse_script(script, Command((), cwd))
    leaves = [*expand_step(manifests, command).leaves for command in commands]
    is_test_run = [
        (tool := identify_tool(leaf)) is not None and tool.role == "tests"
        for leaf in leaves
        if leaf.argv[:2] != ("uv", "sync") and leaf.argv[0] not in ("coverage", "check-coverage", "report")
    ]
    is_sequence = not re.search(r"[;|\n]", script.strip())
    return is_sequence and sum(is_test_run) == 1 and is_test_run[-1]


@frozen_dataclass
class _ChainSplitter:
    """Each `split_` method returns the commands that run in sequence, or None if they are inseparable."""

    manifests: ProjectManifests
    cwd: str
    depth: int = 0

    def split_script(self, script: str) -> list[str] | None:
        first_part, *other_parts = split_and_list(script)
        if not other_parts:
            return self._split_command(first_part)
        match split_words(first_part):
            case ["cd", directory]:
                cwd = Command((), self.cwd).resolve_path(directory)
                parts = self._split_scripts([" && ".join(other_parts)], cwd)
                return parts and [f"{first_part} || exit; {part}" for part in parts]
        if any(re.match(_SHELL_STATE_PATTERN, part) for part in (first_part, *other_parts)):
            return None
        return self._split_scripts([first_part, *other_parts], self.cwd)

    def _split_scripts(self, scripts: Iterable[str], cwd: str) -> list[str] | None:
        if self.depth > _MAX_DEPTH:
            return None
        parts = []
        for script in scripts:
            if not (script_parts := _ChainSplitter(self.manifests, cwd, self.depth + 1).split_script(script)):
                return None
            parts += script_parts
        return parts

    def _split_command(self, script: str) -> list[str] | None:
        if re.search(_SHORT_CIRCUIT_PATTERN, script):
            return None
        if bodies := self._list_bodies(script):
            parts = self._split_scripts(bodies, self.cwd)
            if parts is None or len(parts) == 1:
                return parts and [script]
            # A variable of the task runner has no value in the shell.
            return None if any(re.search(r"\$|\{\{", part) for part in parts) else parts
        commands = parse_script(script, Command((), self.cwd))
        return None if any(map(self._has_several_parts, commands)) else [script]

    def _list_bodies(self, script: str) -> list[str]:
        """Return the package scripts or the recipe lines that `script` runs, if it does nothing else."""
        command = Command(tuple(script.split()), self.cwd)
        if re.fullmatch(_SCRIPT_CALL_PATTERN, script):
            calls = parse_script_calls(self.manifests, command)
            return [body for call in calls for _, body in list_script_bodies(self.manifests, call)]
        if re.fullmatch(_RECIPE_CALL_PATTERN, script):
            recipe_file = read_recipes(self.manifests, command.argv[0], self.cwd)
            exports = "".join(
                f"export {name}={shlex.quote(value)}; " for name, value in recipe_file.exports.items()
            )
            lines = list_recipe_lines(recipe_file, command.argv[1:])
            return [exports + line for line in lines if line and not line.startswith("#")]
        return []

    def _has_several_parts(self, command: Command) -> bool:
        if any(bare_command.argv[0] in ("pre-commit", "prek") for bare_command in remove_launchers(command)):
            return False  # These run every hook.
        leaves = expand_step(self.manifests, command).leaves
        return sum(leaf.argv[:2] != ("uv", "sync") for leaf in leaves) > 1
