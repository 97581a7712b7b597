"""The `<status>` block, which gives the supervisor the current tasks, instructions and to-do list."""

from collections.abc import Iterable
from typing import NamedTuple

from crucible.domain.events import TaskState
from crucible.domain.task import OPEN_STATES, Task, TaskRow
from crucible.engine.client import EngineClient
from crucible.supervisor.tools.interaction import parse_todos
from crucible.utils.text import truncate_to_line

type StatusSections = dict[str, str]  # Maps a heading to its text. The headings are stored in the history.

OPEN_TASKS_HEADING = "Open tasks"
MAX_LISTED_TASKS = 12
_STATE_PRIORITY: tuple[tuple[TaskState, ...], ...] = (("running",), ("waiting", "stuck"), ("queued",))


class StatusSnapshot(NamedTuple):
    sections: StatusSections
    open_task_ids: list[str]  # The tasks listed under `OPEN_TASKS_HEADING`.


def format_task_line(task: Task | TaskRow) -> str:
    line = f"{task.id} {task.state}: {task.title}"
    return f"{line} ({truncate_to_line(task.reason, 140)})" if task.reason else line


def read_status(client: EngineClient, session_id: str) -> StatusSnapshot:
    """Read the current status. It lists the latest running tasks, then stopped tasks, then queued tasks."""
    rows: list[TaskRow] = []
    for states in _STATE_PRIORITY:
        rows += client.queries.list_task_rows(states, last=MAX_LISTED_TASKS - len(rows))
    task_lines = [format_task_line(row) for row in rows]
    open_count = sum(
        count for state, count in client.queries.count_tasks_by_state().items() if state in OPEN_STATES
    )
    if open_count > len(rows):
        task_lines.append(f"and {open_count - len(rows):,} more")
    instructions = client.sessions.list_instructions()
    todos = parse_todos(client.sessions.find_session(session_id))
    sections = {
        OPEN_TASKS_HEADING: "\n".join(task_lines),
        "Persistent instructions": "\n".join(f"{number}. {text}" for number, text in instructions),
        "To-do list": "\n".join(f"[{todo.state}] {todo.text}" for todo in todos),
    }
    return StatusSnapshot(sections, [row.id for row in rows])


def build_closed_tasks_section(client: EngineClient, task_ids: Iterable[str]) -> StatusSections:
    """List the tasks in `task_ids` that are no longer open. The operator can close a task directly."""
    tasks = (client.queries.find_task(task_id) for task_id in task_ids)
    lines = [format_task_line(task) for task in tasks if task and task.state not in OPEN_STATES]
    return {"No longer open": "\n".join(lines)} if lines else {}


def format_status(sections: StatusSections) -> str:
    blocks = (f"{heading}:\n{text or 'none'}" for heading, text in sections.items())
    return "\n".join(["<status>", *blocks, "</status>"])
