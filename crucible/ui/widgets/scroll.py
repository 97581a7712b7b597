"""Virtual scrolling over any number of blocks. Only the visible blocks are rendered."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice

from crucible.ui.render.lines import KEY, LineRenderer, StyledLine
from crucible.ui.widgets.screen import KeyAction

type ScrollPosition = tuple[int, int]  # A block index, and a row index within that block.
type BlockRenderer = Callable[[int, int], list[StyledLine]]  # Takes a block index and a width.

UNLIMITED_ROWS = 1 << 62  # A row offset that moves to the start or the end.


def build_navigation_actions(move_by: Callable[[int], object], height: int) -> list[KeyAction]:
    """Return the standard navigation keys. Each calls `move_by` with a signed row offset."""
    page_rows, half_page_rows = max(height - 1, 1), max(height // 2, 1)
    bindings = (
        ("j down", "down", 1),
        ("k up", "up", -1),
        ("f pagedown", "page down", page_rows),
        ("b pageup", "page up", -page_rows),
        ("d", "half page down", half_page_rows),
        ("u", "half page up", -half_page_rows),
        ("g home", "go to the start", -UNLIMITED_ROWS),
        ("G end", "go to the end", UNLIMITED_ROWS),
    )
    return [
        KeyAction(keys, description, partial(move_by, row_offset), in_footer=False)
        for keys, description, row_offset in bindings
    ]


class ScrollView:
    """A viewport over blocks of rows. A block may have no rows, and `block_count` may increase."""

    def __init__(self, block_count: int, render_block: BlockRenderer, *, is_following: bool = False) -> None:
        self.block_count = block_count
        self.is_following = is_following  # Whether the viewport stays at the end as content is appended.
        self.is_end_visible = False
        self.top: ScrollPosition = (0, 0)
        self.width, self.height = 80, 20
        self._jump_target: ScrollPosition = (0, 0)  # May be the top row even if empty rows remain below.
        self._render_block = lru_cache(maxsize=1024)(render_block)

    @classmethod
    def from_renderer(cls, render_lines: LineRenderer) -> ScrollView:
        return cls(1, lambda _, width: render_lines(width))

    def with_header(self, render_header: LineRenderer) -> ScrollView:
        def render_block(block_index: int, width: int) -> list[StyledLine]:
            return self._render_block(block_index - 1, width) if block_index else render_header(width)

        return ScrollView(self.block_count + 1, render_block, is_following=self.is_following)

    def clear_cache(self) -> None:
        self._render_block.cache_clear()

    def jump_to(self, block_index: int, row_index: int = 0) -> None:
        self.top = self._jump_target = block_index, row_index
        self.is_following = False

    def move_by(self, row_offset: int) -> None:
        self._clamp_position()
        self.top = self.offset_position(self.top, row_offset)
        self.is_following = row_offset == UNLIMITED_ROWS or (row_offset > 0 and self.is_end_visible)
        self._jump_target = min(self._jump_target, self.top)

    def move_by_pages(self, page_offset: int) -> None:
        self.move_by(page_offset * max(self.height - 1, 1))

    def get_key_actions(self) -> list[KeyAction]:
        return build_navigation_actions(self.move_by, self.height)

    def render_lines(self, width: int, height: int) -> list[StyledLine]:
        return [self._get_row(position) for position in self._update_viewport(width, height)]

    def format_position(self) -> str:
        is_at_start = self.offset_position(self.top, -1) >= self.top
        if self.is_end_visible:
            return "" if is_at_start else "End"
        if is_at_start:
            return "Top"
        block_index, row_index = self.top
        return f"{(block_index + row_index / max(self._count_rows(block_index), 1)) / self.block_count:.0%}"

    def offset_position(self, start: ScrollPosition, row_offset: int) -> ScrollPosition:
        """Return the position `row_offset` rows from `start`, clamped to the content."""
        if row_offset == UNLIMITED_ROWS:
            return next(self._iterate_backward((self.block_count, 0)), start)
        if row_offset == -UNLIMITED_ROWS:
            return next(self._iterate_forward((0, 0)), start)
        if row_offset >= 0:
            return [start, *islice(self._iterate_forward(start), row_offset + 1)][-1]
        return [start, *islice(self._iterate_backward(start), -row_offset)][-1]

    def _update_viewport(self, width: int, height: int) -> list[ScrollPosition]:
        """Resize the viewport and return the positions of its rows."""
        self.width, self.height = width, max(height, 1)
        self._clamp_position()
        positions = list(islice(self._iterate_forward(self.top), self.height + 1))
        self.is_end_visible = len(positions) <= self.height
        return positions[:height]

    def _clamp_position(self) -> None:
        """Adjust `top` so that no rows are empty below the end while content is hidden above."""
        if self.is_following or not any(islice(self._iterate_forward(self.top), self.height - 1, None)):
            self.top = max(self.offset_position((self.block_count, 0), -self.height), self._jump_target)
        self.top = self.offset_position(self.top, 0)

    def _iterate_forward(self, start: ScrollPosition) -> Iterator[ScrollPosition]:
        for block_index in range(start[0], self.block_count):
            first_row = start[1] if block_index == start[0] else 0
            for row_index in range(first_row, self._count_rows(block_index)):
                yield block_index, row_index

    def _iterate_backward(self, end: ScrollPosition) -> Iterator[ScrollPosition]:
        """Yield the positions before `end`, nearest first."""
        for block_index in range(min(end[0], self.block_count - 1), -1, -1):
            row_count = self._count_rows(block_index)
            if block_index == end[0]:
                row_count = min(row_count, end[1])
            for row_index in reversed(range(row_count)):
                yield block_index, row_index

    def _count_rows(self, block_index: int) -> int:
        return len(self._render_block(block_index, self.width))

    def _get_row(self, position: ScrollPosition) -> StyledLine:
        return self._render_block(position[0], self.width)[position[1]]


class CursorScrollView(ScrollView):
    """A scroll view whose navigation keys move a cursor. The gutter marks the cursor's block."""

    cursor: ScrollPosition = (0, 0)

    @property
    def selected_block_index(self) -> int | None:
        self._clamp_position()
        block_index = self.cursor[0]
        return block_index if block_index < self.block_count and self._count_rows(block_index) else None

    def jump_to(self, block_index: int, row_index: int = 0) -> None:
        if block_index < self.block_count and self._render_block(block_index, self.width)[:1] == [[]]:
            row_index = max(row_index, 1)  # Skip the block's leading blank row.
        self.cursor, self.is_following = (block_index, row_index), False

    def scroll_to(self, block_index: int, context_rows: int = 0) -> None:
        """Move the cursor to the block, and scroll so that only `context_rows` rows are above it."""
        super().jump_to(*self.offset_position((block_index, 0), -context_rows))
        self.cursor = block_index, 0

    def move_by(self, row_offset: int) -> None:
        self._clamp_position()
        self.cursor = self.offset_position(self.cursor, row_offset)
        if abs(row_offset) > 1:
            self.top = self.offset_position(self.top, row_offset)
        self.is_following = row_offset > 0 and self.offset_position(self.cursor, 1) == self.cursor

    def render_lines(self, width: int, height: int) -> list[StyledLine]:
        return [
            [(KEY, self._get_marker(position)), *self._get_row(position)]
            for position in self._update_viewport(width - 2, height)
        ]

    def _get_marker(self, position: ScrollPosition) -> str:
        if position == self.cursor:
            return "› "
        return "▏ " if position[0] == self.cursor[0] else "  "

    def _clamp_position(self) -> None:
        valid_cursor = None if self.is_following else next(self._iterate_forward(self.cursor), None)
        self.cursor = valid_cursor or self.offset_position((self.block_count, 0), -1)
        self.top = max(min(self.top, self.cursor), self.offset_position(self.cursor, 1 - self.height))
        self._jump_target = min(self._jump_target, self.top)
        super()._clamp_position()
