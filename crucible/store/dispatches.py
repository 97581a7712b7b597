"""Stores one row per dispatch, inserted when the station starts and updated when it ends."""

import time

from sqlalchemy import Column, Float, Integer, Table, Text, insert, select, update

from crucible.domain.dispatch import DispatchRecord, DispatchState
from crucible.store.database import Database, metadata

dispatches = Table(
    "dispatches",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("task_id", Text, index=True),
    Column("session_id", Text, index=True),
    Column("station", Text, nullable=False),
    Column("backend", Text, nullable=False),
    Column("model", Text, nullable=False, default=""),
    Column("state", Text, nullable=False, default="running"),
    Column("conversation", Text),
    Column("summary", Text, nullable=False, default=""),
    Column("started", Float, nullable=False, default=time.time),
    Column("ended", Float),
)


class DispatchStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def start(self, task_id: str | None, session_id: str | None, station: str, backend: str) -> int:
        """Insert a running dispatch, and return its id."""
        values = {"task_id": task_id, "session_id": session_id, "station": station, "backend": backend}
        with self._database.write() as connection:
            return int(connection.execute(insert(dispatches).returning(dispatches.c.id), values).scalar_one())

    def finish(self, dispatch_id: int, state: DispatchState, **values: str | None) -> None:
        with self._database.write() as connection:
            statement = update(dispatches).where(dispatches.c.id == dispatch_id)
            connection.execute(statement, {"state": state, "ended": time.time(), **values})

    def is_running(self, dispatch_id: int) -> bool:
        query = select(dispatches.c.state).where(dispatches.c.id == dispatch_id)
        with self._database.read() as connection:
            return bool(connection.scalar(query) == "running")

    def list_for_task(self, task_id: str) -> list[DispatchRecord]:
        """Return the task's dispatches, oldest first."""
        query = select(dispatches).where(dispatches.c.task_id == task_id).order_by(dispatches.c.id)
        with self._database.read() as connection:
            return [DispatchRecord(*row) for row in connection.execute(query)]
