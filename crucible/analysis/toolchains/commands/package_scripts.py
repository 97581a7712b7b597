"""Resolves the invocations of package.json scripts."""

import re
from fnmatch import fnmatchcase

from crucible.analysis.documents import get_table, get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.commands.tools import get_option_values, remove_options
from crucible.utils.frozen import frozen_dataclass

PACKAGE_MANAGERS = ("npm", "pnpm", "yarn", "bun", "nub")

_DIRECTORY_OPTIONS = ("-C", "--dir", "--cwd", "--prefix")
_WORKSPACE_OPTIONS = {"-r", "--recursive", "--filter", "-F", "--workspace", "--workspaces", "-ws"}
_VALUE_OPTIONS_PATTERN = "|".join([*_DIRECTORY_OPTIONS, "--filter", "-F", "--workspace"])
_SCRIPT_RUNNERS = ("run-s", "run-p", "npm-run-all", "npm-run-all2", "concurrently")
# pnpm runs every script that matches `/REGEX/`. A regex with further repetition could take exponential time.
_SCRIPT_REGEX_PATTERN = re.compile(r"/(\^?[\w:-]*(?:\([\w:|-]+\)[\w:-]*)?(?:\.[*+][\w:-]*)?\$?)/")
_MAX_WORKSPACE_PACKAGES = 200


@frozen_dataclass
class ScriptCall:
    directory: str
    name: str
    is_recursive: bool = False  # The script runs in the workspace's members.


def parse_script_calls(manifests: ProjectManifests, command: Command) -> list[ScriptCall]:
    """Return the scripts that `command` runs through a package manager or a script runner."""
    program, *arguments = command.argv
    if program in _SCRIPT_RUNNERS:
        patterns = [argument.removeprefix("npm:").removeprefix("pnpm:") for argument in arguments]
        names = get_scripts(manifests, command.cwd)
        return [
            ScriptCall(command.cwd, name)
            for name in names
            if any(fnmatchcase(name, glob) for glob in patterns)
        ]
    if program not in (*PACKAGE_MANAGERS, "turbo", "lerna") or command.argv[:2] == ("bun", "test"):
        return []
    operands = remove_options(arguments, r"-.*|run|run-script|workspaces|foreach", _VALUE_OPTIONS_PATTERN)
    if not operands or operands[0] in ("install", "i", "add") or command.argv[:2] == ("npm", "ci"):
        return []
    directory = get_package_directory(command)
    if program in ("turbo", "lerna"):
        return [ScriptCall(directory, name, is_recursive=True) for name in operands]
    if {argument.partition("=")[0] for argument in arguments} & {*_WORKSPACE_OPTIONS, "workspaces"}:
        return [ScriptCall(directory, operands[0], is_recursive=True)]
    if program == "pnpm" and (regex := _SCRIPT_REGEX_PATTERN.fullmatch(operands[0])):
        names = get_scripts(manifests, directory)
        return [ScriptCall(directory, name) for name in names if re.search(regex[1], name)]
    name = "test" if operands[0] == "t" else operands[0]
    return [ScriptCall(directory, name)] if name in get_scripts(manifests, directory) else []


def get_package_directory(command: Command) -> str:
    return command.resolve_path("".join(get_option_values(command.argv, *_DIRECTORY_OPTIONS)[:1]))


def list_script_bodies(manifests: ProjectManifests, call: ScriptCall) -> list[tuple[str, str]]:
    """Return the directory and the text of each script that `call` may run, with its pre and post scripts."""
    directories = [call.directory]
    if call.is_recursive:
        prefix = "" if call.directory == "." else f"{call.directory}/"
        paths = (path for path in manifests.list_files(prefix) if path.endswith("/package.json"))
        directories = sorted({path.rpartition("/")[0] for path in paths} - {call.directory})
    return [
        (directory, scripts[name])
        for directory in directories[:_MAX_WORKSPACE_PACKAGES]
        if call.name in (scripts := get_scripts(manifests, directory))
        for name in (f"pre{call.name}", call.name, f"post{call.name}")
        if name in scripts
    ]


def get_scripts(manifests: ProjectManifests, directory: str = ".") -> dict[str, str]:
    scripts = get_table(manifests.read_json(f"{directory}/package.json".removeprefix("./")), "scripts")
    return {name: text for name in scripts if (text := get_text(scripts, name))}
