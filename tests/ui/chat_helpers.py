"""Shared by the tests that run the chat on a pseudo-terminal."""

import re

from tests.support.modelserver import Reply, ToolCall
from tests.support.scripted_project import FIX
from tests.support.terminal import encode_ctrl

BLOCKING_STEP = {**FIX, "sh": 'while [ ! -e "$SCRIPT_DIRECTORY/go" ]; do sleep 0.05; done'}


def unblock_step(scripted_project):
    (scripted_project.script_directory / "go").touch()


def is_supervisor_request(request):
    return "start_task" in request.tools


def reply_as_supervisor(request):
    """Start one task after the message "Please fix add". Otherwise return a numbered reply."""
    if not is_supervisor_request(request):
        return "A title"
    user_text = "\n".join(message.text for message in request.messages if message.role == "user")
    has_task = any(call.name == "start_task" for message in request.messages for call in message.calls)
    if "Please fix add" in user_text and not has_task:
        arguments = {"title": "Fix add", "goal": "Fix add.", "route": "quick"}
        return Reply(calls=[ToolCall("start_task", arguments)])
    return f"Reply {sum(message.role == 'assistant' for message in request.messages) + 1}."


def wait_for_supervisor_request(model, text):
    return model.wait_for_request(
        lambda request: is_supervisor_request(request) and text in request.user_text
    )


def get_input_row(terminal):
    return terminal.rows[terminal.screen.cursor.y]


def visit_screen(terminal, keys, expected=r"\w"):
    """Open a full-screen view with `keys`, wait for the pattern `expected`, and return to the chat."""
    terminal.send_keys(keys)
    terminal.wait_until(
        lambda: terminal.is_alternate_screen and re.search(expected, terminal.text),
        f"a screen after {keys!r}",
    )
    terminal.send_keys(encode_ctrl("c"))
    terminal.wait_until(lambda: not terminal.is_alternate_screen and get_input_row(terminal).startswith("❯"))


def get_task_state(environment, task_id="T-1"):
    return environment.run_json("task", "show", task_id)["state"]
