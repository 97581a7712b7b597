"""Renders a table as aligned plain text: no escape sequences, wrapping, truncation, marks or totals."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
lazy import unicodedata

from crucible.cli.tables.model import OutputTable, TableCell, TableRow, list_spans, sanitize_text

_COLUMN_SEPARATOR = "  "


def format_plain_table(table: OutputTable) -> str:
    """Return the table's lines. The caller redacts the result, which is much faster than once per cell."""
    lines = [*_split_into_lines(row) for row in table.rows]
    if table.has_headings:
        lines.insert(0, [column.heading.upper() for column in table.columns])
    widths = [
        max([column.min_plain_width, *(_measure_width(line[index]) for line in lines)])
        for index, column in enumerate(table.columns[:-1])
    ]
    output = [_format_cell(table.title)] if table.title else []
    for line in lines:
        cells = [*map(_pad_to_width, line[:-1], widths, strict=True), line[-1]]
        output.append(f"{' ' * table.indent}{_COLUMN_SEPARATOR.join(cells)}".rstrip())
    return "\n".join(output)


def _split_into_lines(row: TableRow) -> Iterator[Sequence[str]]:
    return zip_longest(*(_format_cell(cell).split("\n") for cell in row), fillvalue="")


def _format_cell(cell: TableCell) -> str:
    text = cell if isinstance(cell, str) else "".join(span.text for span in list_spans(cell))
    return text if text.isprintable() else sanitize_text(text)


def _pad_to_width(text: str, width: int) -> str:
    return text + " " * (width - _measure_width(text))


def _measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return len(text) if text.isascii() else sum(map(_measure_character_width, text))


def _measure_character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):  # Combining marks and zero-width characters.
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
