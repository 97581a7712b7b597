"""The artifacts screen: briefs, reports, verdicts and logs. The selected log is tailed."""

import asyncio
import time
from collections.abc import Collection
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from crucible.errors import RefusedError
from crucible.ui.render.lines import FAINT, MUTED, StyledLine, join_parts, truncate_line
from crucible.ui.render.markdown import render_markdown
from crucible.ui.widgets.list_screen import ListDetailScreen
from crucible.ui.widgets.screen import KeyAction
from crucible.ui.widgets.scroll import ScrollView
from crucible.ui.widgets.text_views import MAX_PREVIEW_BYTES, build_source_view
from crucible.utils.text import format_count
lazy from crucible.engine.client import EngineClient

_INITIAL_TASK_COUNT = 50  # The newest tasks, whose artifacts are listed before the first render.
_TASK_BATCH_SIZE = 500  # Older tasks are listed in batches, because a thread cannot be canceled.
_MAX_MARKDOWN_CHARACTERS = 30_000  # Longer Markdown is shown as source, which is rendered incrementally.


class ArtifactItem(NamedTuple):
    task_id: str | None  # None for a dispatch that ran on the checkout.
    name: str


class ArtifactsScreen(ListDetailScreen[ArtifactItem]):
    title = "artifacts"
    empty_message = "No station or check has produced an artifact yet."
    list_width = 44

    def __init__(self, client: EngineClient, task_id: str | None) -> None:
        super().__init__()
        self._client = client
        self._task_id = task_id and client.queries.get_task(task_id).id
        self._is_source_mode = False
        self._displayed_file: tuple[Path, int] | None = None  # The path, and its size when it was read.
        self._names_by_task: dict[str | None, list[str]] = {}
        if self._task_id:
            self._reload_names([self._task_id])
        else:
            newest_rows = reversed(client.queries.list_task_rows(last=_INITIAL_TASK_COUNT))
            self._reload_names([*(row.id for row in newest_rows), None])

    def handle_open(self) -> None:
        if len(self._names_by_task) > _INITIAL_TASK_COUNT:
            self.viewer.start_background_task(self._load_older_names())

    def handle_task_events(self, task_ids: Collection[str | None]) -> None:
        if not self._task_id:  # Move the updated tasks to the top of the list.
            self._names_by_task = {task_id: [] for task_id in task_ids} | self._names_by_task
        self._reload_names([task_id for task_id in task_ids if task_id in self._names_by_task])

    def poll_changes(self) -> bool:
        if self._displayed_file is None:
            return False
        path, displayed_size = self._displayed_file
        if not path.exists() or path.stat().st_size == displayed_size:
            return False
        self.refresh_detail()
        return True

    def render_subtitle(self) -> StyledLine:
        total = [("", format_count(len(self.items), "artifact"))]
        return join_parts([[("bold", self._task_id or "")], total, self.render_query()])

    def get_search_text(self, item: ArtifactItem) -> str:
        return f"{item.task_id or 'checkout'} {item.name}"

    def render_row(self, item: ArtifactItem, width: int) -> StyledLine:
        number, _, name = item.name.partition("-")
        task_column = "" if self._task_id else f"{item.task_id or 'checkout':8} "
        return [(MUTED, task_column), (FAINT, f"{number} "), ("", name)]

    def get_item_actions(self, item: ArtifactItem) -> list[KeyAction]:
        actions = [
            KeyAction("c y", "copy", lambda: self.viewer.copy_text(_read_artifact(self._get_path(item)))),
            KeyAction("C", "copy path", lambda: self.viewer.copy_text(str(self._get_path(item)))),
        ]
        if item.name.endswith(".md"):
            description = "rendered" if self._is_source_mode else "source"
            actions.append(KeyAction("v", description, self._toggle_source_mode))
        return actions

    def build_detail(self, item: ArtifactItem) -> ScrollView:
        self._displayed_file = None
        path = self._get_path(item)
        stat, text = path.stat(), _read_artifact(path)
        self._displayed_file = path, stat.st_size
        is_log = path.suffix == ".log"
        if path.suffix == ".md" and not self._is_source_mode and 0 < len(text) <= _MAX_MARKDOWN_CHARACTERS:
            view = ScrollView.from_renderer(lambda width: render_markdown(text, width))
        else:
            view = build_source_view(text, "" if is_log else path.name)
        view.is_following = is_log
        modified_time = time.strftime("%d %b %H:%M:%S", time.localtime(stat.st_mtime))
        header = join_parts(
            [[("bold", item.name)], [(MUTED, format_count(stat.st_size, "byte"))], [(MUTED, modified_time)]]
        )
        return view.with_header(lambda width: [truncate_line(header, width), []])

    def _get_path(self, item: ArtifactItem) -> Path:
        return self._client.queries.get_artifact_path(item.task_id, item.name)

    def _toggle_source_mode(self) -> None:
        self._is_source_mode = not self._is_source_mode
        self.refresh_detail()

    def _list_names(self, task_ids: Collection[str | None]) -> dict[str | None, list[str]]:
        return {task_id: self._client.queries.list_artifact_names(task_id) for task_id in task_ids}

    def _reload_names(self, task_ids: Collection[str | None]) -> None:
        self._names_by_task |= self._list_names(task_ids)
        self._update_items()

    def _update_items(self) -> None:
        self.set_items(
            [
                ArtifactItem(task_id, name)
                for task_id, names in self._names_by_task.items()
                for name in reversed(names)
            ]
        )

    async def _load_older_names(self) -> None:
        rows = await asyncio.to_thread(self._client.queries.list_task_rows)
        older_task_ids = [row.id for row in reversed(rows) if row.id not in self._names_by_task]
        for batch in batched(older_task_ids, _TASK_BATCH_SIZE, strict=False):
            for task_id, names in (await asyncio.to_thread(self._list_names, batch)).items():
                self._names_by_task.setdefault(task_id, names)
        self._update_items()


def _read_artifact(path: Path) -> str:
    if path.stat().st_size > MAX_PREVIEW_BYTES:
        raise RefusedError(
            f"The artifact exceeds the preview limit of {MAX_PREVIEW_BYTES:,} bytes.",
            f"Open the file with another program: {path}",
        )
    return path.read_text("utf-8", errors="replace")
