"""Fast inline rendering that leaves no stale rows. Only this module uses prompt_toolkit's private API."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from prompt_toolkit.application import Application, get_app
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.key_binding import KeyBindingsBase, merge_key_bindings
from prompt_toolkit.key_binding.bindings import basic, cpr, emacs, mouse
from prompt_toolkit.key_binding.key_processor import KeyProcessor
from prompt_toolkit.layout import BufferControl, Container, Dimension, UIContent, Window
from prompt_toolkit.layout.screen import _CHAR_CACHE, Char, Screen, Transparent, WritePosition
from prompt_toolkit.renderer import print_formatted_text

from crucible.ui.render.lines import StyledFragment, StyledLine, get_plain_text, measure_text
from crucible.ui.terminal.device import TerminalOutput

_BLANK_CELL = _CHAR_CACHE[" ", Transparent]
# The lines that `LiveRegion` wrote to each screen, by row index.
_LINES_BY_SCREEN: WeakKeyDictionary[Screen, dict[int, StyledLine]] = WeakKeyDictionary()


class InlineApplication(Application[None]):
    output: TerminalOutput

    def use_key_bindings(self, bindings: KeyBindingsBase) -> None:
        """Handle keys with `bindings`, then with the Emacs defaults.

        The default registry walks the layout and evaluates the Vi filters several times per key press.
        """
        defaults = [
            basic.load_basic_bindings(),
            emacs.load_emacs_bindings(),
            emacs.load_emacs_shift_selection_bindings(),
            mouse.load_mouse_bindings(),
            cpr.load_cpr_bindings(),
        ]
        self.key_processor = KeyProcessor(merge_key_bindings([*defaults, bindings]))

    def print_above(self, lines: list[StyledLine]) -> None:
        text = FormattedText(*(*line, ("", "\n")) for line in lines)
        with self.output.buffer_frame():
            if self.is_running:
                self._erase_live_region()
            print_formatted_text(self.output, text, self._merged_style, None, self.color_depth)
            self._redraw()

    def _erase_live_region(self) -> None:
        """Erase the live region, including the extra rows that the terminal created by rewrapping it."""
        screen, cursor = self.renderer.last_rendered_screen, self.renderer._cursor_pos
        columns = self.output.get_size().columns
        if (
            screen
            and self.renderer._last_size
            and columns < self.renderer._last_size.columns
            and self.output.can_reflow
        ):
            last_columns = [*(_get_last_column(screen, y) for y in range(cursor.y)), cursor.x]
            self.output.cursor_up(sum(column // columns for column in last_columns))
        self.output.write_raw("\r")
        self.renderer.erase()

    def _on_resize(self) -> None:
        if not self._running_in_terminal:
            self.print_above([])

    def _redraw(self, render_as_done: bool = False) -> None:
        # The final render is not buffered, because `buffer_frame` keeps bracketed paste enabled.
        with nullcontext() if render_as_done else self.output.buffer_frame():
            if self.renderer._last_size not in (None, self.output.get_size()):  # SIGWINCH is still pending.
                self._erase_live_region()
            super()._redraw(render_as_done)


def get_resize_handler(application: Application[Any]) -> Callable[[], None]:
    """Return the function that prompt_toolkit calls on SIGWINCH, which a session server does not receive."""
    return application._on_resize


class FrameCachedBufferControl(BufferControl):
    """Runs the input's processors once per frame, instead of once to measure it and once to draw it."""

    _cached_content: tuple[tuple[int, int], UIContent] | None = None

    def create_content(self, width: int, height: int, preview_search: bool = False) -> UIContent:
        cache_key = get_app().render_counter, width
        if not self._cached_content or self._cached_content[0] != cache_key:
            self._cached_content = cache_key, super().create_content(width, height, preview_search)
        return self._cached_content[1]


class UnstyledWindow(Window):
    """Skips the styling of every cell in the window's last row, which no theme uses."""

    def _apply_style(self, new_screen: Screen, write_position: WritePosition, parent_style: str) -> None:
        pass


class LiveRegion(Container):
    """The input window between lines that already fit the width. The owner sets the sizes before a frame.

    `HSplit` would measure the input several times per frame, and compare unchanged rows cell by cell.
    """

    def __init__(self, input_window: Window) -> None:
        self.input_window = input_window
        self.input_height = 1
        self.lines_above: list[StyledLine] = []
        self.lines_below: list[StyledLine] = []

    def reset(self) -> None:
        self.input_window.reset()

    def get_children(self) -> list[Container]:
        return [self.input_window]

    def preferred_width(self, max_available_width: int) -> Dimension:
        return Dimension()

    def preferred_height(self, width: int, max_available_height: int) -> Dimension:
        return Dimension.exact(len(self.lines_above) + self.input_height + len(self.lines_below))

    def write_to_screen(
        self, screen: Screen, mouse_handlers: Any, write_position: WritePosition, *_: Any, **__: Any
    ) -> None:
        input_y = len(self.lines_above)
        lines_below = enumerate(self.lines_below, input_y + self.input_height)
        _write_changed_rows(screen, dict([*enumerate(self.lines_above), *lines_below]))
        input_position = WritePosition(0, input_y, write_position.width, self.input_height)
        self.input_window.write_to_screen(screen, mouse_handlers, input_position, "", False, None)
        screen.height = write_position.height


def _write_changed_rows(screen: Screen, lines_by_row: dict[int, StyledLine]) -> None:
    """Omit the unchanged rows from `screen` and from the previous screen, which are diffed by cell."""
    previous_screen = get_app().renderer.last_rendered_screen
    previous_lines = _LINES_BY_SCREEN[previous_screen] if previous_screen else {}
    _LINES_BY_SCREEN[screen] = lines_by_row
    for y, line in lines_by_row.items():
        if previous_lines.get(y) != line:
            screen.data_buffer[y] = _build_row_cells(tuple(line))
    if previous_screen:
        for y, line in previous_lines.items():
            if lines_by_row.get(y) == line:
                previous_screen.data_buffer.pop(y, None)
            else:
                previous_screen.data_buffer[y] = _build_row_cells(tuple(line))


def _get_last_column(screen: Screen, y: int) -> int:
    if (line := _LINES_BY_SCREEN[screen].get(y)) is not None:
        return max(measure_text(get_plain_text(line).rstrip()) - 1, 0)
    return max((x for x, cell in screen.data_buffer[y].items() if cell.char != " "), default=0)


@lru_cache(maxsize=256)
def _build_row_cells(line: tuple[StyledFragment, ...]) -> defaultdict[int, Char]:
    row: defaultdict[int, Char] = defaultdict(lambda: _BLANK_CELL)
    previous_x = x = 0
    for style, text in line:
        for character in text:
            cell = _CHAR_CACHE[character, style]
            if cell.width:
                row[x], previous_x, x = cell, x, x + cell.width
            elif row:
                row[previous_x] = _CHAR_CACHE[row[previous_x].char + character, style]
    return row
