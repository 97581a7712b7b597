from hypothesis import given
from hypothesis import strategies as st

from crucible.ui.render.lines import get_plain_text
from crucible.ui.render.source_text import HighlightedSource
from crucible.ui.widgets.scroll import UNLIMITED_ROWS, CursorScrollView, ScrollView

BLOCK_SIZES = st.lists(st.integers(0, 6), max_size=12)
ROW_OFFSETS = st.lists(st.integers(-9, 9) | st.sampled_from([UNLIMITED_ROWS, -UNLIMITED_ROWS]), max_size=8)


def build_view(view_class, block_sizes):
    """Return a view and the text of all its rows."""
    blocks = [[[("", f"{block}.{row}")] for row in range(size)] for block, size in enumerate(block_sizes)]
    view = view_class(len(blocks), lambda index, _: blocks[index])
    return view, [get_plain_text(row) for block in blocks for row in block]


@given(BLOCK_SIZES, ROW_OFFSETS, st.integers(1, 8))
def test_viewport_equals_slice_of_all_rows(block_sizes, row_offsets, height):
    view, rows = build_view(ScrollView, block_sizes)
    top_index = 0
    for offset in [0, *row_offsets]:
        view.move_by(offset)
        top_index = max(min(top_index + offset, len(rows) - height), 0)
        assert [get_plain_text(row) for row in view.render_lines(40, height)] == rows[
            top_index : top_index + height
        ]


@given(BLOCK_SIZES.filter(any), ROW_OFFSETS, st.integers(1, 8))
def test_cursor_moves_by_rows_and_stays_visible(block_sizes, row_offsets, height):
    view, rows = build_view(CursorScrollView, block_sizes)
    cursor_index = 0
    for offset in [0, *row_offsets]:
        view.move_by(offset)
        cursor_index = max(min(cursor_index + offset, len(rows) - 1), 0)
        visible_rows = [get_plain_text(row) for row in view.render_lines(40, height)]
        assert f"› {rows[cursor_index]}" in visible_rows
        assert len(visible_rows) == min(height, len(rows))


def test_only_visible_blocks_are_rendered():
    rendered_indexes = []
    view = ScrollView(10**9, lambda index, _: rendered_indexes.append(index) or [[("", str(index))]])
    view.move_by(UNLIMITED_ROWS)
    assert get_plain_text(view.render_lines(80, 20)[-1]) == "999999999"
    assert len(rendered_indexes) < 50


def test_highlighting_chunks_do_not_split_docstrings():
    function_lines = ["def f():", '    """One.', "", "    Two.", '    """', "", ""]
    source = HighlightedSource(function_lines * 300, "a.py")
    for index in range(2100):
        assert get_plain_text(source.get_line(index)) == function_lines[index % 7]
        if index % 7 == 0:
            assert source.get_line(index)[0] == ("class:syntax-keyword", "def")
