"""Path patterns in settings and tasks: `.gitignore` syntax plus `{a,b}` brace expansion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

lazy from pathspec import GitIgnoreSpec

from crucible.errors import UsageError

_MAX_BRACE_EXPANSIONS = 1000


def filter_matching_paths(patterns: Sequence[str], paths: Iterable[str]) -> list[str]:
    paths = list(paths)
    if not (patterns and paths):  # Importing pathspec and compiling the patterns would take 30 ms.
        return []
    try:
        spec = _compile_patterns(patterns)
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    return [path for path in paths if spec.match_file(path)]


def validate_patterns(patterns: Sequence[str]) -> Sequence[str]:
    """Return `patterns`, or raise `ValueError`. As a pydantic validator, it rejects them at input time."""
    if patterns:
        _compile_patterns(patterns)
    return patterns


def list_interpretations(pattern: str) -> list[str]:
    """Return `pattern`, and what it means if it is a comma-separated list or has backslashes or padding.

    As plain `.gitignore` syntax, such a pattern would match nothing, so a forbidden path would be allowed.
    """
    entries = re.findall(r"(?:\{[^{}]*\}|\[[^\[\]]*\]|[^,\n])+", pattern)
    if re.search(r"\{[^}]*\{", pattern):  # With nested braces, a comma does not separate entries.
        entries = [pattern]
    variants = [pattern, *(entry.strip() for entry in entries)]
    variants += [variant.replace("\\", "/") for variant in variants if "\\" in variant[1:]]
    normalized = (re.sub(r"/(?:\.?/)+", "/", re.sub(r"^(!?)\./", r"\1/", variant)) for variant in variants)
    return list(dict.fromkeys(re.sub(r"^#", r"\\#", variant) for variant in normalized if variant))


def escape_glob(path: str) -> str:
    return re.sub(r"([\[*?{,])", r"[\1]", path)


def expand_braces(pattern: str, max_count: int) -> list[str]:
    """Return the first `max_count` expansions of the `{a,b}` alternatives in `pattern`."""
    return list(islice(_expand_braces(pattern), max_count))


def _compile_patterns(patterns: Sequence[str]) -> GitIgnoreSpec:
    lines = []
    for pattern in (*list_interpretations(pattern) for pattern in patterns):
        expansions = expand_braces(pattern, _MAX_BRACE_EXPANSIONS + 1)
        if len(expansions) > _MAX_BRACE_EXPANSIONS:
            raise ValueError(f"{pattern!r} expands to more than {_MAX_BRACE_EXPANSIONS} patterns")
        lines += expansions
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error) as error:
        raise ValueError(f"invalid path pattern in {', '.join(map(repr, patterns))} ({error})") from None


def _expand_braces(pattern: str) -> Iterator[str]:
    if braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern):
        for alternative in braces[1].split(","):
            yield from _expand_braces(pattern[: braces.start()] + alternative + pattern[braces.end() :])
    else:
        yield pattern
