"""The tools that give feedback on a task: review comments, answers and the commit message."""

from collections.abc import Awaitable, Callable

from pydantic import Field

from crucible.domain.operator_comment import OperatorComment
from crucible.engine.client import EngineClient
from crucible.supervisor.tools.base import (
    NonEmptyText,
    SupervisorTool,
    SupervisorToolResult,
    ToolArguments,
    ToolCallContext,
    define_tool,
)


class CommentArguments(ToolArguments):
    text: NonEmptyText
    path: str = ""
    line: int = 0


class CommentTaskArguments(ToolArguments):
    task_id: str
    comments: list[CommentArguments] = Field(min_length=1)


class TaskTextArguments(ToolArguments):
    task_id: str
    text: NonEmptyText


def build_feedback_tools(
    client: EngineClient, resume_task: Callable[[EngineClient, str], Awaitable[SupervisorToolResult]]
) -> list[SupervisorTool]:
    @define_tool(
        "comment_task",
        "Send the operator's review comments to a stopped task's builder, and run the task again.",
        CommentTaskArguments,
        "delegation",
    )
    async def comment_task(args: CommentTaskArguments, context: ToolCallContext) -> SupervisorToolResult:
        comments = [
            OperatorComment(item.text, item.path or None, item.line or None) for item in args.comments
        ]
        task = await client.request_changes(args.task_id, comments, is_from_model=True)
        return await resume_task(client, task.id)

    @define_tool(
        "answer_task",
        "Answer a builder's question and resume its task, only if the operator's own words settle it.",
        TaskTextArguments,
        "delegation",
    )
    async def answer_task(args: TaskTextArguments, context: ToolCallContext) -> SupervisorToolResult:
        task = await client.answer_station_question(args.task_id, args.text)
        return await resume_task(client, task.id)

    @define_tool("set_commit_message", "Replace a stopped task's commit message.", TaskTextArguments)
    async def set_commit_message(args: TaskTextArguments, context: ToolCallContext) -> str:
        task = await client.set_commit_message(args.task_id, args.text, is_from_model=True)
        return client.queries.describe_task(task.id)

    return [comment_task, answer_task, set_commit_message]
