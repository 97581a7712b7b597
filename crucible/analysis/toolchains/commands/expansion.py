"""Follows a command through task runners and scripts to the simple commands that it runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands import (
    hatch,
    nox,
    package_scripts,
    pre_commit,
    pyproject_tasks,
    tox,
)
from crucible.analysis.toolchains.commands.recipes import RECIPE_FILE_NAMES, RecipeFile, read_recipes
from crucible.analysis.toolchains.commands.shell import Command, parse_script
from crucible.analysis.toolchains.commands.tools import (
    get_option_values,
    has_side_effects,
    identify_tool,
    is_housekeeping,
    remove_launchers,
    remove_options,
)
from crucible.utils.frozen import frozen_dataclass

_MAX_DEPTH = 10
_MAX_COMMANDS_PER_STEP = 2000
_INSTALL_PATTERN = re.compile(r"(?:uv )?pip install|uv (?:sync|venv|lock)|poetry |pdm |venv ")


@frozen_dataclass
class Step:
    command: Command
    leaves: tuple[Command, ...]  # The simple commands that `command` runs, without their launchers.
    is_safe: bool  # No command at any level publishes, deploys or uses a secret.


def expand_step(manifests: ProjectManifests, command: Command) -> Step:
    expander = _Expander(manifests)
    leaves = tuple(expander.expand_command(command, ()))
    return Step(command, leaves, expander.is_safe)


class _Expander:
    def __init__(self, manifests: ProjectManifests) -> None:
        self._manifests = manifests
        self._command_count = 0
        self.is_safe = True

    def expand_command(self, command: Command, ancestors: tuple[object, ...]) -> Iterator[Command]:
        self._command_count += 1
        if (key := (command.argv, command.cwd)) in ancestors:
            return
        if len(ancestors) > _MAX_DEPTH or self._command_count > _MAX_COMMANDS_PER_STEP:
            self.is_safe = False  # The commands that are not read could have side effects.
            return
        for bare_command in remove_launchers(command):
            self.is_safe &= not has_side_effects(bare_command)
            children = self._list_children(bare_command)
            leaves = [*self.expand_command(child, (*ancestors, key)) for child in children]
            if bare_command.argv[0] in RECIPE_FILE_NAMES:
                leaves = list(_mark_prepared_commands(leaves, bare_command))
            yield from leaves if children else [bare_command]

    def _list_children(self, command: Command) -> list[Command]:
        manifests, (program, *arguments) = self._manifests, command.argv
        if program == "tox":
            return list(tox.list_tox_commands(manifests, command))
        if program == "nox":
            return list(nox.list_nox_commands(manifests, command))
        if program == "hatch":
            return list(hatch.list_hatch_commands(manifests, command))
        if program in pyproject_tasks.TASK_TABLE_KEYS:
            return list(pyproject_tasks.list_task_commands(manifests, replace(command, requirements=())))
        if program in ("pre-commit", "prek") and arguments[:1] == ["run"]:
            return [command, *pre_commit.list_hook_commands(manifests, command)]
        if program in RECIPE_FILE_NAMES:
            return list(islice(self._list_recipe_commands(command), _MAX_COMMANDS_PER_STEP + 1))
        if calls := package_scripts.parse_script_calls(manifests, command):
            bodies = [*package_scripts.list_script_bodies(manifests, call) for call in calls]
            return [*parse_script(body, replace(command, cwd=directory)) for directory, body in bodies]
        if program in ("yarn", "pnpm") and arguments and identify_tool(command.with_argv(*arguments)):
            return [command.with_argv(*arguments)]
        if program in ("sh", "bash"):
            if scripts := get_option_values(arguments, "-c", "-ec"):
                return list(parse_script(scripts[0], command))
            program, *arguments = remove_options(arguments, r"-[a-z]+") or [program]
        elif "/" not in program:
            return []
        text = manifests.read_text(command.resolve_path(program))
        is_shell_script = program.endswith(".sh") or re.match(r"#!.*\b(?:ba)?sh\b", text)
        return list(parse_script(text, command, arguments)) if is_shell_script else []

    def _list_recipe_commands(self, command: Command) -> Iterator[Command]:
        program, *arguments = command.argv
        for directory in get_option_values(arguments, "-C", "--directory"):
            command = command.with_cwd(directory)
        operands = remove_options(arguments, r"-.*|\d+", "-C|--directory")
        overrides = {
            name: value for name, separator, value in (word.partition("=") for word in operands) if separator
        }
        recipe_file = read_recipes(self._manifests, program, command.cwd, overrides)
        targets = [word for word in operands if "=" not in word] or list(recipe_file.recipes)[:1]
        command = replace(command, env={**command.env, **recipe_file.exports})
        for line in list_recipe_lines(recipe_file, targets):
            yield from parse_script(line, command)


def list_recipe_lines(recipe_file: RecipeFile, targets: Sequence[str]) -> Iterator[str]:
    """Yield the lines that `targets` run, with those of their prerequisites first."""
    visited_names = set()

    def iterate_lines(names: Sequence[str], depth: int) -> Iterator[str]:
        for name in names:
            recipe = recipe_file.recipes.get(name)
            if recipe and name not in visited_names and depth < _MAX_DEPTH**2:
                visited_names.add(name)
                yield from iterate_lines(recipe.prerequisites, depth + 1)
                yield from recipe.lines

    return iterate_lines(targets, 0)


def _mark_prepared_commands(leaves: list[Command], recipe: Command) -> Iterator[Command]:
    """Attach `recipe` to the commands that follow an unknown one, such as a code generator."""
    is_prepared = False
    for leaf in leaves:
        yield replace(leaf, recipe=recipe.argv) if is_prepared and leaf.cwd == recipe.cwd else leaf
        is_known = identify_tool(leaf) or is_housekeeping(leaf) or _INSTALL_PATTERN.match(" ".join(leaf.argv))
        is_prepared |= leaf.is_enforced and not is_known
