"""The project's persistent input history, which Up and Down navigate."""

import json
from contextlib import suppress
from pathlib import Path

from crucible.utils.redaction import redact

_MAX_ENTRIES, _MAX_SAVED_CHARACTERS = 500, 20_000


class InputHistory:
    def __init__(self, path: Path) -> None:
        self._path = path
        rows = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        if len(rows) > 2 * _MAX_ENTRIES:
            path.write_bytes(b"".join(rows[-_MAX_ENTRIES:]))
        self._entries: list[str] = []
        for row in rows[-_MAX_ENTRIES:]:
            with suppress(ValueError):  # A crash can leave a truncated line.
                self._entries.append(str(json.loads(row)))
        self._offset = 0  # The distance from the newest entry. 0 is the unsent text.
        self._unsent_text = ""

    def add_entry(self, text: str) -> None:
        """Append `text`.

        Text over `_MAX_SAVED_CHARACTERS` is not saved, and only the latest is kept in memory.
        """
        self._offset = 0
        if not text.strip() or self._entries[-1:] == [text]:
            return
        if len(text) > _MAX_SAVED_CHARACTERS:
            self._entries = [*(entry for entry in self._entries if len(entry) <= _MAX_SAVED_CHARACTERS), text]
        else:
            self._entries = [*self._entries[1 - _MAX_ENTRIES :], text]
            with self._path.open("a") as file:
                file.write(json.dumps(redact(text)) + "\n")

    def recall_entry(self, step: int, current_text: str) -> str:
        """Move `step` entries toward the oldest and return that entry. Offset 0 returns the unsent text."""
        if self._offset == 0:
            self._unsent_text = current_text
        self._offset = min(max(self._offset + step, 0), len(self._entries))
        return self._entries[-self._offset] if self._offset else self._unsent_text
