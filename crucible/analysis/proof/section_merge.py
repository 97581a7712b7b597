"""Copies the test sections of one version of a file into another version.

A section merger takes `(target, source)` and returns `target` with the test sections of `source`. It returns
None if their test sections are equal, and all of `source` if either cannot be parsed.

The test sections are pytest, coverage and tox settings; `test` scripts with the scripts that they run; `test`
and `check` rules and recipes with their variables and shell; Cargo's test targets and runners; Rust test
items; doctests; and Vite's `test` block.
"""

import configparser
import io
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from crucible.analysis.documents import get_table
from crucible.analysis.proof.doctests import merge_doctests, merge_text_doctests
lazy from crucible.analysis.proof.source_sections import merge_rust_tests, merge_vite_config

type SectionMerger = Callable[[str, str], str | None]
type SectionPath = Sequence[str]
type _Span = tuple[int, int]

_PYPROJECT_TEST_KEYS = [
    *(("tool", name) for name in ("pytest", "coverage", "tox")),
    ("project", "entry-points", "pytest11"),
    ("tool", "poe", "tasks", "test"),
    ("tool", "pdm", "scripts", "test"),
    ("tool", "hatch", "envs", "default", "scripts"),
    ("tool", "hatch", "envs", "test", "scripts"),
]
_CARGO_TEST_KEYS = [("package", "autotests"), ("workspace", "default-members"), ("profile", "test")]
_CARGO_TEST_KEYS += [("lib", key) for key in ("test", "doctest", "harness")]
_NODE_TEST_RUNNER_KEYS = ("jest", "mocha", "ava", "vitest", "tap", "c8", "nyc")
_MAKE_STATEMENT_PATTERN = r"(?m)^[^\s#](?:\\\n|.)*(?:\n+(?:\t|#)(?:\\\n|.)*)*"
_MAKE_TEST_PATTERN = (
    r"(?:(?:override|export) +)?(?:\w*TEST\w*|SHELL|\.SHELLFLAGS|MAKEFLAGS|PYTHON|RUNNER) *[:?+!]*="
    r"|(?:[^:=\n]* )?(?:(?:[\w-]*[-_])?(?:tests?|check)(?:[-_][\w-]*)?|\.IGNORE|\.ONESHELL)"
    r"(?: [^:=\n]*)?:(?!=)"
)
_JUST_TEST_PATTERN = (
    r"(?m)^(?:\[.*\]\n)*(?:set +shell\b|(?:export +)?\w*(?i:test)\w* *:="
    r"|@?(?:[\w-]*[-_])?(?:tests?|check|ci)(?:[-_][\w-]*)?(?: [^:\n]*)?:(?!=)).*(?:\n+[ \t].*)*"
)
_NPMRC_TEST_PATTERN = r"(?m)^[ \t]*+(?:script-shell|node-options|if-present)\b.*"


def get_section_merger(path: str) -> SectionMerger | None:
    """Return the merger for `path`, or None if files of its type have no test sections."""
    name = path.rpartition("/")[2]
    if name.endswith(".rs"):
        return merge_rust_tests
    if name.endswith(".py"):
        return merge_doctests
    if name.endswith((".rst", ".md", ".txt", ".doctest")):
        return merge_text_doctests
    if name.lower() in ("justfile", ".justfile"):
        return _merge_justfile
    if path.endswith((".cargo/config.toml", ".cargo/config")):
        return partial(merge_toml, _list_cargo_config_keys)
    if re.fullmatch(r"vite\.config\.\w+", name):
        return merge_vite_config
    return _MERGERS_BY_FILE_NAME.get("Makefile" if name.endswith(".mk") else name)


def copy_keys(target: dict[str, Any], source: dict[str, Any], key_paths: Iterable[SectionPath]) -> bool:
    """Make `target` equal to `source` at `key_paths`, in place. Return whether `target` changed."""
    changed = False
    for *parents, key in key_paths:
        value = get_table(source, *parents).get(key)
        if value != get_table(target, *parents).get(key):
            changed, table = True, target
            for parent in parents:
                table[parent] = table = get_table(table, parent)
            table.pop(key, None)
            if value is not None:
                table[key] = value
    return changed


def merge_toml(
    list_key_paths: Callable[[dict[str, Any]], Iterable[SectionPath]], target: str, source: str
) -> str | None:
    """Copy the values at the key paths that `list_key_paths` returns for either document."""
    try:
        target_data, source_data = tomllib.loads(target), tomllib.loads(source)
    except ValueError, RecursionError:
        return source
    if not copy_keys(target_data, source_data, [*list_key_paths(target_data), *list_key_paths(source_data)]):
        return None
    return "".join(f"{json.dumps(key)} = {_format_toml(value)}\n" for key, value in target_data.items())


def _format_toml(value: object) -> str:
    """Format `value` as an inline TOML value."""
    if isinstance(value, dict):
        pairs = ", ".join(f"{_format_toml(key)} = {_format_toml(item)}" for key, item in value.items())
        return f"{{{pairs}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


