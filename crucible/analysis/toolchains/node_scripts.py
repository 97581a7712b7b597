"""Selects the package.json scripts that serve as checks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from crucible.analysis.toolchains.base import CheckCandidate, ProjectManifests
from crucible.analysis.toolchains.commands.coverage import enforces_node_coverage
from crucible.analysis.toolchains.commands.declared import DeclaredCommands, get_check_env
from crucible.analysis.toolchains.commands.expansion import Step
from crucible.analysis.toolchains.commands.package_scripts import (
    PACKAGE_MANAGERS,
    get_scripts,
    parse_script_calls,
)
from crucible.analysis.toolchains.commands.shell import Command, join_arguments
from crucible.analysis.toolchains.commands.tools import identify_tool, remove_launchers
from crucible.utils.frozen import frozen_dataclass

# Makes test runners disable watch mode and snapshot writing, and reject `.only`.
CHECK_ENV = {"CI": "true"}
CONVENTIONAL_SCRIPTS = {
    "tests": ("test", "test:unit", "test:node"),
    "lint": ("lint:check", "check:lint", "lint:ci", "lint", "test:lint"),
    "types": ("typecheck", "type-check", "check-types", "check:types", "types:check", "test:types"),
    "format": ("format:check", "check:format", "fmt:check", "check:fmt", "prettier:check", "check-format"),
}

_ROLES_BY_NAME_PATTERN = {
    "build": r"^(?:build|compile|generate|codegen)\b|prepare$",
    "types": r"type-?check|\btypes\b",
    "lint": r"lint|^check\b",
    "tests": r"^test\b",
}
_EXCLUDED_NAME_PATTERN = re.compile(
    r"e2e|perf|bench|size|watch|browser|playwright|cypress|storybook|docs|website|example|integration|deno|bun\b"
)
_TARBALL_INSTALL_PATTERN = re.compile(rf"(?:{'|'.join(PACKAGE_MANAGERS)}) (?:add|install|i) (?!.*://).*\.tgz")
_BROWSER_PROGRAMS = {"playwright", "cypress", "wdio", "karma"}
_WRITE_FLAGS = {"--write", "--fix", "--apply"}
_FIX_FLAGS = {*_WRITE_FLAGS, "--unsafe"}


@frozen_dataclass
class _ScriptRun:
    role: str
    name: str
    step: Step
    is_recursive: bool = False
    has_threshold: bool = False  # It fails if coverage is too low.
    later_commands: tuple[Command, ...] = ()  # These follow `step`, for example to apply the threshold.

    @property
    def origin(self) -> tuple[str, ...]:
        return self.step.command.origin

    @property
    def text(self) -> str:
        commands = (self.step.command, *self.later_commands)
        return " && ".join(join_arguments(command.argv) for command in commands)

    @property
    def leaf_argvs(self) -> set[tuple[str, ...]]:
        return {leaf.argv for leaf in self.step.leaves}


def select_script_checks(
    manifests: ProjectManifests, declared: DeclaredCommands, manager: str
) -> list[CheckCandidate]:
    """Return the scripts that CI runs. Conventionally named scripts supply what CI does not run."""
    candidates = list(_select_ci_checks(manifests, declared, manager))
    roles = {candidate.role for candidate in candidates}
    has_known_ci = bool(roles) and not declared.has_external_workflows
    is_complete = has_known_ci and roles != {"tests"}
    for role, names in CONVENTIONAL_SCRIPTS.items():
        if role in roles or (role != "tests" and is_complete):
            continue
        runs = (_read_conventional_script(manifests, declared, manager, role, name) for name in names)
        usable_runs = [run for run in runs if run and run.role == role]
        if run := min(usable_runs, key=lambda run: _starts_browser(run.step), default=None):
            may_be_broken = role != "tests" and has_known_ci  # CI does not run it.
            candidates.append(CheckCandidate(role, run.text, CHECK_ENV, allow_base_failure=may_be_broken))
    return sorted(candidates, key=lambda candidate: candidate.role != "tests")


def build_script_argv(manager: str, name: str) -> tuple[str, ...]:
    return (
        (manager, name) if name == "test" and manager in ("npm", "pnpm", "yarn") else (manager, "run", name)
    )


def _read_conventional_script(
    manifests: ProjectManifests, declared: DeclaredCommands, manager: str, role: str, name: str
) -> _ScriptRun | None:
    script = get_scripts(manifests).get(name)
    if not script or "no test specified" in script:
        return None
    step = declared.expand_command(Command(build_script_argv(manager, name), manifests.directory))
    if not step.is_safe or (declared.ci_calls and _needs_browser(step)):
        return None
    return _remove_write_flags(_ScriptRun(role, name, step))


def _remove_write_flags(run: _ScriptRun) -> _ScriptRun | None:
    """Replace a script that fixes files with its tools' read-only commands. Return None if it has none."""
    leaves = run.step.leaves
    if run.role in ("tests", "build") or all(_WRITE_FLAGS.isdisjoint(leaf.argv) for leaf in leaves):
        return run
    commands, roles = [], []
    for leaf in leaves:
        if not (tool := identify_tool(leaf)) or leaf.cwd != run.step.command.cwd or not leaf.is_resolved:
            return None
        # A formatter that writes files accepts any formatting.
        if leaf.is_enforced and (tool.role != "format" or _WRITE_FLAGS.isdisjoint(leaf.argv)):
            commands.append(leaf.with_argv(*(word for word in leaf.argv if word not in _FIX_FLAGS)))
            roles.append(tool.role)
    if not commands:
        return None
    step = replace(run.step, command=commands[0])
    return replace(
        run, role=run.role if run.role in roles else roles[0], step=step, later_commands=(*commands[1:],)
    )


