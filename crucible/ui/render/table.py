"""Renders Markdown tables. The widest columns shrink until the table fits, and their cells wrap."""

from collections.abc import Sequence
from itertools import zip_longest

from crucible.ui.render.lines import FAINT, StyledLine, fold_line, measure_line, wrap_line

_MIN_COLUMN_WIDTH = 2  # Cells: one wide character.


def render_table(
    rows: Sequence[Sequence[StyledLine]], right_aligned: Sequence[bool], width: int
) -> list[StyledLine]:
    """Render `rows`, the first of which is the header."""
    gap = 3 if len(right_aligned) * 8 <= width else 1
    total_gap = gap * (len(right_aligned) - 1)
    widths = _allocate_widths(
        [max(map(measure_line, column)) for column in zip(*rows, strict=True)], width - total_gap
    )

    def join_cells(cells: Sequence[StyledLine | None]) -> StyledLine:
        line: StyledLine = []
        for cell, column_width, is_right_aligned in zip(cells, widths, right_aligned, strict=True):
            padding = "", " " * (column_width - measure_line(cell or []))
            line += [padding, *(cell or [])] if is_right_aligned else [*(cell or []), padding]
            line.append(("", " " * gap))
        return line[: -1 if right_aligned[-1] else -2]

    def render_row(row: Sequence[StyledLine]) -> list[StyledLine]:
        """Render `row`, folded onto further lines if its columns exceed `width`."""
        lines = map(join_cells, zip_longest(*map(wrap_line, row, widths, strict=False)))
        return [*fold_line(line, width) for line in lines]

    rule: StyledLine = [(FAINT, "─" * min(sum(widths) + total_gap, width))]
    return [*render_row(rows[0]), rule, *(*render_row(row) for row in rows[1:])]


def _allocate_widths(requested_widths: list[int], remaining_width: int) -> list[int]:
    """Give each column its requested width, up to an equal share of what narrower columns leave."""
    widths = requested_widths.copy()
    for allocated_count, index in enumerate(
        sorted(range(len(requested_widths)), key=requested_widths.__getitem__)
    ):
        widths[index] = min(
            requested_widths[index],
            max(remaining_width // (len(requested_widths) - allocated_count), _MIN_COLUMN_WIDTH),
        )
        remaining_width -= widths[index]
    return widths
