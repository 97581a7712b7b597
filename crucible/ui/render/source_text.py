"""Highlights source text of any length in chunks, with invisible characters escaped."""

from collections.abc import Sequence
from functools import lru_cache

from crucible.ui.render.highlight import highlight_code
from crucible.ui.render.lines import StyledLine
from crucible.ui.render.visible_text import escape_invisible_characters

_CHUNK_LINES = 400


class HighlightedSource:
    def __init__(self, lines: Sequence[str], language: str) -> None:
        self._lines, self._language = lines, language
        self._get_chunk = lru_cache(maxsize=8)(self._highlight_chunk)
        self._get_chunk_start = lru_cache(maxsize=8)(self._find_chunk_start)

    def get_line(self, index: int) -> StyledLine:
        chunk_index = index // _CHUNK_LINES
        if index < self._get_chunk_start(chunk_index):
            chunk_index -= 1
        return self._get_chunk(chunk_index)[index - self._get_chunk_start(chunk_index)]

    def _highlight_chunk(self, chunk_index: int) -> list[StyledLine]:
        lines = self._lines[self._get_chunk_start(chunk_index) : self._get_chunk_start(chunk_index + 1)]
        return highlight_code(escape_invisible_characters("\n".join(lines)), self._language)

    def _find_chunk_start(self, chunk_index: int) -> int:
        """Return the index of a chunk's first line.

        Prefers an unindented line after two blank lines, then after one, because the lexer is least
        likely to be inside a string there.
        """
        if chunk_index == 0:
            return 0
        lines, nominal_start = self._lines, chunk_index * _CHUNK_LINES
        candidates = [
            index
            for index in range(nominal_start, min(nominal_start + _CHUNK_LINES, len(lines)))
            if lines[index][:1].strip() and not lines[index - 1]
        ]
        return min(candidates, key=lambda index: bool(lines[index - 2]), default=nominal_start)
