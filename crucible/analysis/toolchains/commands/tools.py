"""Recognizes the test runners, static analysis tools and side effects in simple commands."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from crucible.analysis.toolchains.commands.shell import Command, split_assignments
from crucible.utils.frozen import frozen_dataclass

type Role = Literal["tests", "lint", "types", "format"]


@frozen_dataclass
class Tool:
    name: str
    language: str
    role: Role


# Language -> role -> the prefixes of a command line that run a tool.
_TOOL_PREFIXES: dict[str, dict[Role, str]] = {
    "Python": {
        "tests": "pytest,unittest,nose2,stestr run,trial,django test,django-admin test",
        "lint": "ruff check,flake8,pylint,codespell,lint-imports,pycodestyle,pydocstyle,pyflakes",
        "types": "mypy,pyright,basedpyright,ty check,pyrefly check",
        "format": "ruff format,black,isort",
    },
    "JavaScript": {
        "tests": "vitest,jest,mocha,_mocha,ava,tap,tape,uvu,jasmine,borp,bun test,react-scripts test,vp test",
        "lint": "eslint,oxlint,biome,xo,standard,stylelint,knip,next lint,publint,markdownlint,cspell",
        "types": "tsc,tsgo,vue-tsc,svelte-check,tsd,tstyche,flow",
        "format": "prettier,oxfmt,dprint,biome format",
    },
    "Go": {"tests": "go test", "lint": "go vet,golangci-lint run,staticcheck", "format": "gofmt"},
    "Rust": {"tests": "cargo test,cargo nextest run", "lint": "cargo clippy", "format": "cargo fmt"},
    "C": {"tests": "ctest"},
}
_TOOLS = {
    name: Tool(name, language, role)
    for language, roles in _TOOL_PREFIXES.items()
    for role, names in roles.items()
    for name in names.split(",")
}
_PYTHON_TEST_SCRIPT = Tool("script", "Python", "tests")
_PYTHON_TEST_SCRIPT_PATTERN = re.compile(
    r"(?:\S*/)?(?:run_?tests?\.py(?: |$)|manage\.py test\b)|(?:\./)?tests?/(?:run|main|__main__)\.py"
)
_LAUNCHER_PATTERN = re.compile(
    r"(?:(?:uv tool|uv|poetry|pipenv|pipx|coverage) run|(?:npm|pnpm|yarn|nub) exec"
    r"|uvx|npx|bunx|pnpx|env|exec|time|xvfb-run|cross-env|nyc|c8)(?= )"
)
_LAUNCHER_VALUE_OPTIONS = {
    *("--with", "--from", "--spec", "--extra", "--group", "--only-group", "--no-group", "--python"),
    *("--package", "--directory", "--project", "--with-requirements", "--with-editable", "--env-file"),
    *("--resolution", "--source", "--rcfile", "--include", "--omit", "--exclude", "--reporter"),
    *("--data-file", "--concurrency", "--lines", "--branches", "--functions", "--statements"),
}
_SIDE_EFFECT_PROGRAMS = re.compile(
    r"sudo|ssh|scp|aws|az|gcloud|gh|kubectl|vercel|netlify|flyctl|heroku|codecov|coveralls|goreleaser|np"
    r"|semantic-release|release-it|gh-pages|chromatic|(?:publish|deploy|release|upload)(?:[-_.:].*)?"
)
_SIDE_EFFECT_SUBCOMMANDS = re.compile(
    r"(?:\S*[/:])?(?:publish|deploy|release|upload)(?:[-_.:A-Z][^/]*)?|push|login|apply"
)
_SECRET_REFERENCE_PATTERN = re.compile(r"\$[({]*\w*(?:TOKEN|SECRET|PASSWORD|API_KEY)")
_HOUSEKEEPING_PROGRAMS = {
    *("echo", "printf", "set", "true", "exit", "rm", "ls", "cat", "touch", "[", "test", "command", "which"),
    *("source", ".", "virtualenv", "venv", "coverage"),
}


def identify_tool(command: Command) -> Tool | None:
    """Return the tool that `command` runs. Its launchers must have been removed."""
    argv = command.argv
    if {"--version", "--help", "--collect-only", "--no-run"} & set(argv):
        return None
    if argv[0] == "python" and _PYTHON_TEST_SCRIPT_PATTERN.match(" ".join(argv[1:])):
        return _PYTHON_TEST_SCRIPT
    if argv[0] in ("node", "tsx") and "--test" in argv:
        return Tool("node", "JavaScript", "tests")
    return next((_TOOLS[name] for size in (3, 2, 1) if (name := " ".join(argv[:size])) in _TOOLS), None)


def has_side_effects(command: Command) -> bool:
    """Return whether `command` may publish, deploy or use a secret."""
    if any(map(_SECRET_REFERENCE_PATTERN.search, (*command.argv, *command.env.values()))):
        return True
    if identify_tool(command) or is_housekeeping(command):
        return False
    if _SIDE_EFFECT_PROGRAMS.fullmatch(posixpath.basename(command.argv[0])):
        return True
    operands = [word for word in command.argv[1:] if not word.startswith("-")]
    return command.argv[0] not in ("mkdir", "cp", "cmake") and any(
        map(_SIDE_EFFECT_SUBCOMMANDS.fullmatch, operands[:3])
    )


def is_housekeeping(command: Command) -> bool:
    """Return whether the commands that follow `command` also work without it."""
    return command.argv[0] in _HOUSEKEEPING_PROGRAMS


def remove_launchers(command: Command) -> Iterator[Command]:
    """Yield `command` without prefixes such as `uv run` and `python -m`.

    The packages that `uv run` adds to the environment are yielded first, as an equivalent `uv sync` command.
    """
    argv = list(command.argv)
    while argv:
        argv[0] = re.sub(r"^\S*(?:venv|env|node_modules)/\.?bin/", "", argv[0])
        argv[0] = re.sub(r"^(python|pip)[\d.]+$", r"\1", argv[0])
        if argv[0] == "python":
            options, argv[1:] = split_options(argv[1:], ("-W", "-X"))
            if argv[1:2] != ["-m"]:
                break
            warning_filters = ",".join(re.findall(r"-W ?(\S+)", " ".join(options)))
            if "error" in warning_filters:
                command = replace(command, env={**command.env, "PYTHONWARNINGS": warning_filters})
            argv = argv[2:]
        elif argv[0] == "-m" or argv[0].endswith(".py"):  # After `coverage run` or `uv run`.
            argv.insert(0, "python")
        elif launcher := _LAUNCHER_PATTERN.match(" ".join(argv[:4])):
            options, argv = split_options(argv[len(launcher[0].split()) :], _LAUNCHER_VALUE_OPTIONS)
            assignments, argv = split_assignments(argv)
            command = replace(command, env={**command.env, **assignments})
            for directory in get_option_values(options, "--directory"):
                command = command.with_cwd(directory)
            if launcher[0] in ("coverage run", "nyc", "c8"):
                command = replace(command, coverage_launcher=(*launcher[0].split(), *options))
            elif launcher[0] == "uv run":
                yield command.with_argv("uv", "sync", *options)
            elif launcher[0] in ("uvx", "uv tool run", "pipx run") and argv:
                packages = get_option_values(options, "--from", "--spec") or [argv[0].removesuffix("@latest")]
                packages = [package.replace("@", "==") for package in packages]
                command = replace(command, requirements=(*packages, *get_option_values(options, "--with")))
                argv[0] = re.split(r"[@=\[]", argv[0])[0]
        else:
            break
    if argv[:1] == ["py.test"]:
        argv[0] = "pytest"
    if argv:
        yield command.with_argv(*argv)


def get_option_values(arguments: Sequence[str], *names: str) -> list[str]:
    """Return the values of the options `names`, which are given as `NAME VALUE` or `NAME=VALUE`."""
    values: list[str] = []
    for index, argument in enumerate(arguments):
        name, separator, value = argument.partition("=")
        if name in names:
            values += [value] if separator else arguments[index + 1 : index + 2]
    return values


def remove_options(arguments: Sequence[str], flag_pattern: str, value_option_pattern: str = "") -> list[str]:
    """Remove the flags that match `flag_pattern`, and the options that take a value and match the other."""
    remaining: list[str] = []
    iterator = iter(arguments)
    for argument in iterator:
        name, separator, _ = argument.partition("=")
        if value_option_pattern and re.fullmatch(value_option_pattern, name):
            if not separator:
                next(iterator, None)
        elif not name or not re.fullmatch(flag_pattern, name):
            remaining.append(argument)
    return remaining


def split_options(arguments: list[str], value_options: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the options before the first operand or `-m`, and the remaining arguments."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-") and arguments[index] != "-m":
        takes_version = arguments[index] == "-p" and "".join(arguments[index + 1 : index + 2])[:1].isdigit()
        index += 2 if arguments[index] in value_options or takes_version else 1
    return arguments[:index], arguments[index:]
