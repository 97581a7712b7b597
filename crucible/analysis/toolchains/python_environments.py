"""Builds the commands that create a Python project's environment with uv, Poetry, PDM or pip."""

import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence

from crucible.analysis.documents import get_list, get_strings, get_table, parse_toml
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.python_dependencies import (
    InstallRequest,
    PythonDependencies,
    filter_development_groups,
    get_pdm_groups,
    is_plain_requirement,
    list_group_requirements,
    list_project_requirements,
    parse_package_name,
)
from crucible.utils.frozen import frozen_dataclass


@frozen_dataclass
class PythonEnvironment:
    manager: str
    setup: str | None
    launcher: tuple[str, ...] = ()  # The argv prefix that runs a program in the environment.


def build_uv_environment(
    manifests: ProjectManifests, request: InstallRequest, requirements: Sequence[str]
) -> PythonEnvironment:
    """`requirements` are the packages that the checks need and the lock file lacks."""
    pyproject = manifests.read_toml("pyproject.toml")
    settings = get_table(pyproject, "tool", "uv")
    flags = ["--all-packages"] if "workspace" in settings else []
    selected_entries = [{"group": "dev"}]  # In the format of `tool.uv.conflicts`. uv installs it by default.
    for kind, defined, requested in (
        ("extra", get_table(pyproject, "project", "optional-dependencies"), request.extras),
        ("group", get_table(pyproject, "dependency-groups"), request.groups),
    ):
        if f"--all-{kind}s" in request.flags:
            flags.append(f"--all-{kind}s")
            continue
        for name in _select_names(defined, [*requested, *filter_development_groups(defined)]):
            entry = {kind: name}
            conflicting_entries = [
                *entries for entries in map(get_list, get_list(settings, "conflicts")) if entry in entries
            ]
            if (
                not any(other in conflicting_entries for other in selected_entries)
                and entry not in selected_entries
            ):
                selected_entries.append(entry)
                flags += [f"--{kind}", name]
    # A project whose CI uses only --frozen does not keep the lock file up to date with every edit.
    is_frozen = "--frozen" in request.flags and "--locked" not in request.flags
    setup = shlex.join(["uv", "sync", "--frozen" if is_frozen else "--locked", *flags])
    launcher = ("uv", "run", "--frozen", *flags, *(*("--with", package) for package in requirements))
    return PythonEnvironment("uv", setup, launcher)


def build_poetry_environment(
    manifests: ProjectManifests, request: InstallRequest, requirements: Sequence[str]
) -> PythonEnvironment:
    """`poetry install` fails if the lock file is stale. If Poetry is not installed, uv runs it."""
    pyproject = manifests.read_toml("pyproject.toml")
    poetry = get_table(pyproject, "tool", "poetry")
    extras = get_table(pyproject, "project", "optional-dependencies") | get_table(poetry, "extras")
    groups = get_table(poetry, "group")
    optional_groups = [name for name in groups if get_table(groups, name).get("optional")]
    argv = ["poetry", "install", "--no-interaction"]
    if "--all-extras" in request.flags:
        argv.append("--all-extras")
    else:
        names = _select_names(extras, [*filter_development_groups(extras), *request.extras])
        argv += [f"--extras={name}" for name in names]
    names = _select_names(optional_groups, [*filter_development_groups(groups), *request.groups])
    argv += [f"--with={name}" for name in names]
    argv += request.flags & {"--no-root"}
    launcher = ("poetry", "run") if shutil.which("poetry") else ()
    return PythonEnvironment("Poetry", _build_manager_setup(argv, requirements), launcher)


def build_pdm_environment(
    manifests: ProjectManifests, request: InstallRequest, requirements: Sequence[str]
) -> PythonEnvironment:
    """If PDM is not installed, uv runs it. It rejects a group that the lock file does not cover."""
    pyproject = manifests.read_toml("pyproject.toml")
    extras = get_table(pyproject, "project", "optional-dependencies")
    defined = extras | get_table(pyproject, "dependency-groups") | get_pdm_groups(pyproject)
    requested = [*(extras if "--all-extras" in request.flags else request.extras), *request.groups]
    names = _select_names(defined, [*filter_development_groups(defined), *requested])
    header = manifests.read_text("pdm.lock").partition("[[package]]")[0]
    locked_names = get_strings(get_table(parse_toml(header), "metadata").get("groups"))
    options = [f"--group={name}" for name in names if name in locked_names or not locked_names]
    argv = ["PDM_CHECK_UPDATE=0", "PDM_IGNORE_SAVED_PYTHON=1", "pdm", "install", "--frozen-lockfile"]
    return PythonEnvironment("PDM", _build_manager_setup([*argv, *options], requirements))


