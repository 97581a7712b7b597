"""A screen with a header and a list of numbered options."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from crucible.ui.render.lines import KEY, MUTED, StyledLine, wrap_line
from crucible.ui.widgets.list_screen import SelectionList
from crucible.ui.widgets.screen import KeyAction, Screen
from crucible.ui.widgets.scroll import build_navigation_actions

_MAX_WIDTH = 110
_MAX_NUMBERED_OPTIONS = 9


class MenuOption(NamedTuple):
    label: str
    description: str
    handler: Callable[[], object]
    help_text: str = ""  # Displayed while the option is selected.


class MenuScreen(Screen):
    def __init__(self) -> None:
        self.options: Sequence[MenuOption] = ()
        self._list = SelectionList()

    def render_header(self, width: int) -> list[StyledLine]:
        raise NotImplementedError

    def render_body(self, width: int, height: int) -> list[StyledLine]:
        """Render the menu. If `height` is too small, drop the help text first, then the header's top."""
        width, label_width = min(width, _MAX_WIDTH), max(len(option.label) for option in self.options)

        def render_row(index: int, _width: int) -> StyledLine:
            option = self.options[index]
            number = f"{index + 1} " if index < _MAX_NUMBERED_OPTIONS else "  "
            return [(KEY, number), ("", f"{option.label:{label_width}}  "), (MUTED, option.description)]

        header = self.render_header(width)
        list_height = max(height - len(header), min(height, 5))
        rows = self._list.render_lines(len(self.options), render_row, width, list_height)
        help_lines = wrap_line([(MUTED, self.options[self._list.selected_index].help_text)], width)
        return [*[*header, *rows][-height:], [], *help_lines]

    def get_key_actions(self) -> list[KeyAction]:
        number_actions = (
            KeyAction(str(index + 1), option.label, partial(self._activate_option, index), in_footer=False)
            for index, option in enumerate(self.options[:_MAX_NUMBERED_OPTIONS])
        )
        return [
            KeyAction("enter", "select", lambda: self._activate_option(self._list.selected_index)),
            *number_actions,
            *build_navigation_actions(self._move_selection, self._list.height),
        ]

    def _activate_option(self, index: int) -> None:
        self._list.selected_index = index
        self.options[index].handler()

    def _move_selection(self, row_offset: int) -> None:
        self._list.move_selection(row_offset, len(self.options))
