"""Lists the project's files in the background, for `@` completion and the image picker."""

import asyncio
import time
from pathlib import Path

from crucible.git.files import open_git
from crucible.ui.chat.menu import CompletionItem
lazy from crucible.ui.chat.controller import ChatController

_CACHE_TTL_SECONDS = 10


class ProjectFileCache:
    def __init__(self, chat: ChatController) -> None:
        self._chat = chat
        self._items: list[CompletionItem] = []
        self._listed_at = -float("inf")

    def get_items(self) -> list[CompletionItem]:
        """Return the cached items.

        If they have expired, reload them in the background and refresh the menu.
        """
        if time.monotonic() - self._listed_at > _CACHE_TTL_SECONDS:
            self._listed_at = time.monotonic()
            self._chat.run_action(self._refresh_menu)
        return self._items

    async def load_items(self) -> list[CompletionItem]:
        self._items = await asyncio.to_thread(_list_project_files, self._chat.client.project.root)
        return self._items

    async def _refresh_menu(self) -> None:
        previous_items, editor = self._items, self._chat.editor
        if (
            await self.load_items() != previous_items
            and editor.current_word.startswith("@")
            and not editor.is_picker_open
        ):
            editor.update_menu()


def _list_project_files(root: Path) -> list[CompletionItem]:
    with open_git(root) as git:
        paths = set(git.read_fields("ls-files", "-z", "--cached", "--others", "--exclude-standard"))
    return [CompletionItem(path) for path in sorted(paths, key=lambda path: (path.count("/"), path))]
