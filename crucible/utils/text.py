"""Pure functions that sanitize, truncate and format text."""

import re
from collections.abc import Sequence
lazy import shlex

_ESCAPE_SEQUENCE_REGEX = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]"
_CONTROL_CHARACTER_REGEX = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_UNPRINTABLE_PATTERN = re.compile(f"{_ESCAPE_SEQUENCE_REGEX}|{_CONTROL_CHARACTER_REGEX}")


def strip_control_characters(text: str) -> str:
    """Remove terminal escape sequences and control characters, except tabs and line feeds."""
    return _UNPRINTABLE_PATTERN.sub("", text)


def sanitize_path(path: str) -> str:
    """Replace the bytes of `path` that are not valid UTF-8, so that it can be stored and displayed."""
    return path.encode(errors="replace").decode()


def truncate_to_line(text: str, limit: int = 120) -> str:
    """Collapse `text` to one printable line of at most `limit` characters."""
    line = " ".join(strip_control_characters(text[: limit * 20]).split())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def truncate_middle(text: str, limit: int) -> str:
    """Keep `limit` characters from the start and the end of `text`, and mark the omission."""
    if len(text) <= limit:
        return text
    head_length, tail_length = limit // 3, limit - limit // 3
    return f"{text[:head_length]}\n[… {len(text) - limit:,} characters truncated …]\n{text[-tail_length:]}"


def format_code_block(text: str, language: str = "") -> str:
    """Wrap `text` in a Markdown code fence that is longer than any run of backticks in it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` of `names`, and count the others, as in `a, b and 3 more`."""
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text


def format_cost(cost: float | None, unpriced_count: int) -> str:
    """Format a total, which is a lower bound if it excludes calls that have no price."""
    return f"at least {format_usd(cost)}" if unpriced_count and cost is not None else format_usd(cost)


def format_usd(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:.3f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def split_words(text: str) -> list[str]:
    """Split `text` as a shell does. Text with an unterminated quote is split at whitespace."""
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()
