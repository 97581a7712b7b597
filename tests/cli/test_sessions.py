import json

import pytest
from sqlalchemy import event

from crucible.domain.events import Notice, OperatorMessage, SupervisorMessage, TaskChanged
from crucible.domain.usage import Usage
from crucible.store.stats import get_session_costs
from tests.cli.invocation import invoke_cli, invoke_cli_json


@pytest.fixture
def populated_store(store):
    for session_id, title in (("aa11", "Dates"), ("aa22", "Colours")):
        store.sessions.add(session_id, title, "mock/big")
        store.events.append(OperatorMessage(f"Fix the {title.lower()}."), session_id)
        store.events.append(TaskChanged(title, "shipped", task_id=f"T-{title}"), session_id)
        store.events.append(SupervisorMessage("Done\x1b[2J."), session_id)
        store.usage.add(Usage(100, 10, cost=0.5), model="mock/big", seconds=1, session_id=session_id)
    store.sessions.add_operator_message("aa11", "Fix the dates.")
    store.sessions.append_message("aa11", "{}", operator_text="Fix the dates.")
    return store


def test_list_orders_by_activity_and_shows_renamed_title(environment, populated_store):
    assert invoke_cli("sessions", "rename", "aa2", "New", "colours").exit_code == 0
    rows = [(row["id"], row["title"], row["messages"], row["cost"]) for row in invoke_cli_json("sessions")]
    assert rows == [("aa11", "Dates", 1, 0.5), ("aa22", "New colours", 0, 0.5)]
    assert invoke_cli("sessions", "--json", "list").stdout.startswith("[{")
    assert "$0.50  Dates" in invoke_cli("sessions", "list").stdout


def test_delete_removes_conversation_and_preserves_task_events(environment, populated_store):
    for session_id in ("aa11", "aa22"):
        populated_store.mcp.start_call("notes", "read", {}, session_id, None)
    ambiguous = invoke_cli("sessions", "delete", "aa11", "aa")
    assert ambiguous.exit_code == 2 and "Several sessions" in ambiguous.stderr
    assert invoke_cli("sessions", "delete", "aa11").stdout == "Deleted aa11: Dates\n"
    assert [row.id for row in populated_store.sessions.list_recent()] == ["aa22"]
    assert populated_store.sessions.list_messages("aa11") == []
    assert [stored.event.type for stored in populated_store.events.list_for_session("aa11")] == ["task"]
    assert [call.session_id for call in populated_store.mcp.list_calls()] == ["aa22"]


def test_export_writes_markdown_or_json_events(environment, populated_store):
    invoke_cli("sessions", "export", "aa11", "-o", "out.md")
    text = (environment.repo / "out.md").read_text()
    assert text.startswith("# Dates\n") and text.endswith("## Supervisor\n\nDone.\n")
    assert "## Operator\n\nFix the dates.\n\n- T-Dates" in text and "colours" not in text
    exported = json.loads(invoke_cli("sessions", "export", "aa11", "--json").stdout)
    assert [item["type"] for item in exported["events"]] == ["operator", "task", "supervisor"]


def test_list_does_not_query_events_or_history(populated_store):
    populated_store.events.append(Notice("One of a million."))
    statements = []
    with populated_store.database.read() as connection:
        event.listen(connection.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    assert get_session_costs(
        populated_store.database, [row.id for row in populated_store.sessions.list_recent()]
    )
    assert len(statements) == 2 and not any("events" in sql or "history" in sql for sql in statements)
