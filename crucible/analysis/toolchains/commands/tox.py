"""Reads the commands and dependencies of tox environments."""

import configparser
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from crucible.analysis.documents import get_list, get_strings, get_table
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.isolation import isolate_type_checkers
from crucible.analysis.toolchains.commands.shell import UNKNOWN_VALUE, Command
from crucible.analysis.toolchains.commands.tools import get_option_values
from crucible.utils.globs import expand_braces
from crucible.utils.text import split_words

type Section = dict[str, list[str]]  # The lines of each setting.

_KEY_ALIASES = {"envlist": "env_list", "setenv": "set_env", "changedir": "change_dir"}
_PYTHON_FACTOR_PATTERN = re.compile(r"(?:py|pypy)?[\d.]*t?")
_STATIC_FACTORS = frozenset(
    ("lint", "flake8", "pylint", "ruff", "mypy", "pyright", "type", "types", "typing")
)
_ROOT_PLACEHOLDER = "@TOX_ROOT@"
_MAX_ENVIRONMENTS = 40
_MAX_LINES = 200


def list_tox_commands(manifests: ProjectManifests, parent: Command) -> Iterator[Command]:
    """Yield the commands that the tox invocation `parent` runs, and its dependencies as `pip install`."""
    sections = _read_sections(manifests, parent)
    if not sections:
        return
    own_arguments, _, positional_arguments = shlex.join(parent.argv).partition(" -- ")
    argv = split_words(re.sub(r" -e(?=\w)", " -e ", own_arguments))
    requested = get_option_values(argv, "-e") or [parent.env.get("TOXENV", "")]
    names = [name for name in ",".join(requested).split(",") if name and "$" not in name]
    default_names = _expand_names(",".join(sections.get("tox", {}).get("env_list", [])))
    for name in names or _remove_python_variants(default_names) or ["py"]:
        if name not in default_names and _PYTHON_FACTOR_PATTERN.fullmatch(name):
            name = next((other for other in default_names if re.match(r"py\d", other)), name)
        settings = dict(sections.get("testenv", {}))
        for title, section in sections.items():
            if title.startswith("testenv:") and name in _expand_names(title.removeprefix("testenv:")):
                settings |= section
        values = {
            key: _resolve_lines(lines, name, sections, positional_arguments)
            for key, lines in settings.items()
        }
        yield from _build_commands(values, replace(parent, origin=(*parent.origin, name), requirements=()))


def _build_commands(settings: Section, parent: Command) -> Iterator[Command]:
    directory = next(iter(settings.get("change_dir", [])), ".").replace(_ROOT_PLACEHOLDER, ".")
    relative_root = posixpath.relpath("/", f"/{directory}")
    settings = {
        key: [line.replace(_ROOT_PLACEHOLDER, "." if key == "deps" else relative_root) for line in lines]
        for key, lines in settings.items()
    }

    def list_names(key: str) -> list[str]:
        return re.findall(r"[\w.-]+", " ".join(settings.get(key, [])))

    arguments = [
        *(split_words(line) if line.startswith("-") else [line]) for line in settings.get("deps", [])
    ]
    arguments += [f"--extra={name}" for name in list_names("extras")]
    arguments += [f"--group={name}" for name in list_names("dependency_groups")]
    yield parent.with_argv("pip", "install", *arguments)
    assignments = (line.partition("=") for line in settings.get("set_env", []) if "=" in line)
    parent = replace(
        parent, env={**parent.env, **{name.strip(): value.strip() for name, _, value in assignments}}
    )
    argvs = (split_words(line) for line in settings.get("commands", []) if not line.startswith("-"))
    commands = [parent.with_cwd(directory).with_argv(*argv) for argv in argvs if argv]
    skips_project = "".join(settings.get("skip_install", [])).lower() == "true"
    is_self_contained = skips_project and not settings.keys() & {"commands_pre", "runner"}
    yield from isolate_type_checkers(commands, arguments) if is_self_contained else commands


