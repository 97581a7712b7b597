"""Reads a Python project's dependencies, from its manifests and from the install commands of its CI."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from crucible.analysis.documents import get_list, get_strings, get_table
from crucible.analysis.toolchains.base import WHOLE_TREE, ProjectManifests
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.commands.tools import get_option_values, remove_options
from crucible.utils.frozen import frozen_dataclass

_DEVELOPMENT_GROUP_PATTERN = re.compile(r"tests?|testing|dev|develop|development|lint|typing|types")
_REQUIREMENTS_FILE_PATTERN = re.compile(
    r"(?:tests?/)?requirements\.txt|(?:dev|tests?)[-_]requirements\.txt"
    r"|requirements[-_/](?:base|dev|tests?|testing)\.txt"
)
# These build settings generate git-ignored modules, so a worktree must be built before it is imported.
_VERSION_MODULE_PATTERN = re.compile(r"(?i)\b(?:version[-_]file|write_to)")
_BUILD_STEP_PATTERN = re.compile(
    r"(?i)\b(?:ext[-_]modules|cythonize|maturin|scikit.build|mesonpy|setuptools.rust|build_py|mypycify"
    r"|hooks\.(?:custom|mypyc)|tool\.poetry\.build)"
)
_SETUP_INPUTS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "uv.toml", "poetry.lock", "poetry.toml"),
    *("pdm.lock", "pdm.toml"),
    *(".python-version", "*requirements*.txt", "*constraints*.txt", "**/requirements/**", "*.whl"),
    *("_version.py", "__version__.py", "version.py", "__about__.py", "VERSION"),
)
_INSTALL_PATTERN = re.compile(r"(?:uv )?pip install|uv sync|(?:poetry|pdm) (?:install|sync)")
_PIP_VALUE_OPTIONS = (
    r"-[rcfi]|--(?:requirement|constraint|group|extra|only-binary|no-binary|(?:extra-)?index-url|find-links"
    r"|python|upgrade-strategy|resolution|progress-bar|config-settings)"
)
# CI installs these to start or to report the checks, not to run them.
_CI_PACKAGE_PATTERN = re.compile(
    r"pip|uv|wheel|build|twine|poetry|pdm|hatch|pipx|virtualenv|(?:tox|nox|pre-commit|codecov|coveralls).*"
    r"|pytest-github-actions-annotate-failures"
)


@frozen_dataclass
class PythonDependencies:
    requirements_files: tuple[str, ...]
    extras: tuple[str, ...]
    groups: tuple[str, ...]
    tool_requirements: tuple[str, ...]  # From Poetry's and PDM's tables, which pip does not read.
    package_names: frozenset[str]  # Of every requirement that can be read without running setup.py.
    is_package: bool
    needs_install: bool
    setup_inputs: tuple[str, ...]


@dataclass
class InstallRequest:
    """What a project's own install commands add to its environment."""

    requirements: dict[str, str] = field(default_factory=dict)  # By package name.
    requirements_files: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)


def read_dependencies(manifests: ProjectManifests) -> PythonDependencies:
    pyproject = manifests.read_toml("pyproject.toml")
    setup_py, setup_cfg = manifests.read_text("setup.py"), manifests.read_text("setup.cfg")
    manifest_text = "\n".join([manifests.read_text("pyproject.toml"), setup_py, setup_cfg])
    text_files = (path for path in manifests.files if path.endswith(".txt"))
    requirements_files = sorted(filter(_REQUIREMENTS_FILE_PATTERN.fullmatch, text_files))
    poetry, groups = get_table(pyproject, "tool", "poetry"), get_table(pyproject, "dependency-groups")
    extras = filter_development_groups(get_table(pyproject, "project", "optional-dependencies"))
    extras += re.findall(r"""["'](tests?|testing|dev)["']\s*:""", setup_py)
    extras += re.findall(r"(?m)^(tests?|testing|dev)\s*=", setup_cfg)
    has_build_config = manifests.has_any_file("setup.py") or "build-system" in pyproject
    is_package = has_build_config and poetry.get("package-mode") is not False
    tool_requirements = [*get_table(poetry, "dev-dependencies")]
    for name in filter_development_groups(get_table(poetry, "group")):
        tool_requirements += get_table(poetry, "group", name, "dependencies")
    pdm_groups = get_pdm_groups(pyproject)
    tool_requirements += [*get_strings(pdm_groups[name]) for name in filter_development_groups(pdm_groups)]
    poetry_runtime_requirements = [name for name in get_table(poetry, "dependencies") if name != "python"]
    if not is_package:
        tool_requirements += poetry_runtime_requirements
    requirements = [
        *list_project_requirements(pyproject, extras),
        *list_group_requirements(pyproject, filter_development_groups(groups)),
        *tool_requirements,
        *poetry_runtime_requirements,
        *(*re.findall(r"(?m)^\w.*", manifests.read_text(path)) for path in requirements_files),
    ]
    has_build_step = is_package and bool(_BUILD_STEP_PATTERN.search(manifest_text))
    generates_modules = has_build_step or (is_package and bool(_VERSION_MODULE_PATTERN.search(manifest_text)))
    return PythonDependencies(
        requirements_files=tuple(requirements_files),
        extras=tuple(dict.fromkeys(extras)),
        groups=tuple(filter_development_groups(groups)),
        tool_requirements=tuple(tool_requirements),
        package_names=frozenset(map(parse_package_name, requirements)),
        is_package=is_package,
        needs_install=bool(requirements_files or extras or requirements)
        or "install_requires" in manifest_text
        or generates_modules,
        setup_inputs=WHOLE_TREE if has_build_step else _SETUP_INPUTS,
    )


