"""The base class of the screens that a viewer displays, and their key actions."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from crucible.ui.render.lines import StyledLine
lazy from crucible.ui.widgets.viewer_app import ViewerApp

MIN_TWO_COLUMN_WIDTH = 110  # In a narrower window, a list is above its detail pane.


class KeyAction(NamedTuple):
    keys: str  # Space-separated prompt_toolkit key names. The footer shows the first.
    description: str
    handler: Callable[[], object]
    in_footer: bool = True


class Screen:
    title: str
    viewer: ViewerApp  # Set when the screen is pushed.

    def render_body(self, width: int, height: int) -> list[StyledLine]:
        raise NotImplementedError

    def get_key_actions(self) -> list[KeyAction]:
        """Return the currently available actions. If two bind the same key, the first has precedence."""
        return []

    def render_subtitle(self) -> StyledLine:
        return []

    def format_position(self) -> str:
        """Return the scroll position for the title bar."""
        return ""

    def handle_open(self) -> None:
        """Start any work that requires `self.viewer`."""

    def handle_escape(self) -> None:
        self.viewer.pop_screen()

    def request_close(self) -> None:
        self.viewer.pop_screen()

    def handle_task_events(self, task_ids: Collection[str | None]) -> None:
        """Update the screen after any process stored events for `task_ids`. None represents no task."""

    def poll_changes(self) -> bool:
        """Check state that changes without an event, such as a log file. Return whether it changed."""
        return False
