"""Selects the test and static analysis commands of a Python project."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from crucible.analysis.documents import get_strings, get_table, get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.coverage import find_python_coverage, split_coverage_options
from crucible.analysis.toolchains.commands.declared import DeclaredCommands, ToolCall
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.commands.tools import identify_tool, remove_options
from crucible.analysis.toolchains.python_dependencies import PythonDependencies

MANIFEST_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "tox.ini", "pytest.ini")

_TEST_FILE_PATTERN = re.compile(r"(?:^|/)(?:test_[^/]*|[^/]*_test|tests?)\.py$")
_MAX_SAMPLED_TEST_FILES = 200
# Options for reports, sharding and remote services do not apply outside CI.
_PYTEST_FLAGS = (
    r"-[vqsx]+|-r\w+|--(?:verbose|quiet|exitfirst|showlocals)"
    r"|--(?:run-?)?(?:integration|network|e2e|live|online|remote-data)"
)
_PYTEST_VALUE_OPTIONS = (
    r"--(?:junit-?xml|junit-prefix|html|color|tb|basetemp|durations"
    r"|maxfail|splits|group|shard-id|num-shards|report-log)"
)
_PYTEST_EXCLUSION_OPTIONS = r"--(?:ignore(?:-glob)?|deselect)"
_EXCLUDED_SUITE_PATTERN = re.compile(r"(?i)(?:^|/)(?:e2e|bench\w*)(?:/|$)|--(?:codspeed|benchmark-only)")
_FIX_FLAGS = (
    r"--(?:fix|fix-only|unsafe-fixes|show-fixes|exit-non-zero-on-\w+|write-changes|check(?:-only)?|diff)"
)
_REPORT_OPTIONS = r"--(?:output-format|output-file|junit-xml|cache-dir|\w+-report)"
_CONFIG_FILES = ("setup.cfg", "tox.ini", ".flake8")


def list_test_files(manifests: ProjectManifests) -> list[str]:
    candidates = (path for path in manifests.files if path.endswith(".py") and "test" in path)
    return sorted(filter(_TEST_FILE_PATTERN.search, candidates))


def select_calls(
    manifests: ProjectManifests, declared: DeclaredCommands, dependencies: PythonDependencies
) -> list[ToolCall]:
    """Return what the project declares. Conventions and tool settings supply what it does not declare."""
    calls = declared.select_calls(
        "Python", manifests.directory, partial(_normalize_call, manifests, declared)
    )
    roles = {call.tool.role for call in calls}
    defaults = [] if "tests" in roles else [_detect_test_argv(manifests, dependencies)]
    if not declared.has_ci_checks("Python"):
        defaults += [] if "lint" in roles else [_detect_lint_argv(manifests)]
        defaults += [] if roles - {"tests"} else [_detect_type_check_argv(manifests, dependencies)]
    for command in (Command(argv, manifests.directory) for argv in defaults if argv):
        if (tool := identify_tool(command)) and (
            call := _normalize_call(manifests, declared, ToolCall(tool, command))
        ):
            calls.append(call)
    return sorted(calls, key=lambda call: call.tool.role != "tests")


def _normalize_call(
    manifests: ProjectManifests, declared: DeclaredCommands, call: ToolCall
) -> ToolCall | None:
    """Make `call` read-only, and independent of the CI machine."""
    name, command = call.tool.name, call.command
    argv = list(command.argv)
    if name == "pytest":
        argv = remove_options(split_coverage_options(argv)[0], _PYTEST_FLAGS, _PYTEST_VALUE_OPTIONS)
        argv = [word for word in argv if not re.fullmatch(r"\$\{?\w*(?:ARGS|OPTS|OPTIONS|FLAGS)\}?", word)]
        if any(map(_EXCLUDED_SUITE_PATTERN.search, remove_options(argv, "", _PYTEST_EXCLUSION_OPTIONS))):
            return None
    elif call.tool.role == "tests":
        argv = remove_options(argv, r"-v\d?|--verbose") if "-v" not in argv or name == "unittest" else argv
    elif "--exit-zero" in argv:
        return None
    else:
        argv = remove_options(argv, _FIX_FLAGS + ("|-w" if name == "codespell" else ""), _REPORT_OPTIONS)
        if call.tool.role == "format":
            argv.insert(len(name.split()), "--check")
        if name == "ruff check" and _read_ruff_settings(manifests).get("fix") and "--no-fix" not in argv:
            argv.insert(2, "--no-fix")
    if not command.file_list_command:
        argv += _build_exclusion_arguments(manifests, name, argv)
    if call.tool.role == "tests":
        leaves = declared.iterate_leaves(manifests.directory)
        call = replace(call, coverage=find_python_coverage(declared.manifests, command, leaves))
    return replace(call, command=command.with_argv(*argv))


def _build_exclusion_arguments(manifests: ProjectManifests, tool_name: str, argv: list[str]) -> Iterator[str]:
    """Yield the options that keep a tool out of submodules, and flake8 out of the worktree's virtualenv."""
    submodules = manifests.list_submodules()
    if tool_name == "flake8" and ("." in argv or not any(map(manifests.has_path, argv[1:]))):
        submodules.append(".venv")
    if not submodules:
        return
    match tool_name:
        case "flake8":  # The option replaces the setting of the same name.
            config = "\n".join(map(manifests.read_text, _CONFIG_FILES))
            setting = re.search(r"(?m)^extend[-_]exclude *=(.*(?:\n[ \t]+.*)*)", config)
            configured = re.findall(r"[^\s,]+", re.sub(r"#.*", "", setting[1])) if setting else []
            if not any(word.startswith("--extend-exclude") for word in argv):
                yield from ("--extend-exclude", ",".join([*configured, *submodules]))
        case "black":
            settings = get_table(manifests.read_toml("pyproject.toml"), "tool", "black")
            if not settings.keys() & {"extend-exclude", "extend_exclude"}:
                yield f"--extend-exclude=^/({'|'.join(map(re.escape, submodules))})/"
        case "ruff check":
            yield from (f"--extend-exclude={path}" for path in submodules)
        case "ruff format":  # Older versions have no --extend-exclude.
            configured = get_strings(_read_ruff_settings(manifests).get("extend-exclude"))
            yield f"--config=extend-exclude={json.dumps([*configured, *submodules])}"
        case "mypy":
            yield from (f"--exclude=^{re.escape(path)}/" for path in submodules)
        case "isort":
            yield from (f"--extend-skip={path}" for path in submodules)
        case "pytest":
            yield from (f"--ignore={path}" for path in submodules)