def read_install_commands(manifests: ProjectManifests, commands: Iterable[Command]) -> InstallRequest:
    """Merge the pip, uv, Poetry and PDM installs among `commands`. The first pin of a package applies."""
    request = InstallRequest()
    for command in commands:
        prefix = _INSTALL_PATTERN.match(" ".join(command.argv))
        if not prefix or not command.is_enforced or command.cwd != manifests.directory:
            continue
        words = command.argv[len(prefix[0].split()) :]
        if prefix[0].startswith("pdm"):
            words = tuple(_translate_pdm_options(manifests.read_toml("pyproject.toml"), words))
        arguments: list[str] = []
        for word in words:
            attached_value = re.fullmatch(r"(-[re])=?(.+)", word)
            arguments += attached_value.groups() if attached_value else [word]
        request.flags.update(word for word in arguments if word.startswith("--"))
        is_poetry = prefix[0].startswith("poetry")
        group_options = ("--group", "--only-group", *(["--with"] if is_poetry else []))
        request.groups += _split_names(get_option_values(arguments, *group_options))
        request.extras += _split_names(get_option_values(arguments, "--extra", "--extras", "-E"))
        paths = map(posixpath.normpath, get_option_values(arguments, "-r", "--requirement"))
        request.requirements_files += [
            path for path in paths if path in manifests.files and path.endswith(".txt")
        ]
        if prefix[0].endswith("pip install"):
            operands = remove_options(arguments, r"-.*", _PIP_VALUE_OPTIONS)
        else:
            operands = [] if is_poetry else get_option_values(arguments, "--with")
        for operand in operands:
            name = parse_package_name(operand)
            if own_extras := re.fullmatch(r"\./?\[(.*)\]", operand):
                request.extras += _split_names([own_extras[1]])
            elif (
                is_plain_requirement(operand)
                and not (_CI_PACKAGE_PATTERN.fullmatch(name) or manifests.has_path(operand))
                and request.requirements.get(name, name) == name
            ):
                request.requirements[name] = operand
    return request


def get_pdm_groups(pyproject: dict[str, Any]) -> dict[str, Any]:
    """Return the groups in PDM's own table, which predates `dependency-groups`."""
    return get_table(pyproject, "tool", "pdm", "dev-dependencies")


def _translate_pdm_options(pyproject: dict[str, Any], arguments: Sequence[str]) -> Iterator[str]:
    """Yield the equivalent options of `uv sync`. PDM selects both extras and groups with `-G`."""
    extras = get_table(pyproject, "project", "optional-dependencies")
    for value in re.findall(r"(?:^| )(?:-[a-z]*G|--group|--with)(?:[ =]|(?<=G))(\S+)", " ".join(arguments)):
        if ":all" in value:
            yield "--all-extras"
        for name in _split_names([value.replace(":all", "")]):
            yield f"--extra={name}" if name in extras else f"--group={name}"
            yield from (f"--with={text}" for text in get_strings(get_pdm_groups(pyproject).get(name)))


def read_locked_versions(lock_text: str) -> dict[str, str]:
    """Return the version of each package in a `uv.lock`, `poetry.lock` or `pdm.lock`."""
    packages = re.findall(r'\nname = "(.+)"(?:\nversion = "(.+)")?', lock_text)
    return {parse_package_name(name): version for name, version in packages}


def filter_development_groups(names: Iterable[str]) -> list[str]:
    """Return the extra or group `names` that conventionally contain test and lint dependencies."""
    return [name for name in names if _DEVELOPMENT_GROUP_PATTERN.fullmatch(name)]


def list_project_requirements(pyproject: dict[str, Any], extras: Iterable[str]) -> list[str]:
    optional = [*get_list(pyproject, "project", "optional-dependencies", extra) for extra in extras]
    return get_strings([*get_list(pyproject, "project", "dependencies"), *optional])


def list_group_requirements(pyproject: dict[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Yield the requirements of the dependency groups `names`, and of the groups that they include."""
    pending_names = list(names)
    for name in pending_names:
        for entry in get_list(pyproject, "dependency-groups", name):
            if isinstance(entry, str):
                yield entry
            elif (included_name := str(get_table(entry).get("include-group"))) not in pending_names:
                pending_names.append(included_name)


def find_providing_groups(pyproject: dict[str, Any], package_names: set[str]) -> list[str]:
    """Return the first dependency group, standard or Poetry's or PDM's, that lists each package."""
    groups = {
        name: list(list_group_requirements(pyproject, [name]))
        for name in get_table(pyproject, "dependency-groups")
    }
    groups = {name: get_strings(texts) for name, texts in get_pdm_groups(pyproject).items()} | groups
    poetry_groups = get_table(pyproject, "tool", "poetry", "group")
    for name in poetry_groups:
        groups.setdefault(name, list(get_table(poetry_groups, name, "dependencies")))
    groups_by_package = {parse_package_name(text): name for name in reversed(groups) for text in groups[name]}
    return sorted({groups_by_package[name] for name in package_names & groups_by_package.keys()})


def is_plain_requirement(text: str) -> bool:
    """Return whether `text` names a package in an index, and not an option, a path or a URL."""
    return bool(re.fullmatch(r"[A-Za-z][^$`\n/@{*]*(?:\.\*)?", text)) and not text.endswith((".whl", ".gz"))


def parse_package_name(requirement: str) -> str:
    """Return the normalized (PEP 503) package name in `requirement`."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement, maxsplit=1)[0]).lower()


def _split_names(values: Iterable[str]) -> list[str]:
    return [*re.findall(r"[\w.-]+", value) for value in values if "$" not in value]
