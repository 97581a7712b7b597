"""Stores the token usage and cost of each dispatch and model call."""

import sqlite3
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from sqlalchemy import Column, Float, Integer, Select, Table, Text, delete, func, insert, select
from sqlalchemy.dialects import sqlite

from crucible.config.paths import list_git_data_dirs
from crucible.domain.attempt_summary import get_attempt_key_prefix
from crucible.domain.usage import CostTotal, Usage
from crucible.store.database import Database, metadata
from crucible.store.database_file import DATABASE_FILE_NAME, translate_errors
from crucible.store.tasks import tasks

usage = Table(
    "usage",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Float, nullable=False, default=time.time, index=True),
    Column("session_id", Text, index=True),
    Column("task_id", Text, index=True),
    Column("station", Text),  # Null for the supervisor's own calls.
    Column("model", Text, nullable=False),
    Column("input", Integer, nullable=False),
    Column("output", Integer, nullable=False),
    Column("cached", Integer, nullable=False),
    Column("cost", Float),
    Column("seconds", Float, nullable=False),
)

# What each unfinished dispatch has cost so far. A killed dispatch keeps its row, because it has no usage.
running_costs = Table(
    "running_costs",
    metadata,
    Column("dispatch_id", Integer, primary_key=True),
    Column("time", Float, nullable=False, default=time.time),
    Column("cost", Float, nullable=False),
)


class UsageStore:
    def __init__(self, database: Database, checkout: Path) -> None:
        self._database = database
        self._checkout = checkout

    def add(
        self,
        call_usage: Usage,
        *,
        model: str,
        seconds: float,
        session_id: str | None = None,
        task_id: str | None = None,
        station: str | None = None,
    ) -> None:
        attribution = {"session_id": session_id, "task_id": task_id, "station": station}
        with self._database.write() as connection:
            connection.execute(
                insert(usage), {**asdict(call_usage), **attribution, "model": model, "seconds": seconds}
            )

    def get_cost(
        self, *, session_id: str | None = None, task_id: str | None = None, since: float = 0
    ) -> CostTotal:
        """Return the total cost of the rows that match all of the filters. A task includes its attempts."""
        query = select(func.total(usage.c.cost), func.count() - func.count(usage.c.cost))
        if session_id:
            query = query.where(usage.c.session_id == session_id)
        if task_id:
            prefix = get_attempt_key_prefix(task_id)
            attempt_ids = select(tasks.c.id).where(tasks.c.key.between(prefix, f"{prefix}~"))
            query = query.where((usage.c.task_id == task_id) | usage.c.task_id.in_(attempt_ids))
        if since:
            query = query.where(usage.c.time >= since)
        with self._database.read() as connection:
            return CostTotal(*connection.execute(query.select_from(usage)).one())

    def save_running_cost(self, dispatch_id: int, cost_usd: float) -> None:
        with self._database.write() as connection:
            statement = insert(running_costs).prefix_with("OR REPLACE")
            connection.execute(statement, {"dispatch_id": dispatch_id, "cost": cost_usd})

    def delete_running_cost(self, dispatch_id: int) -> None:
        with self._database.write() as connection:
            connection.execute(delete(running_costs).where(running_costs.c.dispatch_id == dispatch_id))

    def get_project_cost(self, since: float, excluded_dispatch_id: int | None = None) -> float:
        """Return the cost of every process in any checkout, including running dispatches."""
        with self._database.read() as connection:
            cost_usd = connection.scalar(_select_total_cost(since, excluded_dispatch_id)) or 0.0
        paths = {directory / DATABASE_FILE_NAME for directory in list_git_data_dirs(self._checkout)}
        other_paths = filter(Path.is_file, paths - {self._database.path.resolve()})
        return cost_usd + sum(_read_total_cost(path, since) for path in other_paths)


def _select_total_cost(since: float, excluded_dispatch_id: int | None = None) -> Select[float]:
    """Use one statement, so that a dispatch that finishes concurrently counts exactly once."""
    finished = select(func.total(usage.c.cost)).where(usage.c.time >= since)
    running = select(func.total(running_costs.c.cost)).where(
        running_costs.c.time >= since, running_costs.c.dispatch_id.is_distinct_from(excluded_dispatch_id)
    )
    return select(finished.scalar_subquery() + running.scalar_subquery())


def _read_total_cost(database_path: Path, since: float) -> float:
    """Read another checkout's database, without migrating it."""
    statement = _select_total_cost(since).compile(dialect=sqlite.dialect(paramstyle="named"))
    with translate_errors(database_path), closing(sqlite3.connect(database_path, timeout=60)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'running_costs'").fetchone():
            return 0  # Its first process is still creating the tables.
        return float(connection.execute(str(statement), statement.params).fetchone()[0])
