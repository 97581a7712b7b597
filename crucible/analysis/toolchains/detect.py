"""Detects a project's default checks and setup command from the files in the operator's checkout."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from crucible.analysis.toolchains import cargo, ci_scripts, cmake, go, jvm, node, python, task_runners
from crucible.analysis.toolchains.base import (
    WHOLE_TREE,
    ProjectManifests,
    Toolchain,
    open_manifests,
    sanitize_argument,
)
from crucible.analysis.toolchains.commands.declared import DeclaredCommands
from crucible.analysis.toolchains.commands.shell import Command, parse_script
from crucible.analysis.toolchains.python_commands import MANIFEST_FILES
from crucible.analysis.toolchains.subprojects import build_scope, list_subproject_directories
from crucible.config.checks import Check
from crucible.utils.frozen import frozen_dataclass

_MAX_SUBPROJECTS = 50
_SCRIPT_EXTENSIONS = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".vue", ".svelte")
_OTHER_SOURCE_EXTENSIONS = (".py", ".go", ".rs", ".java", ".kt", ".c", ".cc", ".cpp")
_FRONT_END_GLOBS = (
    *(f"*{extension}" for extension in _SCRIPT_EXTENSIONS),
    "*css",
    "*.html",
    "*.json",
    "*lock*",
)
_MINOR_LANGUAGE_RATIO = 10
_INSTALLER_PATTERN = re.compile(
    r"(?:npm (?:ci|install)|(?:pnpm|yarn|bun|poetry) install|uv sync|cargo fetch|go mod download"
    r"|pdm (?:install|sync))(?: -\S+)*"
)


@frozen_dataclass
class DetectedProject:
    toolchains: tuple[Toolchain, ...]

    @property
    def checks(self) -> dict[str, Check]:
        """All checks, with names such as `tests`, `tests-python` and `tests-services-api`."""
        name_counts = Counter(
            *((chain.directory, name) for name in chain.checks) for chain in self.toolchains
        )
        checks: dict[str, Check] = {}
        for toolchain in self.toolchains:
            for name, check in toolchain.checks.items():
                parts = [name, *re.findall(r"\w+", toolchain.directory)]
                if name_counts[toolchain.directory, name] > 1:
                    parts.append(toolchain.language.lower())
                if "-".join(parts) in checks:
                    parts.append(str(len(checks)))
                checks["-".join(parts)] = check.model_copy(update={"cwd": toolchain.directory})
        return checks

    @property
    def setup(self) -> str | None:
        """The setup of every toolchain. It skips a directory that a change has deleted."""
        commands = (
            chain.setup
            if chain.directory == "."
            else f"(cd {shlex.quote(f'./{chain.directory}')} || exit 0; {chain.setup})"
            for chain in self.toolchains
            if chain.setup
        )
        return sanitize_argument(" && ".join(commands)) or None

    @property
    def setup_inputs(self) -> tuple[str, ...]:
        """The globs of the files that determine the output of `setup`. `*` stands for the whole tree."""
        globs = dict.fromkeys(*chain.setup_inputs for chain in self.toolchains if chain.setup)
        return WHOLE_TREE if "*" in globs else tuple(globs)


def detect_project(root: Path, checkout: Path | None = None) -> DetectedProject:
    """If `root` is an export of a commit, `checkout` is the operator's checkout of the repository."""
    with open_manifests(root, checkout) as manifests:
        declared = DeclaredCommands(manifests)
        directories = list_subproject_directories(manifests.files)[:_MAX_SUBPROJECTS]
        toolchains = _detect_root_toolchains(manifests, declared, directories)
        has_root_tests = any(toolchain.has_tests for toolchain in toolchains)
        for directory in directories:
            for toolchain in list(_detect_subproject_toolchains(declared, directory, toolchains)):
                paths = build_scope(manifests, directory, directories, has_root_tests=has_root_tests)
                checks = {
                    name: check.model_copy(update={"paths": paths})
                    for name, check in toolchain.checks.items()
                }
                toolchains.append(replace(toolchain, checks=checks, directory=directory))
        if not any(toolchain.has_tests for toolchain in toolchains):
            toolchains += _detect_recipe_toolchains(manifests, declared, toolchains)
        if not any(toolchain.has_tests for toolchain in toolchains):
            toolchains += filter(None, [ci_scripts.detect_toolchain(manifests, declared)])
    return DetectedProject(tuple(toolchains))


def detect_checks(root: Path, checkout: Path | None = None) -> dict[str, Check]:
    return detect_project(root, checkout).checks


def detect_setup_inputs(root: Path, command: str, checkout: Path | None = None) -> tuple[str, ...]:
    """Return the globs of the files that determine the output of the setup `command`."""
    detected = detect_project(root, checkout)
    if command == detected.setup:
        return detected.setup_inputs
    managers = {toolchain.tool.lower() for toolchain in detected.toolchains if toolchain.setup}
    has_only_installers = all(
        part.argv[0] in managers and part.cwd == "." and _INSTALLER_PATTERN.fullmatch(" ".join(part.argv))
        for part in parse_script(command, Command(()))
    )
    is_plain = has_only_installers and not re.search(r"[<>$`]|--no-editable", command)
    return (detected.setup_inputs if is_plain else ()) or WHOLE_TREE


