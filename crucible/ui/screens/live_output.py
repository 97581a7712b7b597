"""Tails the log files of a task's running stations and checks."""

import os

from crucible.ui.render.lines import ACCENT, MUTED, StyledLine, add_gutter, fold_line, sanitize_text
lazy from crucible.engine.client import EngineClient

_TAIL_BYTES = 16_000


class LiveOutput:
    def __init__(self, client: EngineClient, task_id: str) -> None:
        self._queries, self._task_id = client.queries, task_id
        self._tails: dict[str, str] = {}  # By artifact name.
        self.reload_task_state()

    def reload_task_state(self) -> None:
        """Query which stations are running. Call this after each event of the task."""
        self._is_running = self._queries.get_task(self._task_id).state == "running"
        dispatches = self._queries.list_dispatches(self._task_id)
        self._running_stations = [dispatch.station for dispatch in dispatches if dispatch.state == "running"]
        self.poll_logs()

    def poll_logs(self) -> bool:
        """Read the active logs again, and return whether the output has changed."""
        previous_tails = self._tails
        self._tails = {name: self._read_tail(name) for name in self._list_active_logs()}
        return self._tails != previous_tails

    def render_lines(self, width: int, max_rows: int) -> list[StyledLine]:
        """Render the end of each log, dividing `max_rows` equally between the logs."""
        lines: list[StyledLine] = []
        for name, text in self._tails.items():
            row_count = max(max_rows // len(self._tails) - 1, 1)
            last_lines = [line for line in sanitize_text(text).split("\n") if line.strip()][-row_count:]
            rows = [*fold_line([("", f"  {line}")], width - 2) for line in last_lines or ["…"]]
            lines += add_gutter(ACCENT, [[("bold", "LIVE    "), (MUTED, name)], *rows[-row_count:]])
        return lines

    def _list_active_logs(self) -> list[str]:
        """Return each running station's latest log, or else the newest log, which is a running check's."""
        if not self._is_running:
            return []
        log_names = [
            name for name in self._queries.list_artifact_names(self._task_id) if name.endswith(".log")
        ]
        latest_by_station = {name.partition("-")[2].removesuffix(".log"): name for name in log_names}
        station_logs = [
            latest_by_station[name] for name in self._running_stations if name in latest_by_station
        ]
        return station_logs or log_names[-1:]

    def _read_tail(self, name: str) -> str:
        with self._queries.get_artifact_path(self._task_id, name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