def _select_ci_checks(
    manifests: ProjectManifests, declared: DeclaredCommands, manager: str
) -> Iterator[CheckCandidate]:
    """Steps that follow a build are chained into one check, because checks run concurrently."""
    selected: list[_ScriptRun] = []
    chain: list[_ScriptRun] = []
    builds: list[_ScriptRun] = []
    runs = filter(None, (_classify_step(manifests, declared, manager, step) for step in declared.ci_steps))
    jobs = [list(job) for _, job in groupby(runs, key=lambda run: run.origin)]
    for job in sorted(jobs, key=lambda job: all(run.name != "test" for run in job)):
        job_builds = []
        for run in job:
            if run.role == "build":
                job_builds.append(run)
            elif not _is_redundant(run, selected):
                selected.append(run)
                if job_builds and run.role != "format":
                    chain += [*job_builds, run]
        builds += job_builds
    for run in selected:
        if run not in chain and not _is_prefix_of_other(run, selected):
            yield CheckCandidate(run.role, run.text, get_check_env(run.step.command) | CHECK_ENV, run.name)
    if chain:
        roles = [run.role for run in chain if run.role != "build"]
        env = {**get_check_env(run.step.command) for run in chain} | CHECK_ENV
        text = " && ".join(dict.fromkeys(run.text for run in chain))
        yield CheckCandidate("tests" if "tests" in roles else roles[0], text, env, "build")
    elif (
        builds
        and selected
        and not any(run.role == "types" or _is_redundant(builds[0], [run]) for run in selected)
    ):
        yield CheckCandidate("build", builds[0].text, CHECK_ENV)


def _is_prefix_of_other(run: _ScriptRun, selected: Sequence[_ScriptRun]) -> bool:
    """Return whether another of `selected` runs the same command, and then applies a coverage threshold."""
    env = get_check_env(run.step.command)
    return any(
        other.text.startswith(f"{run.text} && ") and get_check_env(other.step.command) == env
        for other in selected
    )


def _needs_browser(step: Step) -> bool:
    """Return whether every test runner of `step` needs a browser, which setup does not install."""
    tools = filter(None, map(identify_tool, step.leaves))
    has_other_tests = any(tool.role == "tests" for tool in tools)
    return not has_other_tests and _starts_browser(step)


def _starts_browser(step: Step) -> bool:
    return any(leaf.argv[0] in _BROWSER_PROGRAMS for leaf in step.leaves)


