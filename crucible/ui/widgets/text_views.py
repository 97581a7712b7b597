"""Scroll views for file contents."""

from crucible.ui.render.lines import FAINT, MUTED, StyledLine, fold_line, prefix_lines, wrap_line
from crucible.ui.render.source_text import HighlightedSource
from crucible.ui.widgets.scroll import ScrollView

MAX_PREVIEW_BYTES = 20_000_000


def build_source_view(text: str, language: str) -> ScrollView:
    """Return a view of `text` with syntax highlighting and line numbers."""
    if not text:
        return build_placeholder_view("The file is empty.")
    lines = text.removesuffix("\n").split("\n")
    source, number_width = HighlightedSource(lines, language), len(str(len(lines)))

    def render_line(index: int, width: int) -> list[StyledLine]:
        rows = fold_line(source.get_line(index), width - number_width - 1)
        return prefix_lines([(FAINT, f"{index + 1:>{number_width}} ")], rows)

    return ScrollView(len(lines), render_line)


def build_placeholder_view(message: str, style: str = MUTED) -> ScrollView:
    return ScrollView.from_renderer(lambda width: wrap_line([(style, message)], width))