def _list_cargo_config_keys(config: dict[str, Any]) -> list[SectionPath]:
    return [("env",), *(("target", name, "runner") for name in get_table(config, "target"))]


def merge_ini(list_key_paths: Callable[[str], Iterable[SectionPath]], target: str, source: str) -> str | None:
    """Copy the values at the key paths that `list_key_paths` returns for each section name."""
    target_parser, source_parser = (configparser.RawConfigParser(strict=False) for _ in range(2))
    try:
        target_parser.read_string(target)
        source_parser.read_string(source)
    except configparser.Error:
        return source
    target_data, source_data = (
        {name: dict(parser[name]) for name in parser.sections()} for parser in (target_parser, source_parser)
    )
    key_paths = [*list_key_paths(section) for section in (*target_data, *source_data)]
    if not copy_keys(target_data, source_data, key_paths):
        return None
    target_parser.clear()
    target_parser.read_dict(target_data)
    target_parser.write(output := io.StringIO())
    return output.getvalue()


def _list_ini_test_keys(section: str) -> list[SectionPath]:
    if re.match(r"(?:tool:)?pytest$|coverage:", section):
        return [(section,)]
    if section.startswith("testenv"):
        return [(section, key) for key in ("commands", "setenv", "set_env", "ignore_outcome")]
    return [(section, "pytest11")] if section == "options.entry_points" else []


def _merge_package_json(target: str, source: str) -> str | None:
    try:
        target_data = get_table(json.loads(target or "{}"))
        source_data = get_table(json.loads(source or "{}"))
    except ValueError, RecursionError:
        return source
    if not source:  # A new package has no previous test settings.
        return None
    key_paths: list[SectionPath] = [
        ("scripts", f"{prefix}{name}")
        for name in _list_test_scripts(get_table(source_data, "scripts"))
        for prefix in ("", "pre", "post")
    ]
    key_paths += [(key,) for key in _NODE_TEST_RUNNER_KEYS]
    if not copy_keys(target_data, source_data, key_paths):
        return None
    return json.dumps(target_data, indent=2) + "\n" if target else source


def _list_test_scripts(scripts: dict[str, Any]) -> list[str]:
    """List the test scripts in `scripts` and, transitively, the non-build scripts that they run."""
    if "no test specified" in str(scripts.get("test")):
        return []
    names = [name for name in scripts if re.match(r"test\b", name)]
    for name in names:  # The loop also visits the names that it appends.
        tokens = re.findall(r"[\w:.-]+", str(scripts[name]))
        names += [
            other for other in scripts if other in tokens and other not in names and "build" not in other
        ]
    return names


def _merge_spans(find_spans: Callable[[str], list[_Span]], target: str, source: str) -> str | None:
    """Replace each test span of `target` with the corresponding span of `source`.

    If the span counts differ, the spans of `target` are removed and those of `source` are appended.
    """
    target_spans = find_spans(target)
    replacements = [source[start:end] for start, end in find_spans(source)]
    if [target[start:end] for start, end in target_spans] == replacements:
        return None
    if len(target_spans) != len(replacements):
        target, replacements = "\n".join([target, *replacements, ""]), [""] * len(target_spans)
    for (start, end), text in reversed(list(zip(target_spans, replacements, strict=True))):
        target = target[:start] + text + target[end:]
    return target


def _find_make_test_spans(text: str) -> list[_Span]:
    statements = re.finditer(_MAKE_STATEMENT_PATTERN, text)
    return [statement.span() for statement in statements if re.match(_MAKE_TEST_PATTERN, statement[0])]


def _merge_makefile(target: str, source: str) -> str | None:
    return _merge_spans(_find_make_test_spans, target, source) if _find_make_test_spans(source) else None


def _merge_overriding_makefile(target: str, source: str) -> str | None:
    """Merge a file that make prefers to `Makefile`. A new one must not shadow the existing rules."""
    return _merge_makefile(target, source) if source else "-include Makefile\n"


def _merge_justfile(target: str, source: str) -> str | None:
    find_spans = partial(_find_match_spans, _JUST_TEST_PATTERN)
    return _merge_spans(find_spans, target, source) if find_spans(source) else None


def _find_match_spans(pattern: str, text: str) -> list[_Span]:
    return [match.span() for match in re.finditer(pattern, text)]


_MERGERS_BY_FILE_NAME: dict[str, SectionMerger] = {
    "pyproject.toml": partial(merge_toml, lambda _: _PYPROJECT_TEST_KEYS),
    "Cargo.toml": partial(merge_toml, lambda _: [*_CARGO_TEST_KEYS, ("test",)]),
    "bunfig.toml": partial(merge_toml, lambda _: [("test",)]),
    "setup.cfg": partial(merge_ini, _list_ini_test_keys),
    "tox.ini": partial(merge_ini, _list_ini_test_keys),
    "package.json": _merge_package_json,
    ".npmrc": partial(_merge_spans, partial(_find_match_spans, _NPMRC_TEST_PATTERN)),
    "Makefile": _merge_makefile,
    "makefile": _merge_overriding_makefile,
    "GNUmakefile": _merge_overriding_makefile,
}