def _read_ruff_settings(manifests: ProjectManifests) -> dict[str, Any]:
    settings = manifests.read_toml(".ruff.toml") or manifests.read_toml("ruff.toml")
    return settings or get_table(manifests.read_toml("pyproject.toml"), "tool", "ruff")


def _detect_test_argv(manifests: ProjectManifests, dependencies: PythonDependencies) -> tuple[str, ...]:
    test_files = list_test_files(manifests)
    uses_pytest = manifests.has_any_file("pytest.ini", "conftest.py", "tests/conftest.py") or any(
        "pytest" in manifests.read_text(path) for path in (*MANIFEST_FILES, *dependencies.requirements_files)
    )
    if not test_files:  # The pytest config may select test files with another name pattern.
        has_test_directory = any(path.endswith(".py") for path in manifests.list_files("test/", "tests/"))
        return ("pytest",) if uses_pytest and has_test_directory else ()
    if uses_pytest:
        return ("pytest",)
    if manifests.has_any_file("manage.py"):
        return ("python", "manage.py", "test")
    for script in ("runtests.py", "tests/runtests.py"):
        if manifests.has_any_file(script):
            return ("python", script)
    directories = {path.rpartition("/")[0] for path in test_files}
    sampled_files = test_files[:_MAX_SAMPLED_TEST_FILES]
    if (
        len(directories) > 1
        or not all(Path(path).name.startswith("test") for path in test_files)
        or not manifests.contains_pattern("unittest", *sampled_files)
        or manifests.contains_pattern(r"^(async )?def test|(import|from) pytest", *sampled_files)
    ):
        return ("pytest",)
    directory = directories.pop()
    if not directory:
        return ("unittest",)
    is_package = manifests.has_any_file(f"{directory}/__init__.py") and not directory.startswith("src/")
    return ("unittest", "discover", "-s", directory, *(("-t", ".") if is_package else ()))


def _detect_lint_argv(manifests: ProjectManifests) -> tuple[str, ...]:
    if _read_ruff_settings(manifests) or manifests.has_any_file("ruff.toml", ".ruff.toml"):
        return ("ruff", "check", ".")
    has_section = any("[flake8]" in manifests.read_text(path) for path in _CONFIG_FILES)
    return ("flake8",) if has_section or manifests.has_any_file(".flake8") else ()


def _detect_type_check_argv(manifests: ProjectManifests, dependencies: PythonDependencies) -> tuple[str, ...]:
    """Settings for a type checker that is not a dependency are for editors, or are obsolete."""
    pyproject = manifests.read_toml("pyproject.toml")
    mypy_settings = get_table(pyproject, "tool", "mypy")
    ini_text = "\n".join(manifests.read_text(name) for name in ("mypy.ini", ".mypy.ini", "setup.cfg"))
    if not (mypy_settings or "[mypy]" in ini_text) or "mypy" not in dependencies.package_names:
        uses_pyright = get_table(pyproject, "tool", "pyright") or manifests.has_any_file("pyrightconfig.json")
        return ("pyright",) if uses_pyright and "pyright" in dependencies.package_names else ()
    target_keys = ("files", "packages", "modules")
    ini_target_pattern = rf"(?m)^\[mypy\]\n(?:(?!\[).*\n)*?(?:{'|'.join(target_keys)}) *="
    if mypy_settings.keys() & target_keys or re.search(ini_target_pattern, ini_text):
        return ("mypy",)
    package = re.sub(r"[-.]", "_", get_text(pyproject, "project", "name")).lower()
    if manifests.has_any_file(f"{package}/__init__.py"):
        return ("mypy", package)
    return ("mypy", "src" if manifests.has_path("src") else ".")
