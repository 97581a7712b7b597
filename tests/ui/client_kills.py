"""Kills the chat's client at random moments of a task. A test and a benchmark share this scenario."""

import re
import time

from tests.support.modelserver import Reply, ToolCall
from tests.support.scripted_project import FIXED
from tests.support.terminal import PseudoTerminal
from tests.ui.chat_helpers import is_supervisor_request, wait_for_supervisor_request

_WINDOW_SIZE = (100, 50)
_MAX_ATTACH_SECONDS = 0.5


def reply_to_round(request):
    """Start task N after the message "Round N.", and report its result."""
    if not is_supervisor_request(request):
        return "A title"
    user_text = "\n".join(message.text for message in request.messages if message.role == "user")
    number = re.findall(r"Round (\d+)\.", user_text)[-1]
    title = f"Task {number}"
    if any(call.args["title"] == title for message in request.messages for call in message.calls):
        return Reply(f"Finished {number}.", delay=0.1)
    arguments = {"title": title, "goal": "Add a file.", "route": "quick"}
    return Reply(f"Starting {number}.", calls=[ToolCall("start_task", arguments)], delay=0.1)


def run_kill_rounds(scripted_project, model, round_count, rng, max_delay_seconds):
    """In each round, request a task, end the client, attach again, and check what the new terminal shows."""
    environment = scripted_project.environment
    environment.commit_files({"calc.py": FIXED})
    environment.configure(permissions={"allowed_tools": ["gate:ship"]})
    scripted_project.script_station("build", {"write": {"{task}.txt": "{task}\n"}})
    model.policy = reply_to_round
    for number in range(round_count + 1):
        with PseudoTerminal(environment, *["attach"] if number else [], size=_WINDOW_SIZE) as terminal:
            terminal.wait_for_text("local/")
            if number:
                _assert_round_is_complete(scripted_project, model, terminal, number)
            if number == round_count:
                return
            terminal.submit_line(f"Round {number + 1}.")
            wait_for_supervisor_request(model, f"Round {number + 1}.")
            _end_client(terminal, rng, max_delay_seconds)
        if number % 3 == 0:
            with PseudoTerminal(environment, "attach", size=_WINDOW_SIZE) as terminal:
                _end_client(terminal, rng, _MAX_ATTACH_SECONDS)


def _end_client(terminal, rng, max_delay_seconds):
    deadline = time.monotonic() + rng.uniform(0, max_delay_seconds)
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        terminal.read_output(remaining_seconds)
    terminal.process.kill()
    terminal.process.wait()


def _assert_round_is_complete(scripted_project, model, terminal, number):
    terminal.wait_for_text(rf"(?s)Finished {number}\..*❯ What should be done")
    task_id = f"T-{number}"
    for pattern in (
        rf"❯ Round {number}\.",
        rf"Starting {number}\.",
        rf"BUILD +{task_id} +Done",
        rf"CHECK +{task_id} +Passed",
        rf"REVIEW +{task_id} +Passed",
        rf"TASK +{task_id} +Shipped",
        rf"\nFinished {number}\.",
    ):
        assert len(re.findall(pattern, terminal.full_text)) == 1, f"{pattern}\n{terminal.full_text}"
    assert [len(scripted_project.list_briefs(name, task_id)) for name in ("build", "review")] == [1, 1]
    assert sum(map(is_supervisor_request, model.requests)) == 2 * number
