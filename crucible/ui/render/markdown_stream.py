"""Renders streamed Markdown incrementally. Each finished line is emitted once, so the cost is linear."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from crucible.ui.render.highlight import highlight_code
from crucible.ui.render.lines import StyledLine, fold_line, prefix_lines
from crucible.ui.render.markdown import PARSER, render_markdown
from crucible.utils.redaction import redact

_FENCE_OPENING = re.compile(r"( *)(`{3,}(?!.*`)|~{3,})\s*(\S*)")
_LIST_ITEM = re.compile(r" *([-*+]|\d{1,9}[.)]) ")
_MAX_BUFFERED_BLOCK_ROWS = 3  # The start of a longer paragraph or list is emitted early.
_MAX_BUFFERED_TABLE_ROWS = 40  # A longer table continues under a repeated header.
_MAX_BUFFERED_CHARACTERS = 2000  # Longer prose without a line feed is split.
_MAX_LEXER_CONTEXT_ROWS = 60  # Emitted code that is lexed again, so that multi-line strings keep their style.


@dataclass
class _CodeFence:
    indent: int
    marker: str
    language: str
    emitted_rows: list[str] = field(default_factory=list)

    def is_closed_by(self, row: str) -> bool:
        return row.strip().startswith(self.marker) and not row.strip().strip(self.marker[0])

    def render_rows(self, rows: list[str]) -> list[StyledLine]:
        if not rows:
            return []
        context = self.emitted_rows if len(self.emitted_rows) < _MAX_LEXER_CONTEXT_ROWS else []
        return highlight_code(redact("\n".join([*context, *rows])), self.language)[len(context) :]


class MarkdownStream:
    def __init__(self) -> None:
        self._unparsed_text = ""
        self._rows: list[str] = []  # The complete lines of the open block.
        self._fence: _CodeFence | None = None
        self._needs_blank_line = False
        self._has_output = False

    def append_text(self, text: str) -> None:
        self._unparsed_text += text

    def pop_lines(self, width: int, *, final: bool = False) -> list[StyledLine]:
        """Remove and return the lines that later text cannot change. The terminal wraps code lines itself."""
        if final and self._unparsed_text:
            self._unparsed_text += "\n"
        *rows, self._unparsed_text = self._unparsed_text.split("\n")
        lines = [*self._consume_row(row.removesuffix("\r"), width) for row in rows]
        if len(self._unparsed_text) > _MAX_BUFFERED_CHARACTERS and not self._fence:
            candidates = (
                self._unparsed_text.rfind(separator, -500) + len(separator) for separator in (". ", " ")
            )
            split_index = next((index for index in candidates if index > 1), len(self._unparsed_text))
            lines += [*self._consume_row(self._unparsed_text[:split_index], width), *self._flush_block(width)]
            self._unparsed_text = self._unparsed_text[split_index:]
        return [*lines, *self._flush_block(width)] if final or self._fence else lines

    def render_tail(self, width: int) -> list[StyledLine]:
        """Render the text that `pop_lines` has not emitted yet, for the live region."""
        if self._fence:
            rows = (
                [self._unparsed_text[:_MAX_BUFFERED_CHARACTERS]] if self._unparsed_text.strip("`~ ") else []
            )
            lines = [*fold_line(line, width) for line in self._fence.render_rows(rows)]
        else:
            lines = _render_indented((*self._rows, self._unparsed_text), width)
        return [[], *lines] if lines and self._needs_blank_line else lines

    def _consume_row(self, row: str, width: int) -> list[StyledLine]:
        lines: list[StyledLine] = []
        if self._fence and self._fence.is_closed_by(row):
            lines, self._fence = self._flush_block(width), None
        elif self._fence:
            self._rows.append(row[min(self._fence.indent, len(row) - len(row.lstrip(" "))) :])
        elif opening := _FENCE_OPENING.match(row):
            lines, self._fence = self._flush_block(width), _CodeFence(len(opening[1]), opening[2], opening[3])
        elif not row.strip():
            lines, self._needs_blank_line = self._flush_block(width), self._has_output
        else:
            if (
                len(self._rows) >= _MAX_BUFFERED_BLOCK_ROWS
                or sum(map(len, self._rows)) > _MAX_BUFFERED_CHARACTERS
            ):
                lines = self._split_block_before(row, width)
            self._rows.append(row)
        return lines

    def _split_block_before(self, row: str, width: int) -> list[StyledLine]:
        """Emit the buffered part of a long block, if `row` renders correctly without it."""
        is_buffer_full = len(self._rows) >= _MAX_BUFFERED_TABLE_ROWS
        if "|" in self._rows[-1] and "|" in row:
            if not is_buffer_full:
                return []
            tokens = PARSER.parse("\n".join(self._rows))
            if table_range := next((token.map for token in tokens if token.type == "table_open"), None):
                header_rows = self._rows[table_range[0] : table_range[0] + 2]
                lines, self._rows, self._needs_blank_line = self._flush_block(width), header_rows, True
                return lines
        return (
            self._flush_block(width)
            if is_buffer_full or not row.startswith(" ") or _LIST_ITEM.match(row)
            else []
        )

    def _flush_block(self, width: int) -> list[StyledLine]:
        rows, self._rows = self._rows, []
        if self._fence:
            lines = self._fence.render_rows(rows)
            self._fence.emitted_rows = [*self._fence.emitted_rows, *rows][:_MAX_LEXER_CONTEXT_ROWS]
        else:
            lines = _render_indented(tuple(rows), width)
        if not lines:
            return []
        needs_blank_line, self._needs_blank_line, self._has_output = self._needs_blank_line, False, True
        return [[], *lines] if needs_blank_line else lines


@lru_cache(maxsize=1)  # Every frame renders the tail, even if it is unchanged.
def _render_indented(rows: tuple[str, ...], width: int) -> list[StyledLine]:
    """Render `rows` that may start inside a list item, keeping their indent until a row dedents."""
    lines: list[StyledLine] = []
    while rows:
        indent = min(len(rows[0]) - len(rows[0].lstrip(" ")), width // 2)
        end = next((index for index, row in enumerate(rows) if row[:indent].strip(" ")), len(rows))
        body = render_markdown("\n".join(row[indent:] for row in rows[:end]), width - indent)
        lines += prefix_lines([("", " " * indent)], body) if indent else body
        rows = rows[end:]
    return lines
