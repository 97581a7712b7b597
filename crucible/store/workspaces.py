"""The local executor's state for each task directory."""

from sqlalchemy import Column, Table, Text, delete, insert, select

from crucible.domain.serialization import decode_json, encode_json
from crucible.domain.workspace_state import WorkspaceState
from crucible.store.database import Database, metadata

workspaces = Table(
    "workspaces",
    metadata,
    Column("key", Text, primary_key=True),
    Column("data", Text, nullable=False),
)


class WorkspaceStore:
    def __init__(self, database: Database) -> None:
        self._db = database

    def find(self, key: str) -> WorkspaceState | None:
        with self._db.read() as db:
            data = db.scalar(select(workspaces.c.data).where(workspaces.c.key == key))
        return decode_json(WorkspaceState, data) if data else None

    def save(self, key: str, state: WorkspaceState) -> None:
        with self._db.write() as db:
            db.execute(insert(workspaces).prefix_with("OR REPLACE"), {"key": key, "data": encode_json(state)})

    def delete(self, key: str) -> None:
        with self._db.write() as db:
            db.execute(delete(workspaces).where(workspaces.c.key == key))
