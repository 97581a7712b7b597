"""Make evidence outcomes explicit, structure status reasons, and move worktree state to its own table.

Events are hashed as text, so their data is never rewritten. This file imports nothing from Crucible,
because it must keep producing the format of revision 0002.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

type _JsonObject = dict[str, Any]

_COLUMN_RENAMES = (("history", "said", "operator_text"), ("mcp_servers", "offer", "capabilities"))
_TASK_KEY_RENAMES = {
    "work": "change",
    "words": "operator_request",
    "advances": "auto_advance",
    "called": "requested_station",
    "called_with": "requested_brief",
    "attempts": "delivery_attempts",
    "delivered": "delivery",
}
_CHANGE_KEY_RENAMES = {
    "old_tests": "old_tests_tree",
    "new_tests": "new_tests_tree",
    "uncommitted": "uncommitted_paths",
    "checks": "pinned_checks",
}
_OPEN_STATES = ("queued", "running", "waiting", "stuck")
_PULL_REQUEST_CLOSED_MESSAGE = "Its pull request was closed without a merge."
_TRAILING_COMMAND_PATTERN = re.compile(
    r"(?:^|\s)Run: crucible (?:work|task (?P<name>retry|ship) (?P<task_id>\S+))\Z"
)


def upgrade() -> None:
    op.create_table(
        "workspaces",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("data", sa.Text(), nullable=False),
    )
    op.create_table(
        "running_costs",
        sa.Column("dispatch_id", sa.Integer(), primary_key=True),
        sa.Column("time", sa.Float(), nullable=False),
        sa.Column("cost", sa.Float(), nullable=False),
    )
    # SQLite can add AUTOINCREMENT only by copying the table.
    with op.batch_alter_table(
        "events", recreate="always", table_kwargs={"sqlite_autoincrement": True}
    ) as batch:
        batch.add_column(sa.Column("origin", sa.Text()))
    for table, old_name, new_name in _COLUMN_RENAMES:
        op.execute(f"ALTER TABLE {table} RENAME COLUMN {old_name} TO {new_name}")
    # Revision 0001 omitted the outcome "passed", which was the default.
    for table in ("evidence", "hook_results"):
        op.execute(f"UPDATE {table} SET data = json_insert(data, '$.outcome', 'passed')")
    _update_json_column("gates", "question", _upgrade_question)
    _update_json_column("tasks", "data", _upgrade_task)


def _update_json_column(table: str, column: str, modify: Callable[[_JsonObject], None]) -> None:
    connection = op.get_bind()
    for row_id, text in connection.exec_driver_sql(f"SELECT rowid, {column} FROM {table}").all():
        value = json.loads(text)
        modify(value)
        connection.exec_driver_sql(
            f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (_encode(value), row_id)
        )


def _upgrade_question(question: _JsonObject) -> None:
    for evidence in question.get("facts", {}).get("evidence", ()):
        evidence.setdefault("outcome", "passed")


def _upgrade_task(task: _JsonObject) -> None:
    _rename_keys(task, _TASK_KEY_RENAMES)
    if reason := task.pop("reason", ""):
        task["status_reason"] = _parse_status_reason(reason, task)
    if change := task.get("change"):
        _rename_keys(change, _CHANGE_KEY_RENAMES)
        workspace = _pop_workspace_state(change)
        if task.get("state", "queued") in _OPEN_STATES or task.get("in_place"):
            key = f"{task['id']}-{int(task['created'] * 1e6) % 16**6:06x}"  # Task.unique_name
            op.get_bind().exec_driver_sql("INSERT INTO workspaces VALUES (?, ?)", (key, _encode(workspace)))


def _parse_status_reason(text: str, task: _JsonObject) -> _JsonObject:
    if text.startswith(_PULL_REQUEST_CLOSED_MESSAGE):
        actions = [
            {"name": "ship", "task_id": task["id"], "purpose": "To open another"},
            {"name": "discard", "task_id": task["id"], "purpose": "To discard the task"},
        ]
        return {"code": "pull_request_closed", "message": _PULL_REQUEST_CLOSED_MESSAGE, "actions": actions}
    code = "canceled" if task.get("state") == "waiting" and task.get("canceled") else "unspecified"
    if command := _TRAILING_COMMAND_PATTERN.search(text):
        action = command.groupdict() if command["name"] else {"name": "continue"}
        return {"code": code, "message": text[: command.start()], "actions": [action]}
    return {"code": code, "message": text}


def _pop_workspace_state(change: _JsonObject) -> _JsonObject:
    is_set_up, setup_fingerprint = change.pop("ready", False), change.pop("recipe", [])
    return {
        "directory": change["directory"],
        "input_snapshot": change["snapshot"],
        "provided_paths": change.pop("provided", []),
        "generated_digests": change.pop("generated", {}),
        "setup_fingerprint": setup_fingerprint if is_set_up else None,
        "pending_operation": change.pop("guard", ""),
    }


def _rename_keys(value: _JsonObject, renames: dict[str, str]) -> None:
    for old_key, new_key in renames.items():
        if old_key in value:
            value[new_key] = value.pop(old_key)


def _encode(value: _JsonObject) -> str:
    """Encode as pydantic does, without escaping non-ASCII text, because queries search it by substring."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
