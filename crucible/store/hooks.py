"""Stores the git hooks' check results, which belong to no task, and each hook bypass."""

from sqlalchemy import Column, Float, Integer, Table, Text, insert, select

from crucible.domain.evidence import Evidence
from crucible.domain.hook_bypass import HookBypass
from crucible.domain.serialization import decode_json, encode_json
from crucible.store.database import Database, metadata

hook_results = Table(
    "hook_results",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("tree", Text, nullable=False, index=True),
    Column("data", Text, nullable=False),
)
bypasses = Table(
    "bypasses",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Float, nullable=False),
    Column("hook", Text, nullable=False),
    Column("subject", Text, nullable=False),  # The branch that was committed to, or the ref that was pushed.
    Column("tree", Text, nullable=False),
    Column("who", Text, nullable=False),
    Column("reason", Text, nullable=False),
)


class HookStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_result(self, result: Evidence) -> None:
        with self._database.write() as connection:
            connection.execute(insert(hook_results), {"tree": result.tree, "data": encode_json(result)})

    def list_results(self, tree: str) -> list[Evidence]:
        """Return the check results for `tree`, oldest first."""
        query = select(hook_results.c.data).where(hook_results.c.tree == tree).order_by(hook_results.c.id)
        with self._database.read() as connection:
            return [decode_json(Evidence, data) for data in connection.scalars(query)]

    def add_bypass(self, bypass: HookBypass) -> None:
        with self._database.write() as connection:
            connection.execute(insert(bypasses), bypass._asdict())

    def list_bypasses(self, last: int | None = None) -> list[HookBypass]:
        """Return the `last` bypasses, or all of them, newest first."""
        query = select(*(bypasses.c[name] for name in HookBypass._fields)).order_by(bypasses.c.id.desc())
        with self._database.read() as connection:
            return [HookBypass._make(row) for row in connection.execute(query.limit(last))]
