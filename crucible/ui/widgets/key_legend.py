"""Displays a screen's key actions in the footer and in the help screen that `?` opens."""

from collections.abc import Iterator, Sequence

from crucible.ui.render.lines import KEY, StyledLine, measure_line, render_key_hints
from crucible.ui.widgets.screen import KeyAction, Screen
from crucible.ui.widgets.scroll import ScrollView

_KEY_LABELS = {
    "escape": "Esc",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
}
_REQUIRED_HINT_COUNT = 2  # The last hints, for help and for closing, are displayed at any width.


def render_footer(actions: Sequence[KeyAction], width: int) -> StyledLine:
    hints = [(labels[0], action.description) for action, labels in _resolve_keys(actions) if action.in_footer]
    while len(hints) > _REQUIRED_HINT_COUNT and measure_line(render_key_hints(*hints)) > width:
        del hints[-_REQUIRED_HINT_COUNT - 1]
    return render_key_hints(*hints)


class KeyHelpScreen(Screen):
    title = "keys"

    def __init__(self, actions: Sequence[KeyAction]) -> None:
        rows = [
            [(KEY, f"{'  '.join(labels):14}"), ("", action.description)]
            for action, labels in _resolve_keys(actions)
        ]
        self._view = ScrollView.from_renderer(lambda _: rows)

    def render_body(self, width: int, height: int) -> list[StyledLine]:
        return self._view.render_lines(width, height)

    def get_key_actions(self) -> list[KeyAction]:
        return [KeyAction("?", "back", self.request_close, in_footer=False), *self._view.get_key_actions()]

    def format_position(self) -> str:
        return self._view.format_position()


def _resolve_keys(actions: Sequence[KeyAction]) -> Iterator[tuple[KeyAction, list[str]]]:
    """Yield each reachable action with the labels of its keys that no earlier action binds."""
    bound_keys: set[str] = set()
    for action in actions:
        if keys := [key for key in action.keys.split() if key not in bound_keys]:
            bound_keys.update(keys)
            yield action, [_format_key(key) for key in keys]


def _format_key(key: str) -> str:
    if key.startswith("c-"):
        return f"Ctrl+{key[2:].upper()}"
    return _KEY_LABELS.get(key) or (key.title() if len(key) > 1 else key)
