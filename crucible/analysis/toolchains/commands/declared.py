"""Collects the commands that a project declares, and selects those that can serve as checks."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands import hatch, pre_commit, pyproject_tasks
from crucible.analysis.toolchains.commands.coverage import PythonCoverage
from crucible.analysis.toolchains.commands.expansion import Step, expand_step
from crucible.analysis.toolchains.commands.package_scripts import get_package_directory
from crucible.analysis.toolchains.commands.recipes import RECIPE_FILE_NAMES, read_recipes
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.commands.tools import Role, Tool, has_side_effects, identify_tool
from crucible.analysis.toolchains.commands.workflows import EXTERNAL_WORKFLOW_PROGRAM, list_workflow_commands
from crucible.utils.frozen import frozen_dataclass

RECIPE_NAMES: dict[Role, tuple[str, ...]] = {
    "tests": ("test", "tests", "check"),
    "lint": ("lint",),
    "types": ("typecheck", "type-check", "types", "typing", "mypy"),
    "format": ("format-check", "fmt-check", "check-format"),
}
# These describe the CI machine or its output format, not the check.
_CI_VARIABLE_PATTERN = re.compile(
    r"(?:UV|PIP|POETRY|PDM|HATCH|GITHUB|GH|CIBW|RUFF|COVERAGE|TOX|CARGO|RUSTUP|NPM|LD|DYLD|XDG|GIT|CRUCIBLE)_\w+|NOX\w+|TOXENV|PATH|HOME"
    r"|\w*TOOLCHAIN\w*"
    r"|TMPDIR|SKIP|GO(?:PATH|BIN|OS|ARCH)|PYTHONPATH|\w*(?:COLORS?|PROXY|VERSION|TOKEN|_URL|_DIR)"
)


@frozen_dataclass
class ToolCall:
    tool: Tool
    command: Command
    coverage: PythonCoverage | None = None


class DeclaredCommands:
    """The commands of the whole repository. Each `directory` is relative to its root."""

    def __init__(self, manifests: ProjectManifests) -> None:
        self.manifests = manifests
        self._task_steps: dict[str, list[Step]] = {}

    @cached_property
    def ci_steps(self) -> list[Step]:
        distinct_commands = {repr(command): command for command in list_workflow_commands(self.manifests)}
        return [*map(self.expand_command, distinct_commands.values())]

    @cached_property
    def ci_calls(self) -> list[ToolCall]:
        return _list_tool_calls(self.ci_steps)

    @cached_property
    def has_external_workflows(self) -> bool:
        """Whether CI may run further checks, which this repository's files do not show."""
        return any(step.command.argv == (EXTERNAL_WORKFLOW_PROGRAM,) for step in self.ci_steps)

    @cached_property
    def hook_calls(self) -> list[ToolCall]:
        return _list_tool_calls([self.expand_command(Command(("pre-commit", "run")))])

    def expand_command(self, command: Command) -> Step:
        return expand_step(self.manifests, command)

    def list_task_steps(self, directory: str) -> list[Step]:
        """Return the default tox and nox runs in `directory`, and its conventionally named tasks."""
        if directory not in self._task_steps:
            commands = [Command((program,), directory, origin=(program,)) for program in ("tox", "nox")]
            commands += [
                Command(argv, directory, origin=(" ".join(argv),)) for argv in self._list_tasks(directory)
            ]
            self._task_steps[directory] = [*map(self.expand_command, commands)]
        return self._task_steps[directory]

    def _list_tasks(self, directory: str) -> Iterator[tuple[str, ...]]:
        names = [*names for names in RECIPE_NAMES.values()]
        for program in RECIPE_FILE_NAMES:
            recipes = read_recipes(self.manifests, program, directory).recipes
            yield from ((program, name) for name in names if name in recipes)
        for program in pyproject_tasks.TASK_TABLE_KEYS:
            _, tasks = pyproject_tasks.find_tasks(self.manifests, program, directory)
            yield from ((program, name) for name in names if name in tasks)
        yield from hatch.list_hatch_tasks(self.manifests, Command((), directory), names)

    def iterate_leaves(self, directory: str) -> Iterator[Command]:
        for step in (*self.ci_steps, *self.list_task_steps(directory)):
            yield from step.leaves

    def has_ci_checks(self, language: str) -> bool:
        return any(call.tool.language == language for call in self.ci_calls)

    def list_ci_languages(self, directory: str) -> set[str]:
        """Return the languages that CI checks in `directory`, other than through another package's script."""
        languages = {call.tool.language for call in self.ci_calls if call.command.cwd == directory}
        if "JavaScript" in languages and not any(
            get_package_directory(step.command) == directory for step in self.ci_steps
        ):
            languages.remove("JavaScript")
        return languages

    def select_calls(
        self, language: str, directory: str, normalize: Callable[[ToolCall], ToolCall | None]
    ) -> list[ToolCall]:
        """Return the tests and static checks of the project in `directory`.

        CI takes precedence over task runners. `normalize` rewrites a call, or returns None to reject it.
        """

        def filter_calls(calls: Iterable[ToolCall], *, is_test: bool) -> list[ToolCall]:
            candidates = (
                normalize(call)
                for call in calls
                if call.tool.language == language
                and (call.tool.role == "tests") == is_test
                and re.sub(r"(?:^|/)tests?$", "", call.command.cwd) in (directory, directory.strip("."))
            )
            return [call for call in candidates if call and call.command.is_resolved]

        def list_task_calls() -> list[ToolCall]:
            return _list_tool_calls(self.list_task_steps(directory))

        tests = filter_calls(self.ci_calls, is_test=True) or filter_calls(list_task_calls(), is_test=True)
        static_calls = filter_calls(self.ci_calls, is_test=False)
        if not self.has_ci_checks(language) or (self.has_external_workflows and not static_calls):
            static_calls = filter_calls(list_task_calls(), is_test=False)
        if not static_calls or "ci" in self.manifests.read_yaml(pre_commit.CONFIG_FILE_NAME):
            static_calls += filter_calls(self.hook_calls, is_test=False)
        return self._remove_variants([*tests, *static_calls])

    def _remove_variants(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Keep each tool's calls from its first job. Other jobs add other paths, or a coverage threshold."""
        kept_calls: dict[tuple[str, ...], ToolCall] = {}  # By argv.
        for call in calls:
            others = [other for other in kept_calls.values() if other.tool == call.tool]
            is_new = call.command.argv not in kept_calls and all(
                other.command.origin == call.command.origin or self._adds_paths(call, other)
                for other in others
            )
            if is_new or (call.coverage and not any(other.coverage for other in others)):
                kept_calls[call.command.argv] = call
        return list(kept_calls.values())

    def _adds_paths(self, call: ToolCall, kept_call: ToolCall) -> bool:
        """Return whether `call` names paths that `kept_call` omits. Only static checks may also overlap."""

        def list_paths(command: Command) -> list[str]:
            operands = (word for word in command.argv[1:] if not word.startswith("-"))
            paths = map(command.resolve_path, operands)
            return [f"{path}/" for path in paths if self.manifests.has_path(path)]

        paths, kept_paths = list_paths(call.command), list_paths(kept_call.command)
        if call.tool.role != "tests":
            return bool(kept_paths) and any(not path.startswith(tuple(kept_paths)) for path in paths)
        pairs = [(one, other) for one in paths for other in kept_paths]
        return bool(pairs) and not any(one.startswith(other) or other.startswith(one) for one, other in pairs)


def get_check_env(command: Command) -> dict[str, str]:
    """Return the variables of `command` that have a literal value and apply outside CI."""
    return {
        name: value
        for name, value in command.env.items()
        if re.fullmatch(r"\w+", name)
        and not _CI_VARIABLE_PATTERN.fullmatch(name.upper())
        and not re.search(r"^$|[$`]|^[/~]|://", value)
    }


def _list_tool_calls(steps: Iterable[Step]) -> list[ToolCall]:
    return [
        ToolCall(tool, leaf)
        for step in steps
        for leaf in step.leaves
        if leaf.is_enforced
        and (tool := identify_tool(leaf))
        and not has_side_effects(leaf)
        and (step.is_safe or not leaf.recipe)
    ]
