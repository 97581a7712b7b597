"""Builds the command that installs a JavaScript project's dependencies and its package manager."""

import re
import shutil
from collections.abc import Iterable

from crucible.analysis.documents import get_table, get_text
from crucible.analysis.toolchains.base import WHOLE_TREE, ProjectManifests, build_ignored_directory_command
from crucible.analysis.toolchains.commands.declared import DeclaredCommands
from crucible.analysis.toolchains.commands.package_scripts import PACKAGE_MANAGERS
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.environment import TOOLS_DIRECTORY

LOCK_FILES = {
    "pnpm": ("pnpm-lock.yaml",),
    "yarn": ("yarn.lock",),
    "bun": ("bun.lock", "bun.lockb"),
    "npm": ("package-lock.json", "npm-shrinkwrap.json"),
    "nub": ("nub.lock", "pnpm-lock.yaml"),
}
# Package manager -> (command with a lock file, command without one).
_INSTALL_COMMANDS = {
    "npm": ("npm ci --no-audit --no-fund", "npm install --no-package-lock --no-audit --no-fund"),
    "pnpm": ("CI=true pnpm install --frozen-lockfile", "CI=true pnpm install --no-lockfile"),
    "yarn": ("yarn install --frozen-lockfile", "yarn install --no-lockfile"),
    "bun": ("bun install --frozen-lockfile", "bun install --no-save"),
    "nub": ("CI=true nub install --frozen-lockfile", "nub install"),
}
_SETUP_INPUTS = (
    *(
        "package.json",
        "pnpm-workspace.yaml",
        ".pnpmfile.*",
        ".npmrc",
        ".yarnrc",
        ".yarnrc.yml",
        "bunfig.toml",
    ),
    *(
        ".nvmrc",
        ".node-version",
        "**/.yarn/**",
        "*.patch",
        "*.tgz",
        *(*names for names in LOCK_FILES.values()),
    ),
)
_LIFECYCLE_SCRIPTS = ("preinstall", "install", "postinstall", "prepare")
# These lifecycle scripts read no source file.
_HOOK_INSTALLER_PATTERN = re.compile(
    r"(?:(?:npx|nub exec --node|pnpm(?: exec)?) )?"
    r"(?:husky|simple-git-hooks|lefthook|patch-package|only-allow)[\w ./-]*(?:\|\| (?:true|exit 0))?"
)
# These stop an install script from downloading a browser.
_SKIP_DOWNLOAD_PATTERN = re.compile(r"\w+_SKIP_\w*DOWNLOAD=(?:1|true)|CYPRESS_INSTALL_BINARY=0")
_PNPM_VERSIONS_BY_LOCK_VERSION = {"5": "7", "6": "8", "9": "10"}


def detect_package_manager(manifests: ProjectManifests) -> str:
    if (name := _read_declared_manager(manifests)[0]) in PACKAGE_MANAGERS:
        return name
    default = "pnpm" if manifests.has_any_file("pnpm-workspace.yaml") else "npm"
    return next((name for name, files in LOCK_FILES.items() if manifests.has_any_file(*files)), default)


def build_install_command(manifests: ProjectManifests, manager: str, declared: DeclaredCommands) -> str:
    has_lock_file = manifests.has_any_file(*LOCK_FILES[manager])
    command = _INSTALL_COMMANDS[manager][0 if has_lock_file else 1]
    is_modern_yarn = manager == "yarn" and manifests.has_any_file(".yarnrc.yml")
    if is_modern_yarn:
        command = "yarn install --immutable" if has_lock_file else "yarn install"
    command = " ".join([*_list_install_variables(manifests, manager, declared), command])
    if manager == "npm":
        leaves = [leaf for leaf in declared.iterate_leaves(manifests.directory) if leaf.argv[0] == "npm"]
        if any("--legacy-peer-deps" in leaf.argv for leaf in leaves):
            command += " --legacy-peer-deps"
        return command
    declared_name, version = _read_declared_manager(manifests)
    version = version if declared_name == manager else ""
    if not version and shutil.which(manager):
        return command
    if not version and manager == "pnpm":
        version = _find_pnpm_version(manifests, declared.iterate_leaves(manifests.directory))
    package = {"nub": "@nubjs/nub"}.get(manager, manager)
    if manager == "yarn" and (version[:2] != "1." if version else is_modern_yarn):
        package = "@yarnpkg/cli-dist"
    return (
        f"{build_ignored_directory_command(TOOLS_DIRECTORY)}"
        f" && npm install --global --prefix {TOOLS_DIRECTORY} --no-audit --no-fund"
        f" {package}@{version or 'latest'}"
        f' && export PATH="$PWD/{TOOLS_DIRECTORY}/bin:$PATH" && {command}'
    )


def list_setup_inputs(manifests: ProjectManifests) -> tuple[str, ...]:
    """A lifecycle script or a `file:` dependency can read any source file."""
    paths = (path for path in manifests.files if path.endswith("package.json"))
    for path in (
        path for path in paths if not re.search(r"(?:^|/)(?:_*(?:fixtures?|tests?)_*|examples?)/", path)
    ):
        package = manifests.read_json(path)
        scripts = filter(None, (get_text(package, "scripts", name) for name in _LIFECYCLE_SCRIPTS))
        versions = (get_table(package, "dependencies") | get_table(package, "devDependencies")).values()
        if not all(map(_HOOK_INSTALLER_PATTERN.fullmatch, scripts)) or any(
            str(version).startswith("file:") for version in versions
        ):
            return WHOLE_TREE
    return WHOLE_TREE if manifests.has_any_file("binding.gyp") else _SETUP_INPUTS


def _list_install_variables(
    manifests: ProjectManifests, manager: str, declared: DeclaredCommands
) -> list[str]:
    """Return the assignments with which CI's first install skips downloads."""
    for command in (step.command for step in declared.ci_steps):
        is_install = command.argv[0] == manager and command.argv[1:2] in ((), ("ci",), ("i",), ("install",))
        if is_install and command.cwd == manifests.directory:
            assignments = (f"{name}={value}" for name, value in command.env.items())
            return list(filter(_SKIP_DOWNLOAD_PATTERN.fullmatch, assignments))
    return []


def _read_declared_manager(manifests: ProjectManifests) -> tuple[str, str]:
    name, _, version = get_text(manifests.read_json("package.json"), "packageManager").partition("@")
    match = re.match(r"\d[\w.-]*", version)
    return name, match[0] if match else ""


def _find_pnpm_version(manifests: ProjectManifests, leaves: Iterable[Command]) -> str:
    for leaf in leaves:
        if match := re.fullmatch(r"npm (?:i|install) (?:-g|--global) pnpm@([\d.]+)", " ".join(leaf.argv)):
            return match[1]
    match = re.match(r"lockfileVersion: '?(\d+)", manifests.read_text("pnpm-lock.yaml"))
    return _PNPM_VERSIONS_BY_LOCK_VERSION.get(match[1], "") if match else ""