def _detect_root_toolchains(
    manifests: ProjectManifests, declared: DeclaredCommands, directories: Sequence[str]
) -> list[Toolchain]:
    python_manifests = manifests
    if not re.search(
        r"(?m)^testpaths", manifests.read_text("pyproject.toml") + manifests.read_text("pytest.ini")
    ):
        # Without this, the tests of a Python subproject would make the root look like a project.
        prefixes = tuple(
            f"{directory}/"
            for directory in directories
            if manifests.has_any_file(f"{directory}/pyproject.toml", f"{directory}/setup.py")
            or not manifests.has_any_file(*MANIFEST_FILES)
        )
        python_manifests = replace(
            manifests, files=manifests.files.difference(manifests.list_files(*prefixes))
        )
    results = [python.detect_toolchain(python_manifests, declared)]
    results += (module.detect_toolchain(manifests, declared) for module in (node, go, cargo, jvm))
    toolchains = [toolchain for toolchain in results if toolchain]
    tested_languages = {_get_language(toolchain) for toolchain in toolchains if toolchain.has_tests}
    if (not tested_languages or declared.has_ci_checks("C")) and (
        native := cmake.detect_toolchain(manifests, declared)
    ):
        recipes = task_runners.detect_toolchain(manifests, declared)
        if native.has_tests or not (recipes and recipes.has_tests):
            toolchains.append(native)
    if tested_languages - {"JavaScript"} and _is_javascript_minor(manifests):
        return [
            _defer_setup(chain) if _get_language(chain) == "JavaScript" else chain for chain in toolchains
        ]
    return toolchains


def _detect_subproject_toolchains(
    declared: DeclaredCommands, directory: str, known_toolchains: Sequence[Toolchain]
) -> Iterator[Toolchain]:
    """Yield the toolchains of `directory` that CI checks there, or whose tests no enclosing project runs."""
    ancestors = [
        toolchain
        for toolchain in known_toolchains
        if toolchain.has_tests
        and (toolchain.directory == "." or directory.startswith(f"{toolchain.directory}/"))
    ]
    covered_languages = set(map(_get_language, ancestors))
    ci_languages = declared.list_ci_languages(directory)
    manifests = None
    for language, module, names in (
        ("Python", python, ("pyproject.toml", "setup.py", "requirements.txt")),
        ("JavaScript", node, ("package.json",)),
        ("Go", go, ("go.mod",)),
        ("Rust", cargo, ("Cargo.toml",)),
        ("Java", jvm, ("pom.xml", *jvm.GRADLE_FILES)),
        ("C", cmake, ("CMakeLists.txt",)),
    ):
        if not declared.manifests.has_any_file(*(f"{directory}/{name}" for name in names)):
            continue
        is_nested_module = language == "Go" and language in covered_languages  # `./...` omits it.
        is_auxiliary = ancestors and (declared.ci_steps or language in ("C", "Java"))
        is_covered = (
            language in covered_languages or is_auxiliary or _has_enclosing_build(known_toolchains, language)
        )
        if is_covered and not is_nested_module and language not in ci_languages:
            continue
        manifests = manifests or declared.manifests.select_directory(directory)
        toolchain = module.detect_toolchain(manifests, declared)
        if toolchain and (toolchain.has_tests or not is_nested_module):
            if language == "Python" and python.find_uv_lock(manifests, declared.manifests) == "uv.lock":
                toolchain = replace(toolchain, setup=None)  # The root's setup installs every member.
            if toolchain.checks or (toolchain.setup and language == "JavaScript" and not ancestors):
                yield toolchain


def _has_enclosing_build(toolchains: Sequence[Toolchain], language: str) -> bool:
    """Return whether the root's build includes its subdirectories, even if it has no tests."""
    return language in ("Rust", "C") and any(
        toolchain.language == language and toolchain.directory == "." for toolchain in toolchains
    )


def _detect_recipe_toolchains(
    manifests: ProjectManifests, declared: DeclaredCommands, toolchains: Sequence[Toolchain]
) -> list[Toolchain]:
    recipes = task_runners.detect_toolchain(manifests, declared)
    if recipes is None:
        return []
    names = {*toolchain.checks for toolchain in toolchains}
    return [
        replace(recipes, checks={name: check for name, check in recipes.checks.items() if name not in names})
    ]


def _get_language(toolchain: Toolchain) -> str:
    return "JavaScript" if toolchain.language == "TypeScript" else toolchain.language


def _is_javascript_minor(manifests: ProjectManifests) -> bool:
    script_count = sum(path.endswith(_SCRIPT_EXTENSIONS) for path in manifests.files)
    other_count = sum(path.endswith(_OTHER_SOURCE_EXTENSIONS) for path in manifests.files)
    return other_count > max(script_count, 1) * _MINOR_LANGUAGE_RATIO


def _defer_setup(toolchain: Toolchain) -> Toolchain:
    """Merge the setup and the checks into one check, which runs only if a front-end file changes."""
    if not toolchain.checks:
        return toolchain
    name, check = next(iter(toolchain.checks.items()))
    commands = filter(None, (toolchain.setup, *(check.command for check in toolchain.checks.values())))
    merged_check = check.model_copy(update={"command": " && ".join(commands), "paths": _FRONT_END_GLOBS})
    return replace(toolchain, checks={name: merged_check}, setup=None)
