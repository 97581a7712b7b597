"""Reads the tasks that PDM, Poe the Poet and taskipy define in pyproject.toml."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from crucible.analysis.documents import get_list, get_strings, get_table, get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.shell import Command, parse_script
from crucible.analysis.toolchains.commands.tools import split_options

# Program -> the keys of its tasks under `tool`.
TASK_TABLE_KEYS = {"pdm": ("pdm", "scripts"), "poe": ("poe", "tasks"), "task": ("taskipy", "tasks")}

_VALUE_OPTIONS = ("-p", "--project", "-k", "--skip", "--venv", "-C", "--directory", "-e", "--executor")
_ARGUMENTS_PATTERN = re.compile(r"\{args(?::([^{}]*))?\}|\$POE_EXTRA_ARGS")
_INVOCATION_DIRECTORY_PATTERN = re.compile(r"\$\{(?:POE_)?PWD\}|\$(?:POE_)?PWD\b")


def find_tasks(manifests: ProjectManifests, program: str, directory: str) -> tuple[str, dict[str, Any]]:
    """Return the nearest directory, from `directory` upwards, with tasks for `program`, and its tasks."""
    for ancestor in (PurePosixPath(directory), *PurePosixPath(directory).parents):
        pyproject = manifests.read_toml(str(ancestor / "pyproject.toml"))
        if tasks := get_table(pyproject, "tool", *TASK_TABLE_KEYS[program]):
            return str(ancestor), tasks
    return directory, {}


def list_task_commands(manifests: ProjectManifests, parent: Command) -> Iterator[Command]:
    """Yield the commands that `parent` runs. A reference to another task is a call of the same program."""
    program = parent.argv[0]
    _, argv = split_options(list(parent.argv[1:]), _VALUE_OPTIONS)
    can_run_program = program == "pdm" and argv[:1] == ["run"]
    if can_run_program:
        _, argv = split_options(argv[1:], _VALUE_OPTIONS)
    if not argv:
        return
    name, *arguments = argv
    directory, tasks = find_tasks(manifests, program, parent.cwd)
    if name not in tasks:
        yield from [parent.with_argv(*argv)] if can_run_program else []
        return
    hooks = () if program == "poe" else (f"pre_{name}", f"post_{name}")
    for key in (*hooks[:1], name, *hooks[1:]):
        if key in tasks:
            shared = replace(parent, env={**parent.env, **_read_variables(tasks.get("_"))})
            yield from _list_commands(tasks[key], arguments if key == name else (), shared, directory)


def _list_commands(
    task: object, arguments: Sequence[str], parent: Command, directory: str
) -> Iterator[Command]:
    table = get_table(task) or {"sequence" if isinstance(task, list) else "cmd": task}
    parent = replace(parent, env={**parent.env, **_read_variables(table)})
    runner = "pdm run" if parent.argv[0] == "pdm" else parent.argv[0]
    if table.get("ignore_fail") is True:
        parent = replace(parent, is_enforced=False)
    for text in get_strings(table.get("deps")):
        yield from parse_script(f"{runner} {text}", parent)
    for step in (*get_list(table, "composite"), *get_list(table, "sequence"), *get_list(table, "parallel")):
        is_reference = isinstance(step, str) and table.get("default_item_type", "ref") == "ref"
        yield from _list_commands({"ref": step} if is_reference else step, arguments, parent, directory)
    if reference := get_text(table, "ref"):
        yield from parse_script(f"{runner} {_insert_arguments(reference, arguments)}", parent)
    words = get_strings(get_list(table, "cmd"))
    script = get_text(table, "shell") or shlex.join(words) or " ".join(get_text(table, "cmd").split("\n"))
    script, reference_count = _INVOCATION_DIRECTORY_PATTERN.subn(".", script)
    if not reference_count:  # Otherwise the task applies to the directory that it is called in.
        parent = replace(parent, cwd=directory)
    script = re.sub(r"\$\{?POE_(?:ROOT|CONF_DIR)\b\}?", ".", script)
    parent = parent.with_cwd(get_text(table, "cwd") or get_text(table, "working_dir") or ".")
    yield from parse_script(script and _insert_arguments(script, arguments), parent)


def _read_variables(task: object) -> dict[str, str]:
    return {name: value for name, value in get_table(task, "env").items() if isinstance(value, str)}


def _insert_arguments(script: str, arguments: Sequence[str]) -> str:
    text = shlex.join(arguments)
    script, placeholder_count = _ARGUMENTS_PATTERN.subn(lambda match: text or match[1] or "", script)
    return script if placeholder_count else f"{script.rstrip()} {text}"
