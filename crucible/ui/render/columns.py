"""Arranges styled lines in columns."""

from collections.abc import Mapping, Sequence

from crucible.ui.render.lines import (
    FAINT,
    MUTED,
    LineRenderer,
    StyledLine,
    measure_line,
    prefix_lines,
    truncate_line,
    wrap_line,
)

type FieldValue = str | StyledLine | LineRenderer

SEPARATOR_WIDTH = 3
_LABEL_WIDTH = 10


def pad_line(line: StyledLine, width: int, style: str = "") -> StyledLine:
    """Truncate or pad `line` to exactly `width` cells, with `style` as its base style."""
    line = truncate_line(line, width)
    padding = "", " " * (width - measure_line(line))
    return [(f"{style} {fragment_style}", text) for fragment_style, text in (*line, padding)]


def justify_line(left: StyledLine, right: StyledLine, width: int, style: str = "") -> StyledLine:
    """Align `left` and `right` to opposite edges. `right` has priority for up to half of `width`."""
    right = truncate_line(right, width // 2)
    right_width = measure_line(right)
    return [*pad_line(left, width - right_width, style), *pad_line(right, right_width, style)]


def join_columns(
    left: Sequence[StyledLine], left_width: int, right: Sequence[StyledLine], height: int
) -> list[StyledLine]:
    """Render two columns with a separator of `SEPARATOR_WIDTH` cells between them."""
    left, right = [*left, *[[]] * height], [*right, *[[]] * height]
    return [[*pad_line(left[row], left_width), (FAINT, " │ "), *right[row]] for row in range(height)]


def render_fields(fields: Mapping[str, FieldValue], width: int) -> list[StyledLine]:
    """Render each value beside its upper-case label. Fields with an empty value are omitted."""
    value_width = width - _LABEL_WIDTH
    lines: list[StyledLine] = []
    for label, value in fields.items():
        if callable(value):
            rows = value(value_width)
        else:
            rows = wrap_line([("", value)] if isinstance(value, str) else value, value_width)
        if any(rows):
            lines += prefix_lines([(MUTED, label.upper().ljust(_LABEL_WIDTH))], rows)
    return lines
