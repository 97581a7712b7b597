"""The unsent text in the input. A long paste is displayed as a placeholder until it is submitted."""

import re
import time
from collections.abc import Callable

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document

from crucible.utils.text import format_count, strip_control_characters

_MAX_EDITABLE_CHARACTERS = 20_000  # A longer buffer makes every key press lag.
_MAX_INLINE_PASTE_LINES, _MAX_INLINE_PASTE_CHARACTERS = 15, 1000
_PLACEHOLDER_PATTERN = re.compile(r"\[paste \d+: [\d,]+ \w+\]")


class InputDraft:
    def __init__(self) -> None:
        self.buffer = Buffer(multiline=True, on_text_changed=self._handle_text_change, tempfile_suffix=".md")
        self.started_at: float | None = None  # When the draft became non-empty.
        self.has_pasted_text = False  # Also set for text that was recalled from the history.
        self._pastes: dict[str, str] = {}

    @property
    def text(self) -> str:
        return self.buffer.text

    @property
    def expanded_text(self) -> str:
        """The text with each paste placeholder replaced by its content."""
        return _PLACEHOLDER_PATTERN.sub(lambda match: self._pastes.get(match[0], match[0]), self.text)

    def paste_text(self, text: str) -> None:
        text = strip_control_characters(text.replace("\r\n", "\n").replace("\r", "\n"))
        is_long = len(text.splitlines()) > _MAX_INLINE_PASTE_LINES or len(text) > _MAX_INLINE_PASTE_CHARACTERS
        self.buffer.insert_text(self._store_paste(text) if is_long else text, fire_event=False)
        self.has_pasted_text = True

    def set_text(self, text: str) -> None:
        self.buffer.document = Document(
            self._store_paste(text) if len(text) > _MAX_EDITABLE_CHARACTERS else text
        )
        self.has_pasted_text = bool(text)

    def pop_text(self) -> str:
        """Clear the draft and return its expanded text."""
        text = self.expanded_text
        self.buffer.reset()
        self.started_at, self.has_pasted_text, self._pastes = None, False, {}
        return text

    def stash_text(self) -> Callable[[], None]:
        """Clear the draft, and return a function that restores it with its start time and paste flag."""
        saved_state = self.buffer.document, self.started_at, self.has_pasted_text
        self.set_text("")

        def restore_text() -> None:
            self.buffer.document, self.started_at, self.has_pasted_text = saved_state

        return restore_text

    def _store_paste(self, text: str) -> str:
        """Store `text` and return the placeholder that represents it."""
        line_count = len(text.splitlines())
        size = format_count(line_count, "line") if line_count > 1 else format_count(len(text), "character")
        placeholder = f"[paste {len(self._pastes) + 1}: {size}]"
        self._pastes[placeholder] = text
        return placeholder

    def _handle_text_change(self, _: Buffer) -> None:
        if not self.text:
            self.started_at, self.has_pasted_text = None, False
        elif self.started_at is None:
            self.started_at = time.monotonic()
