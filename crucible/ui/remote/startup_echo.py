"""The client's echo of the keys that are typed while the server loads. The server receives them too."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|O?.)?")
_CTRL_C, _CTRL_U, _BACKSPACES = "\x03", "\x15", "\x7f\b"


class StartupEcho:
    def __init__(self) -> None:
        self.is_quit_requested = False
        self._submitted_text = ""
        self._draft = ""

    def handle_input(self, text: str) -> None:
        for character in _ESCAPE_SEQUENCE.sub("", text):
            if character in "\r\n":
                self._submitted_text, self._draft = f"{self._submitted_text}{self._draft} ⏎ ", ""
            elif character in _BACKSPACES:
                self._draft = self._draft[:-1]
            elif character in (_CTRL_C, _CTRL_U):
                self.is_quit_requested |= character == _CTRL_C and not self._draft
                self._draft = ""
            elif character.isprintable():
                self._draft += character

    def render_row(self, columns: int) -> str:
        """Return the output that redraws the input row. Wrapping is off, so that one erase removes it."""
        text = (self._submitted_text + self._draft)[-max(columns - 3, 1) :]
        placeholder = "" if text else "Starting…\r\x1b[2C"
        return f"\r\x1b[K\x1b[?7l❯ {text}{placeholder}\x1b[?7h"
