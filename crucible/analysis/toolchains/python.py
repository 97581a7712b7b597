"""Detects Python projects that use uv, Poetry, PDM or pip."""

import posixpath
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from crucible.analysis.toolchains.base import CheckCandidate, ProjectManifests, Toolchain, build_checks
from crucible.analysis.toolchains.commands.coverage import PythonCoverage
from crucible.analysis.toolchains.commands.declared import DeclaredCommands, ToolCall, get_check_env
from crucible.analysis.toolchains.commands.shell import join_arguments
from crucible.analysis.toolchains.environment import find_checkout_virtualenv
from crucible.analysis.toolchains.python_commands import MANIFEST_FILES, list_test_files, select_calls
from crucible.analysis.toolchains.python_dependencies import (
    InstallRequest,
    PythonDependencies,
    find_providing_groups,
    is_plain_requirement,
    parse_package_name,
    read_dependencies,
    read_install_commands,
    read_locked_versions,
)
from crucible.analysis.toolchains.python_environments import (
    PythonEnvironment,
    build_isolated_launcher,
    build_pdm_environment,
    build_pip_environment,
    build_poetry_environment,
    build_uv_environment,
)

_OTHER_MANIFEST_FILES = ("package.json", "go.mod", "Cargo.toml", "CMakeLists.txt", "pom.xml", "gradlew")
_MAX_LABEL_ARGUMENTS = 2
_MANAGER_ENVIRONMENTS = {"poetry": build_poetry_environment, "pdm": build_pdm_environment}
# Program -> its package, where the names differ. None if it needs only Python and the project's dependencies.
_PACKAGE_NAMES = {
    **dict.fromkeys(("python", "unittest", "django", "django-admin", "trial")),
    "lint-imports": "import-linter",
}
_MODULE_NAMES = ("pytest", "unittest", "django")  # `python3 -m` makes the working directory importable.
# These tools do not import the project, so they can run in an environment of their own.
_STANDALONE_PACKAGES = ("ruff", "black", "isort", "codespell", "flake8")


def detect_toolchain(manifests: ProjectManifests, declared: DeclaredCommands) -> Toolchain | None:
    if not manifests.has_any_file(*MANIFEST_FILES) and (
        manifests.has_any_file(*_OTHER_MANIFEST_FILES) or not list_test_files(manifests)
    ):
        return None
    dependencies = read_dependencies(manifests)
    calls = select_calls(manifests, declared, dependencies)
    uv_lock = declared.manifests.read_text(find_uv_lock(manifests, declared.manifests) or "")
    managers = [name for name in _MANAGER_ENVIRONMENTS if manifests.has_any_file(f"{name}.lock")]
    if ci_managers := [name for step in declared.ci_steps if (name := step.command.argv[0]) in managers]:
        uv_lock = ""  # With several lock files, only the one that CI uses is kept up to date.
    manager = next(iter(ci_managers or managers), "")
    locked_versions = read_locked_versions(uv_lock or manifests.read_text(f"{manager}.lock"))
    provided_packages = {*locked_versions, *dependencies.package_names}
    calls = [
        _pin_tool(call, declared, _read_request(manifests, declared, [call]), provided_packages)
        for call in calls
    ]
    request = _read_request(manifests, declared, [call for call in calls if not call.command.requirements])
    requirements = _list_requirements(calls, request)
    unlocked_requirements = [text for text in requirements if parse_package_name(text) not in locked_versions]
    if not request.groups:
        missing_names = set(map(parse_package_name, requirements)) - dependencies.package_names
        request.groups += find_providing_groups(manifests.read_toml("pyproject.toml"), missing_names)
    if uv_lock and shutil.which("uv"):
        environment = build_uv_environment(manifests, request, unlocked_requirements)
    elif manager and (shutil.which(manager) or shutil.which("uv")):
        environment = _MANAGER_ENVIRONMENTS[manager](manifests, request, unlocked_requirements)
    elif _needs_no_setup(manifests, dependencies, request, calls):
        environment = PythonEnvironment("pip", None)
    else:
        environment = build_pip_environment(manifests, dependencies, request, requirements, locked_versions)
    checks = build_checks(
        _build_candidate(call, environment, manifests.directory, _build_label(call, calls)) for call in calls
    )
    setup_inputs = (*dependencies.setup_inputs, *request.requirements_files)
    setup = _build_setup_command(environment, calls)
    return Toolchain("Python", environment.manager, checks, setup, setup_inputs)


def find_uv_lock(manifests: ProjectManifests, repository: ProjectManifests) -> str | None:
    """Return the path of the project's `uv.lock`, or that of the workspace of which it is a member."""
    directory = Path(manifests.directory)
    for ancestor in (directory, *directory.parents):
        path, relative_path = (ancestor / "uv.lock").as_posix(), directory.relative_to(ancestor).as_posix()
        if path in repository.files and (
            ancestor == directory
            or any(
                f'{kind} = "{relative_path}" }}' in repository.read_text(path)
                for kind in ("editable", "virtual")
            )
        ):
            return path
    return None


def _get_package_name(call: ToolCall) -> str | None:
    return _PACKAGE_NAMES.get(program := call.command.argv[0], program)


def _read_request(
    manifests: ProjectManifests, declared: DeclaredCommands, calls: Sequence[ToolCall]
) -> InstallRequest:
    """Return what the CI jobs, tox environments and nox sessions of `calls` install."""
    origins = {call.command.origin[:size] for call in calls for size in (1, 2, 3)}
    leaves = (leaf for leaf in declared.iterate_leaves(manifests.directory) if leaf.origin in origins)
    return read_install_commands(manifests, leaves)


