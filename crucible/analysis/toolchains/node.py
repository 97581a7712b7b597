"""Detects JavaScript and TypeScript projects and workspaces."""

import posixpath
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from crucible.analysis.documents import get_list, get_strings, get_table
from crucible.analysis.toolchains.base import CheckCandidate, ProjectManifests, Toolchain, build_checks
from crucible.analysis.toolchains.commands.declared import DeclaredCommands
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.node_install import (
    build_install_command,
    detect_package_manager,
    list_setup_inputs,
)
from crucible.analysis.toolchains.node_scripts import CHECK_ENV, select_script_checks

_TEST_FILE_SUFFIXES = (".test.js", ".test.mjs", ".test.cjs", ".test.ts")
# With more members than this, a workspace's tests are one check, because checks run concurrently.
_MAX_SEPARATELY_CHECKED_MEMBERS = 8
_RECURSIVE_TEST_COMMANDS = {
    "npm": "npm test --workspaces --if-present",
    "pnpm": "pnpm --recursive run test",
    "yarn": "yarn workspaces foreach --all run test",
    "bun": "bun run --filter '*' test",
    "nub": "nub run --recursive test",
}


def detect_toolchain(manifests: ProjectManifests, declared: DeclaredCommands) -> Toolchain | None:
    package = manifests.read_json("package.json")
    if not package and manifests.read_text("package.json").strip() != "{}":
        return None
    workspace = _find_workspace(manifests, declared.manifests)
    manager = detect_package_manager(workspace or manifests)
    dependencies = get_table(package, "dependencies") | get_table(package, "devDependencies")
    members = _list_workspace_members(manifests)
    candidates = select_script_checks(manifests, declared, manager)
    roles = {candidate.role for candidate in candidates}
    if "tests" not in roles:
        tested_members = [path for path in members if "test" in _read_member_scripts(manifests, path)]
        command = None if tested_members else _detect_test_command(manifests, manager, dependencies)
        if len(tested_members) > _MAX_SEPARATELY_CHECKED_MEMBERS:
            command = _build_recursive_test_command(manifests, declared, manager)
        candidates = [CheckCandidate("tests", command, CHECK_ENV), *candidates] if command else candidates
    if color_level := _find_snapshot_color_level(manifests, declared):
        candidates = [
            replace(item, env={**item.env, "FORCE_COLOR": color_level}) if item.role == "tests" else item
            for item in candidates
        ]
    is_typescript = manifests.has_any_file("tsconfig.json") and "typescript" in dependencies
    is_run_by_ci = any(step.command.argv[0] == manager for step in declared.ci_steps)
    has_known_ci = is_run_by_ci and not declared.has_external_workflows
    if is_typescript and not members and "types" not in roles and not has_known_ci:
        candidates.append(CheckCandidate("types", "tsc --noEmit", CHECK_ENV))
    language, checks = "TypeScript" if is_typescript else "JavaScript", build_checks(candidates)
    if workspace or not (dependencies or members):
        return Toolchain(language, manager, checks)
    setup = build_install_command(manifests, manager, declared)
    return Toolchain(language, manager, checks, setup, list_setup_inputs(manifests))


def _find_snapshot_color_level(manifests: ProjectManifests, declared: DeclaredCommands) -> str | None:
    """Return the FORCE_COLOR that snapshots with ANSI escapes need, because a check has no terminal.

    If CI runs the tests, which it also does without a terminal, its value applies.
    """
    tests = (
        call.command
        for call in declared.ci_calls
        if (call.tool.language, call.tool.role) == ("JavaScript", "tests")
    )
    level = next((command.env.get("FORCE_COLOR") for command in tests), "1")
    if level not in ("1", "2", "3", "true") or not any(path.endswith(".snap") for path in manifests.files):
        return None
    return level if manifests.contains_pattern("\x1b\\[[0-9;]*m", "*.snap") else None


def _list_workspace_members(manifests: ProjectManifests) -> list[str]:
    package = manifests.read_json("package.json")
    patterns = get_strings(
        get_list(manifests.read_yaml("pnpm-workspace.yaml"), "packages")
        or get_list(package, "workspaces")
        or get_list(package, "workspaces", "packages")
    )

    def is_member(directory: str) -> bool:
        matching_patterns = [
            pattern
            for pattern in patterns
            if fnmatchcase(directory, glob := posixpath.normpath(pattern.removeprefix("!")))
            and ("**" in glob or glob.count("/") == directory.count("/"))
        ]
        return bool(matching_patterns) and not any(pattern.startswith("!") for pattern in matching_patterns)

    paths = (path for path in manifests.files if path.endswith("/package.json")) if patterns else ()
    return sorted(filter(is_member, map(posixpath.dirname, paths)))


def _find_workspace(manifests: ProjectManifests, repository: ProjectManifests) -> ProjectManifests | None:
    """Return the root of the workspace of which the project is a member."""
    directory = Path(manifests.directory)
    for ancestor in directory.parents:
        candidate = repository.select_directory(ancestor.as_posix())
        if directory.relative_to(ancestor).as_posix() in _list_workspace_members(candidate):
            return candidate
    return None


def _read_member_scripts(manifests: ProjectManifests, directory: str) -> Collection[str]:
    return get_table(manifests.read_json(f"{directory}/package.json"), "scripts")


def _build_recursive_test_command(
    manifests: ProjectManifests, declared: DeclaredCommands, manager: str
) -> str | None:
    if not declared.expand_command(Command(("pnpm", "--recursive", "test"), manifests.directory)).is_safe:
        return None
    is_classic_yarn = manager == "yarn" and not manifests.has_any_file(".yarnrc.yml")
    return _RECURSIVE_TEST_COMMANDS["npm" if is_classic_yarn else manager]  # It has no --if-present.


def _detect_test_command(
    manifests: ProjectManifests, manager: str, dependencies: Collection[str]
) -> str | None:
    if not any(path.endswith(_TEST_FILE_SUFFIXES) for path in manifests.files):
        return None
    if "vitest" in dependencies:
        return "vitest run"
    if "jest" in dependencies:
        return "jest"
    if manager == "bun":
        return "bun test"
    return "node --test" if manifests.contains_pattern("node:test", "*.test.*") else None
