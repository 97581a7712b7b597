"""Limits the size of tool results by paging or truncating them."""

from collections.abc import Iterable
from itertools import accumulate, islice

from pydantic import Field

from crucible.supervisor.tools.base import ToolArguments
from crucible.utils.text import format_count

MAX_LINE_CHARACTERS = 2000
_FOOTER_CHARACTERS = 50


class PageArguments(ToolArguments):
    offset: int = Field(1, ge=0, description="The first line to show.")
    limit: int = Field(500, gt=0, description="The number of lines.")


def format_page(
    lines: Iterable[str], page: PageArguments, max_characters: int, *, show_line_numbers: bool = False
) -> str:
    """Return one page of `lines`, with the offset of the next page. Stops reading at the end of the page."""
    first_line_number = max(page.offset, 1)
    max_width = min(MAX_LINE_CHARACTERS, max_characters // 2)
    remaining_characters = max_characters
    output: list[str] = []
    for line_number, line in enumerate(islice(lines, first_line_number - 1, None), first_line_number):
        line = line.removesuffix("\n")
        if len(line) > max_width:
            line = f"{line[:max_width]}[… {format_count(len(line) - max_width, 'more character')}]"
        if show_line_numbers:
            line = f"{line_number}\t{line}"
        remaining_characters -= len(line) + 1
        if len(output) == page.limit or remaining_characters < _FOOTER_CHARACTERS:
            return "\n".join([*output, f"[Truncated. Continue with offset {line_number}.]"])
        output.append(line)
    if text := "\n".join(output):
        return text
    return "[Empty.]" if first_line_number == 1 else f"[The text ends before line {first_line_number}.]"


def truncate_lines(lines: list[str], max_lines: int, max_characters: int, truncation_note: str) -> str:
    """Join the leading lines that fit both limits. Appends `truncation_note` if any line is omitted."""
    cumulative_sizes = accumulate(len(line) + 1 for line in lines[:max_lines])
    line_count = sum(size <= max_characters - len(truncation_note) for size in cumulative_sizes)
    return "\n".join(lines if line_count == len(lines) else [*lines[:line_count], truncation_note])
