"""The supervisor answers a builder, forwards comments and rewords the commit, but approves nothing."""

from tests.supervisor.conversation_harness import (
    get_new_request_text,
    make_start_task_call,
    make_tool_call,
    make_tool_reply,
)
from tests.support.scripted_project import FIX, FIXED, build_question_step, get_reason_code


async def test_supervisor_answers_builder_while_its_call_waits(conversation_harness, scripted_project):
    scripted_project.script_station("build", build_question_step("Accept floats?"), FIX)
    conversation_harness.set_replies(
        make_tool_reply(make_start_task_call()),
        make_tool_reply(make_tool_call("answer_task", task_id="T-1", text="Only integers.")),
        "Shipped.",
        "Shipped.",
    )
    await conversation_harness.run_turn("Fix add, for integers only.", interactive=True)

    assert "Accept floats?" in get_new_request_text(conversation_harness.requests[1])
    assert "from the supervisor:\n\n```\nOnly integers." in scripted_project.list_briefs("build")[1]
    assert scripted_project.list_commit_subjects() == ["Fix add (T-1)", "Start"]


async def test_comment_and_new_message_return_to_gate(conversation_harness, scripted_project):
    scripted_project.script_station("build", FIX, {"write": {"calc.py": FIXED + "# Sum.\n"}})
    comments = [{"text": "Explain this.", "path": "calc.py", "line": 2}]
    conversation_harness.set_replies(
        make_tool_reply(make_start_task_call()),
        make_tool_reply(make_tool_call("comment_task", task_id="T-1", comments=comments)),
        make_tool_reply(make_tool_call("set_commit_message", task_id="T-1", text="Correct add")),
        "It needs your approval.",
    )
    await conversation_harness.run_turn("Fix add.", approve=())

    queries = conversation_harness.client.queries
    assert "> Explain this." in scripted_project.list_briefs("build")[1]
    assert get_reason_code(queries.get_task("T-1")) == "approval_required"
    assert [gate.facts.commit_message for gate in queries.list_open_questions()] == ["Correct add"]
    conversation_harness.client.close()