def _is_redundant(run: _ScriptRun, selected: Sequence[_ScriptRun]) -> bool:
    """Return whether `run` repeats the commands of `selected`, or is a variant of their tests."""
    if run.is_recursive and all(other.is_recursive for other in selected if other.name == run.name):
        return any(other.text == run.text for other in selected)  # Filters can select different members.
    if run.has_threshold and not any(other.has_threshold for other in selected):
        return False
    if run.leaf_argvs <= {*other.leaf_argvs for other in selected}:
        return True
    is_variant = bool(re.search(r"cov|\bci\b", run.name))
    # Besides the job that runs `test`, other jobs usually cover other runtimes, which need their own setup.
    return run.role == "tests" and any(
        is_variant or other.name == run.name or (other.name == "test" and other.origin != run.origin)
        for other in selected
        if other.role == "tests"
    )


def _classify_step(
    manifests: ProjectManifests, declared: DeclaredCommands, manager: str, step: Step
) -> _ScriptRun | None:
    command = step.command
    if not (step.is_safe and command.is_enforced and command.is_resolved and step.leaves):
        return None
    bare_command = [command, *remove_launchers(command)][-1]
    calls = parse_script_calls(declared.manifests, bare_command)
    tools = [tool for leaf in step.leaves if (tool := identify_tool(leaf)) and tool.language == "JavaScript"]
    if (
        calls
        and calls[0].directory == manifests.directory
        and bare_command.argv[0] in (manager, "npm", "turbo")
    ):
        name = calls[0].name
        if command.cwd != manifests.directory or command.argv == ("npm", "run", name):
            command = replace(command, argv=build_script_argv(manager, name), cwd=manifests.directory)
    elif not calls and tools and command.cwd == manifests.directory and len(step.leaves) == 1:
        name, command = tools[0].name, step.leaves[0]
        if not command.is_resolved or f'"{name.split()[0]}"' not in manifests.read_text("package.json"):
            return None
    else:
        return None
    if _EXCLUDED_NAME_PATTERN.search(name) or _needs_browser(step):
        return None
    roles = [role for role, pattern in _ROLES_BY_NAME_PATTERN.items() if re.search(pattern, name)]
    if roles[:1] != ["build"]:
        roles = [
            *(tool.role for tool in tools if tool.role == "tests"),
            *roles,
            *(tool.role for tool in tools),
        ]
        if roles[:1] == ["tests"] and tools and len(tools) == len(step.leaves):
            roles = sorted((tool.role for tool in tools), key=lambda role: role != "tests")
    if not roles:
        return None
    scripts = get_scripts(manifests)
    threshold_step = _find_threshold_step(declared, step) if roles[0] == "tests" else None
    has_threshold = bool(threshold_step) or enforces_node_coverage(declared.manifests, step.leaves)
    if has_threshold:
        command = command.with_argv(*command.coverage_launcher, *command.argv)
    elif "test" in scripts and re.fullmatch(rf"(?:nyc|c8) .*{manager} (?:run )?test", scripts.get(name, "")):
        name, command = "test", command.with_argv(*build_script_argv(manager, "test"))
    is_recursive = any(call.is_recursive for call in calls)
    step = replace(step, command=_remove_tarball_variables(declared, command))
    later_commands = (threshold_step.command,) if threshold_step else ()
    return _remove_write_flags(_ScriptRun(roles[0], name, step, is_recursive, has_threshold, later_commands))


def _remove_tarball_variables(declared: DeclaredCommands, command: Command) -> Command:
    """If the job installs a packed build, remove the step's own variables, which select that build."""
    for step in declared.ci_steps:
        if step.command.origin == command.origin and _TARBALL_INSTALL_PATTERN.match(
            " ".join(step.command.argv)
        ):
            return replace(
                command, env={name: value for name, value in command.env.items() if name in step.command.env}
            )
    return command


def _find_threshold_step(declared: DeclaredCommands, test_step: Step) -> Step | None:
    """Return the step of the same job, such as `c8 check-coverage`, that judges the data of `test_step`."""
    if not any(leaf.coverage_launcher for leaf in test_step.leaves):
        return None
    location = (test_step.command.origin, test_step.command.cwd)
    steps = [step for step in declared.ci_steps if (step.command.origin, step.command.cwd) == location]
    test_steps = [
        step for step in steps if any(leaf.coverage_launcher and identify_tool(leaf) for leaf in step.leaves)
    ]
    if test_steps != [test_step]:
        return None
    later_steps = (
        step for step in steps[steps.index(test_step) + 1 :] if step.is_safe and step.command.is_resolved
    )
    return next(
        (step for step in later_steps if enforces_node_coverage(declared.manifests, step.leaves)), None
    )
