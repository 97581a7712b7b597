"""Reads the scripts and dependencies of Hatch environments."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from crucible.analysis.documents import get_strings, get_table, get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.isolation import isolate_type_checkers
from crucible.analysis.toolchains.commands.shell import Command, parse_script
from crucible.analysis.toolchains.commands.tools import get_option_values, remove_options, split_options

_TEST_ENVIRONMENT = "hatch-test"
_ANALYSIS_ENVIRONMENT = "hatch-static-analysis"
# The settings that Hatch gives the environments of `hatch test` and `hatch fmt`.
_BUILT_IN_SETTINGS: dict[str, dict[str, Any]] = {
    _TEST_ENVIRONMENT: {
        "dependencies": ["pytest", "pytest-mock", "pytest-rerunfailures", "pytest-xdist"],
        "default-args": ["tests"],
        "scripts": {"run": "pytest {args}"},
    },
    _ANALYSIS_ENVIRONMENT: {
        "scripts": {"lint-check": "ruff check {args:.}", "format-check": "ruff format --check {args:.}"}
    },
}
_INSTALL_HOOK_KEYS = {"pre-install-commands", "post-install-commands"}
_ENVIRONMENT_OPTIONS = ("-e", "--env")
_RUN_VALUE_OPTIONS = (*_ENVIRONMENT_OPTIONS, "-i", "--include", "-x", "--exclude", "-f", "--filter")
_TEST_FLAGS = r"-[acprs]+|--(?:all|cover|cover-quiet|parallel|randomize|show)?"
_TEST_VALUE_OPTIONS = r"-py|-[ix]|--(?:python|include|exclude|retries|retry-delay)"


def list_hatch_commands(manifests: ProjectManifests, parent: Command) -> Iterator[Command]:
    """Yield the commands that the Hatch invocation `parent` runs, and its dependencies as `pip install`."""
    environments = _read_environments(manifests, parent)
    name, argvs = _parse_invocation(parent, environments)
    if not argvs:
        return
    settings = _resolve_settings(environments, name)
    variables = get_table(settings, "env-vars")
    env = {key: _substitute_fields(get_text(variables, key), ()) for key in variables}
    origin = parent.origin if parent.origin[-1:] == (name,) else (*parent.origin, name)  # A nested script.
    parent = replace(parent, env={**parent.env, **env}, origin=origin, requirements=())
    install_arguments = [
        *_list_requirements(settings),
        *(f"--extra={extra}" for extra in get_strings(settings.get("features"))),
        *(f"--group={group}" for group in get_strings(settings.get("dependency-groups"))),
    ]
    yield parent.with_argv("pip", "install", *install_arguments)
    commands = [*_expand_script(parent.with_argv(*argv), name, settings["scripts"]) for argv in argvs]
    skips_project = settings.get("skip-install") or settings.get("detached")
    is_self_contained = skips_project and not settings.keys() & _INSTALL_HOOK_KEYS
    yield from isolate_type_checkers(commands, install_arguments) if is_self_contained else commands


def _expand_script(call: Command, environment: str, scripts: dict[str, Any]) -> Iterator[Command]:
    """Yield the commands of the script that `call` names, or `call` if it names a program."""
    name, *arguments = call.argv
    if name not in scripts:
        yield call
    for line in get_strings(scripts.get(name)):
        parent = replace(call, is_enforced=call.is_enforced and not line.startswith("- "))
        for command in parse_script(_substitute_fields(line.removeprefix("- "), arguments), parent):
            is_nested = command.argv[0] in scripts and command.argv[0] != name
            yield (
                command.with_argv("hatch", "-e", environment, "run", *command.argv) if is_nested else command
            )


def list_hatch_tasks(
    manifests: ProjectManifests, parent: Command, names: Collection[str]
) -> Iterator[tuple[str, ...]]:
    """Yield the argv of each script that has one of `names`, and of the default test command."""
    environments = _read_environments(manifests, parent)
    for environment in environments:
        scripts = get_table(environments, environment, "scripts")
        if environment == "default":
            yield from (("hatch", "run", script) for script in scripts if script in names)
        elif environment in names:
            selected = [script for script in scripts if script in names] or list(scripts)[:1]
            yield from (("hatch", "run", f"{environment}:{script}") for script in selected)
    if _TEST_ENVIRONMENT in environments:
        yield ("hatch", "test")
    elif any(text.startswith("pytest") for text in _list_requirements(get_table(environments, "default"))):
        yield ("hatch", "run", "pytest")


def _read_environments(manifests: ProjectManifests, parent: Command) -> dict[str, Any]:
    pyproject = manifests.read_toml(parent.resolve_path("pyproject.toml"))
    own_file = manifests.read_toml(parent.resolve_path("hatch.toml"))
    return get_table(own_file, "envs") or get_table(pyproject, "tool", "hatch", "envs")


def _parse_invocation(parent: Command, environments: dict[str, Any]) -> tuple[str, list[list[str]]]:
    """Return the environment that `parent` selects, and the argv of each script or program that it runs."""
    options, words = split_options(list(parent.argv[1:]), _ENVIRONMENT_OPTIONS)
    match words:
        case ["test", *arguments]:
            settings = _resolve_settings(environments, _TEST_ENVIRONMENT)
            arguments = remove_options(arguments, _TEST_FLAGS, _TEST_VALUE_OPTIONS)
            arguments = arguments or get_strings(settings["default-args"])
            return _TEST_ENVIRONMENT, [["run", *get_strings(settings.get("extra-args")), *arguments]]
        case ["fmt", *flags] if "--check" in flags:
            skipping_flags = {"lint-check": {"-f", "--formatter"}, "format-check": {"-l", "--linter"}}
            scripts = [script for script, skipping in skipping_flags.items() if skipping.isdisjoint(flags)]
            # Without these scripts, Hatch generates a Ruff config that the repository does not contain.
            configured = get_table(environments, _ANALYSIS_ENVIRONMENT)
            has_config = "scripts" in configured or "config-path" in configured
            return _ANALYSIS_ENVIRONMENT, [[script] for script in scripts if has_config]
        case ["run", *arguments] | ["env", "run", *arguments]:
            arguments = [word for word in arguments if not re.match(r"\+[\w-]+=", word)]  # Matrix filters.
            run_options, argv = split_options(arguments, _RUN_VALUE_OPTIONS)
            names = get_option_values([*run_options, *options], *_ENVIRONMENT_OPTIONS)
            if argv and ":" in argv[0]:
                prefix, _, argv[0] = argv[0].partition(":")
                names.insert(0, prefix)
            name = next(filter(None, (*names, parent.env.get("HATCH_ENV"))), "default")
            # A matrix generates names such as `test.py3.13`.
            return name if name in environments else name.partition(".")[0], [argv] if argv else []
    return "", []


def _resolve_settings(environments: dict[str, Any], name: str) -> dict[str, Any]:
    """Merge the environment `name` with those that it inherits from. Scripts are inherited one by one."""
    names = [name]
    for current in names:
        table = get_table(environments, current)
        is_independent = current in _BUILT_IN_SETTINGS or table.get("detached") is True
        template = get_text(table, "template") or (current if is_independent else "default")
        if template not in names:
            names.append(template)
    tables = [_BUILT_IN_SETTINGS.get(name, {}), *(get_table(environments, key) for key in reversed(names))]
    scripts = {**get_table(table, key) for table in tables for key in ("extra-scripts", "scripts")}
    return {**table for table in tables} | {"scripts": scripts}


def _list_requirements(settings: dict[str, Any]) -> list[str]:
    return [*get_strings(settings.get(key)) for key in ("dependencies", "extra-dependencies")]


def _substitute_fields(text: str, arguments: Sequence[str]) -> str:
    text = re.sub(r"\{root(?::real)?\}", ".", text).replace("{/}", "/")
    text = re.sub(r"\{(?:env|matrix):\w+:([^{}]*)\}", r"\1", text)
    text = re.sub(r"\{verbosity[\w:+-]*\}", "", text)
    text = re.sub(r"(?<!\$)\{(?!args)[\w:]+\}", "$UNKNOWN", text)
    return re.sub(r"\{args(?::([^{}]*))?\}", lambda match: shlex.join(arguments) or match[1] or "", text)
