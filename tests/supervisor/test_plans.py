import pytest
import yaml

from crucible.domain.events import Question
from tests.supervisor.conversation_harness import make_tool_call

PARSER_TASK = {"id": "parser", "title": "Parse weeks", "goal": "Accept 2027-W01.", "epic": "weeks"}
FLAG_TASK = {"id": "flag", "title": "Add --week", "goal": "Add the flag.", "depends_on": ["parser"]}
COMMAND_TASK = {"id": "format", "title": "Format", "run": "make format\r# hidden"}


async def test_approved_plan_is_queued(conversation_harness, store):
    conversation_harness.answers = [{}]
    [result] = await conversation_harness.run_tool_calls(
        make_tool_call("propose_plan", tasks=[PARSER_TASK, FLAG_TASK, COMMAND_TASK]), interactive=True
    )

    [question] = conversation_harness.get_events(Question)
    assert "1 command that a model wrote" in question.title and "\r" not in question.detail
    assert yaml.safe_load(question.detail) == {"tasks": [PARSER_TASK, FLAG_TASK, COMMAND_TASK]}
    assert result.startswith("Queued parser, flag, format.")
    tasks = store.tasks.list_by_state(["queued"])
    assert [(task.from_operator, task.session_id, task.operator_request) for task in tasks] == [
        (False, None, "Hello.")
    ] * 3


async def test_rejection_returns_reason_and_invalid_plan_is_not_shown(conversation_harness, store):
    conversation_harness.answers = [{"allow": False, "text": "Split it."}]
    rejected, invalid = await conversation_harness.run_tool_calls(
        make_tool_call("propose_plan", tasks=[PARSER_TASK]),
        make_tool_call("propose_plan", tasks=[FLAG_TASK]),
        interactive=True,
    )
    assert "Split it." in rejected and 'no task "parser"' in invalid
    assert (len(conversation_harness.get_events(Question)), store.tasks.list_rows()) == (1, [])


@pytest.mark.parametrize(("task", "expected_task_count"), [(PARSER_TASK, 1), (COMMAND_TASK, 0)])
async def test_yolo_approves_only_plans_without_commands(
    conversation_harness, store, task, expected_task_count
):
    await conversation_harness.run_tool_calls(
        make_tool_call("propose_plan", tasks=[task]), flags={"yolo": True}
    )
    assert len(store.tasks.list_rows()) == expected_task_count