def _read_sections(manifests: ProjectManifests, parent: Command) -> dict[str, Section]:
    toml = manifests.read_toml(parent.resolve_path("tox.toml"))
    toml = toml or get_table(manifests.read_toml(parent.resolve_path("pyproject.toml")), "tool", "tox")
    text = manifests.read_text(parent.resolve_path("tox.ini")) or "".join(
        get_strings(toml.get("legacy_tox_ini"))
    )
    if not text and toml:
        tables = {"tox": toml, "testenv": get_table(toml, "env_run_base")}
        tables |= {f"testenv:{name}": get_table(toml, "env", name) for name in get_table(toml, "env")}
        return {title: _convert_toml_table(table) for title, table in tables.items()}
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes=("#",))
    try:
        parser.read_string(text or manifests.read_text(parent.resolve_path("setup.cfg")))
    except configparser.Error:
        return {}
    sections = {
        title.replace("tox:tox", "tox"): {
            _KEY_ALIASES.get(key, key): value.replace("\\\n", " ").strip().splitlines()
            for key, value in parser[title].items()
        }
        for title in parser.sections()
    }
    return sections if any(title.startswith("testenv") for title in sections) else {}


def _convert_toml_table(table: dict[str, Any]) -> Section:
    def convert_argument(argument: object) -> str:
        if get_table(argument).get("replace") == "posargs":
            return f"{{posargs:{shlex.join(get_strings(get_table(argument).get('default')))}}}"
        if not isinstance(argument, str):
            return UNKNOWN_VALUE
        return argument if argument.startswith("{posargs") else shlex.quote(argument)

    section = {_KEY_ALIASES.get(key, key): get_strings(value) for key, value in table.items()}
    if table.get("skip_install") is True:
        section["skip_install"] = ["true"]
    if "commands" in table:
        section["commands"] = [
            " ".join(map(convert_argument, get_list(argv))) for argv in get_list(table, "commands")
        ]
    if env := get_table(table, "set_env"):
        section["set_env"] = [f"{name}={value}" for name, value in env.items() if isinstance(value, str)]
    return section


def _expand_names(text: str) -> list[str]:
    patterns = re.findall(r"(?:\{[^{}]*\}|[^,\s{}])+", text)
    names = [*expand_braces(re.sub(r"\s", "", pattern), _MAX_ENVIRONMENTS) for pattern in patterns]
    return [re.sub(r"[{}]", "", name) for name in names]


def _remove_python_variants(names: Sequence[str]) -> list[str]:
    """Of the environments named after an interpreter, keep the first for tests and for each static check."""
    variants = [name for name in names if _PYTHON_FACTOR_PATTERN.fullmatch(name.partition("-")[0])]
    first_variants: dict[frozenset[str], str] = {}
    for name in variants:
        first_variants.setdefault(_STATIC_FACTORS.intersection(name.split("-")), name)
    return [*first_variants.values(), *(name for name in names if name not in variants)][:_MAX_ENVIRONMENTS]


def _resolve_lines(lines: list[str], name: str, sections: dict[str, Section], arguments: str) -> list[str]:
    """Apply the factor conditions and substitutions of environment `name`."""
    factors = {name, *name.split("-")}

    def matches_condition(condition: str) -> bool:
        return any(
            all((factor.lstrip("!") in factors) != factor.startswith("!") for factor in option.split("-"))
            for option in _expand_names(condition)
        )

    def get_referenced_lines(match: re.Match[str]) -> str:
        return "\n".join(sections.get(match[1], {}).get(_KEY_ALIASES.get(match[2], match[2]), []))

    for _ in range(2):
        lines = re.sub(r"\{\[([^\]]+)\](\w+)\}", get_referenced_lines, "\n".join(lines)).splitlines()[
            :_MAX_LINES
        ]
    resolved_lines = []
    for line in lines:
        condition = re.match(r"([\w!{},.-]+(?:, [\w!{},.-]+)*):\s+", line)
        if condition and not matches_condition(condition[1]):
            continue
        text = line[condition.end() if condition else 0 :].replace("{/}", "/")
        text = re.sub(r"\{(?:toxinidir|tox_root)\}", _ROOT_PLACEHOLDER, text)
        text = re.sub(r"\{env_?python\}", "python", text)
        text = re.sub(r"\{env_?bin_?dir\}/", "", text)
        text = re.sub(r"\{env:\w+:([^{}]*)\}", r"\1", text)
        text = re.sub(r"\{(?!posargs)[\w:]+\}", UNKNOWN_VALUE, text)
        text = re.sub(
            r"\{posargs(?::([^{}]*))?\}|(?<!\S)\[\]", lambda match: arguments or match[1] or "", text
        )
        if text.strip():
            resolved_lines.append(text.strip())
    return resolved_lines