def _pin_tool(
    call: ToolCall, declared: DeclaredCommands, request: InstallRequest, provided_packages: set[str]
) -> ToolCall:
    """Take a tool's version from the first of: the call, the project, the CI job, the pre-commit hook."""
    name, requirements = _get_package_name(call), call.command.requirements
    if call.tool.role == "tests":
        requirements = ()
    elif requirements not in ((), (name,)) or name not in _STANDALONE_PACKAGES:
        return call
    elif name in provided_packages or request.requirements_files or request.extras or request.groups:
        requirements = ()
    else:
        requested = tuple(text for key, text in request.requirements.items() if name in key)  # With plugins.
        hooks = [hook.command.requirements for hook in declared.hook_calls if _get_package_name(hook) == name]
        requirements = next(filter(None, hooks), requested) if requested in ((), (name,)) else requested
        if name not in map(parse_package_name, requirements) and requirements:
            requirements = (name, *requirements)
    return replace(call, command=replace(call.command, requirements=requirements))


def _list_requirements(calls: Sequence[ToolCall], request: InstallRequest) -> list[str]:
    """Return the packages that `calls` need in the project's environment."""
    requirements = dict(request.requirements)
    for call in calls:
        if call.coverage:
            requirements.setdefault(call.coverage.package_name, call.coverage.package_name)
        if not call.command.requirements and (name := _get_package_name(call)):
            requirements.setdefault(name, name)
        elif not shutil.which("uv"):
            requirements |= {parse_package_name(package): package for package in call.command.requirements}
    return list(requirements.values())


def _needs_no_setup(
    manifests: ProjectManifests,
    dependencies: PythonDependencies,
    request: InstallRequest,
    calls: Sequence[ToolCall],
) -> bool:
    """Return whether the project declares no dependency, and the tools of `calls` are installed."""
    if dependencies.needs_install or request.requirements or request.requirements_files:
        return False
    virtualenv = find_checkout_virtualenv(manifests.checkout_directory)
    python = virtualenv / "bin/python3" if virtualenv else Path(shutil.which("python3") or "shims/python3")

    def is_available(call: ToolCall) -> bool:
        program = call.command.argv[0]
        if call.coverage:
            return False
        if call.command.requirements:
            return shutil.which("uv") is not None
        if _get_package_name(call) is None or (call.tool.role != "tests" and shutil.which(program)):
            return True
        # A version manager's shim exists even if the active version lacks the program.
        return python.parent.name != "shims" and python.with_name(program).exists()

    return all(map(is_available, calls))


def _build_setup_command(environment: PythonEnvironment, calls: Sequence[ToolCall]) -> str | None:
    """Also download what the checks' launchers install, because a check's writes to uv's cache are discarded.

    A failed download fails only its check.
    """
    launchers = dict.fromkeys(_select_launcher(call, environment) for call in calls)
    downloads = [
        f"({shlex.join([*launcher, 'true'])} || true)"
        for launcher in launchers
        if any(word.startswith("--with") for word in launcher)
    ]
    return " && ".join(filter(None, [environment.setup, *downloads])) or None


def _can_run_recipe(call: ToolCall) -> bool:
    return bool(call.command.recipe and shutil.which(call.command.recipe[0]))


def _select_launcher(call: ToolCall, environment: PythonEnvironment) -> tuple[str, ...]:
    requirements = list(filter(is_plain_requirement, call.command.requirements))
    is_isolated = requirements and shutil.which("uv") and not _can_run_recipe(call)
    return build_isolated_launcher(requirements) if is_isolated else environment.launcher


def _list_argvs(call: ToolCall) -> list[list[str]]:
    """Return the commands that run the tool and enforce its coverage threshold, if it has one."""
    program, *arguments = call.command.argv
    coverage = call.coverage or PythonCoverage((), (), ())
    if coverage.launcher:
        prefix = ["python3", "-m", *coverage.launcher, *([] if program == "python" else ["-m", program])]
    elif program in _MODULE_NAMES:
        prefix = ["python3", "-m", program]
    else:
        prefix = [program.replace("python", "python3")]
    test_argv = [*prefix, *arguments, *coverage.pytest_options]
    return [test_argv, *(["python3", "-m", *argv] for argv in coverage.report_argvs)]


def _build_label(call: ToolCall, calls: Sequence[ToolCall]) -> str:
    """Return the program of a static check, or the arguments that the tool's first call lacks."""
    if call.tool.role == "tests":
        return ""
    first_argv = next(other.command.argv for other in calls if other.tool == call.tool)
    words = [word.rpartition("=")[2] for word in call.command.argv if word not in first_argv]
    return " ".join(words[:_MAX_LABEL_ARGUMENTS]) or call.command.argv[0]


def _build_candidate(
    call: ToolCall, environment: PythonEnvironment, directory: str, label: str
) -> CheckCandidate:
    command, launcher = call.command, _select_launcher(call, environment)
    if _can_run_recipe(call):
        return CheckCandidate(
            call.tool.role, shlex.join([*launcher, *command.recipe]), label=command.recipe[-1]
        )
    text = " && ".join(join_arguments([*launcher, *argv]) for argv in _list_argvs(call))
    if re.fullmatch(r"[\w.][\w./:-]*", import_path := command.env.get("PYTHONPATH", "")):
        text = f'env PYTHONPATH="{import_path}:$PYTHONPATH" {text}'
    if command.file_list_command:
        text = f"{command.file_list_command} | xargs -0 {text}"
    if command.cwd != directory:
        text = f"cd {shlex.quote(posixpath.relpath(f'/{command.cwd}', f'/{directory}'))} && {text}"
    return CheckCandidate(call.tool.role, text, get_check_env(command), label)
