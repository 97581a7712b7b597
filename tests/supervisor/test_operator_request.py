from crucible.config.task_spec import TaskSpec
from crucible.domain.task import Task
from crucible.supervisor.operator_request import OperatorRequest
from tests.supervisor.conversation_harness import make_start_task_call, make_tool_reply


def test_remark_about_another_task_is_not_part_of_next_request():
    request = OperatorRequest()
    for state, remark in [("waiting", "That name is too long."), ("shipped", "I disliked t-1.")]:
        tasks = [Task("T-1", TaskSpec(goal="Fix add."), state)]
        request.add_message(remark, tasks)
        remark_id = request.id
        request.add_message("Add sub.", tasks)
        assert (request.text, request.id == remark_id) == ("Add sub.", False)


async def test_tasks_of_one_message_are_siblings(conversation_harness, scripted_project):
    conversation_harness.set_replies(
        make_tool_reply(make_start_task_call("First part")),
        make_tool_reply(make_start_task_call("Second part")),
        "Both wait for you.",
        make_tool_reply(make_start_task_call("Unrelated")),
        "It waits for you.",
    )
    async with conversation_harness.open_conversation(approve=()) as conversation:
        for text in ("Do both parts.", "Do something else."):
            conversation.send_message(text)
            await conversation.wait_until_idle()
    [second], [third] = (scripted_project.list_briefs("review", task_id) for task_id in ("T-2", "T-3"))
    assert "T-1: First part" in second and "split into several tasks" in second
    assert "First part" not in third and "both parts" not in third
