"""Bulk queries for the scheduler and the status report, which avoid decoding whole tasks."""

import json
from collections.abc import Collection
from typing import Any

from sqlalchemy import func, select

from crucible.domain.events import TaskState
from crucible.domain.task import QueueEntry, Task, TaskRow
from crucible.domain.usage import CostTotal
from crucible.store.database import Database
from crucible.store.events import events
from crucible.store.tasks import tasks
from crucible.store.usage import usage

_ENTRY_JSON_PATHS = (
    "$.spec.priority",
    "$.spec.lane",
    "$.spec.depends_on",
    "$.spec.allowed_paths",
    "$.in_place",
)


class TaskQueries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_entries(self, states: Collection[TaskState]) -> list[QueueEntry]:
        """Return the tasks that are in one of `states`, oldest first."""
        return self._select_entries(tasks.c.state.in_(states))

    def list_changed_entries(self, after_sequence: int) -> list[QueueEntry]:
        """Return the tasks that have an event after `after_sequence`, from any process."""
        return self._select_entries(
            tasks.c.id.in_(select(events.c.task_id).where(events.c.seq > after_sequence))
        )

    def list_latest_ids(
        self, states: Collection[TaskState], since: float, limit: int | None
    ) -> tuple[list[str], int]:
        """Return at most `limit` matching ids, most recently updated first, and the total count."""
        conditions = (tasks.c.state.in_(states), tasks.c.updated >= since)
        with self._database.read() as connection:
            ids = list(
                connection.scalars(select(tasks.c.id).where(*conditions).order_by(tasks.c.updated.desc()))
            )
        return ids[:limit], len(ids)

    def get_ids_by_key(self, prefix: str, changed_path: str | None = None) -> dict[str, str]:
        """Map each key with `prefix` to its task id, oldest first, optionally filtered by a changed path."""
        query = select(tasks.c.key, tasks.c.id).where(tasks.c.key.startswith(prefix, autoescape=True))
        if changed_path:
            files = func.json_extract(tasks.c.data, "$.change.files")
            query = query.where(func.instr(files, json.dumps(changed_path, ensure_ascii=False)) > 0)
        with self._database.read() as connection:
            return dict(connection.execute(query.order_by(tasks.c.number)).all())

    def list_sibling_rows(self, task: Task, max_distance: int) -> list[TaskRow]:
        """Return the other tasks of the same request, among the `max_distance` before and after `task`."""
        number = select(tasks.c.number).where(tasks.c.id == task.id).scalar_subquery()
        query = select(*(tasks.c[name] for name in TaskRow._fields)).where(
            tasks.c.number.between(number - max_distance, number + max_distance),
            tasks.c.id != task.id,
            tasks.c.state != "discarded",
            func.json_extract(tasks.c.data, "$.request_id") == task.request_id,
        )
        with self._database.read() as connection:
            return [*map(TaskRow._make, connection.execute(query.order_by(tasks.c.number)))]

    def count_states_by_epic(self) -> dict[str, dict[TaskState, int]]:
        query = select(tasks.c.epic, tasks.c.state, func.count()).where(tasks.c.epic.is_not(None))
        counts: dict[str, dict[TaskState, int]] = {}
        with self._database.read() as connection:
            for epic, state, count in connection.execute(query.group_by(tasks.c.epic, tasks.c.state)):
                counts.setdefault(epic, {})[state] = count
        return counts

    def get_epic_cost(self, epic: str) -> CostTotal:
        query = select(func.total(usage.c.cost), func.count() - func.count(usage.c.cost)).where(
            usage.c.task_id.in_(select(tasks.c.id).where(tasks.c.epic == epic))
        )
        with self._database.read() as connection:
            return CostTotal(*connection.execute(query).one())

    def _select_entries(self, condition: Any) -> list[QueueEntry]:
        columns = (tasks.c.number, tasks.c.id, tasks.c.title, tasks.c.state)
        query = select(*columns, func.json_extract(tasks.c.data, *_ENTRY_JSON_PATHS)).where(condition)
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(tasks.c.number)).all()
        # One json.loads call is faster than one per row.
        json_values = json.loads(f"[{','.join(row[4] for row in rows)}]")
        return [
            QueueEntry(
                *row[:4],
                priority or "normal",
                lane,
                tuple(depends_on or ()),
                tuple(allowed_paths or ()),
                bool(in_place),
            )
            for row, (priority, lane, depends_on, allowed_paths, in_place) in zip(
                rows, json_values, strict=True
            )
        ]