def build_pip_environment(
    manifests: ProjectManifests,
    dependencies: PythonDependencies,
    request: InstallRequest,
    requirements: Sequence[str],
    locked_versions: Mapping[str, str],
) -> PythonEnvironment:
    pyproject, has_uv = manifests.read_toml("pyproject.toml"), shutil.which("uv") is not None
    defined_extras = get_table(pyproject, "project", "optional-dependencies")
    requested_extras = list(defined_extras) if "--all-extras" in request.flags else request.extras
    extras = list(dict.fromkeys([*dependencies.extras, *requested_extras]))
    groups = _select_names(get_table(pyproject, "dependency-groups"), [*dependencies.groups, *request.groups])
    arguments = [*("-r", path) for path in dependencies.requirements_files]
    packages = list(dependencies.tool_requirements)
    # Where uv can read the manifest itself, a change to the manifest takes effect in setup.
    if dependencies.is_package:
        arguments += ["-e", f".[{','.join(extras)}]" if extras else "."]
    elif has_uv and list_project_requirements(pyproject, extras):
        arguments += [
            "-r",
            "pyproject.toml",
            *(f"--extra={name}" for name in _select_names(defined_extras, extras)),
        ]
    else:
        packages += list_project_requirements(pyproject, extras)
    if has_uv:
        arguments += [f"--group={name}" for name in groups]
    else:
        packages += list_group_requirements(pyproject, groups)
    for package in dict.fromkeys([*packages, *requirements]):
        version = (
            locked_versions.get(parse_package_name(package)) if package.replace("-", "").isalnum() else None
        )
        if is_plain_requirement(package):
            arguments.append(f"{package}=={version}" if version else package)
    command = _build_pip_install_command(arguments) if arguments else "true"
    if paths := [path for path in request.requirements_files if path not in dependencies.requirements_files]:
        # These files often list optional packages that need system libraries. Their tests skip without them.
        full_command = _build_pip_install_command(
            [*arguments, *(*("-r", path) for path in dict.fromkeys(paths))]
        )
        command = f"({full_command} || {command})"
    return PythonEnvironment("pip", f"{_build_virtualenv_command()} && {command}")


def build_isolated_launcher(requirements: Sequence[str]) -> tuple[str, ...]:
    """Unlike `uvx`, this writes only to uv's cache, so it works in the sandbox."""
    env = ("env", "UV_COMPILE_BYTECODE=0")  # The environment is new on every run, so bytecode is not reused.
    return (*env, "uv", "run", "--isolated", "--no-project", *(f"--with={name}" for name in requirements))


def _select_names(defined: Collection[str], requested: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys(requested) if name in defined]


def _build_manager_setup(argv: Sequence[str], requirements: Sequence[str]) -> str:
    """Return a setup that runs `argv`, which can start with variables, and then adds `requirements`."""
    program = next(word for word in argv if "=" not in word)
    launcher = "" if shutil.which(program) else f"{shlex.join(build_isolated_launcher([program]))} env "
    commands = [_build_virtualenv_command(), f'{launcher}VIRTUAL_ENV="$PWD/.venv" {shlex.join(argv)}']
    if requirements:
        commands.append(_build_pip_install_command(requirements))
    return " && ".join(commands)


def _build_virtualenv_command() -> str:
    if shutil.which("uv"):  # Without --seed, a station's `pip` would resolve to the operator's.
        return "uv venv -q --seed --allow-existing .venv"
    return "python3 -m venv .venv && echo '*' > .venv/.gitignore"


def _build_pip_install_command(arguments: Sequence[str]) -> str:
    installer = "uv pip install --python .venv" if shutil.which("uv") else ".venv/bin/python -m pip install"
    return f"{installer} {shlex.join(arguments)}"
