"""The tools that interact with the operator: `ask_user`, `todos` and `remember`."""

import json
from dataclasses import asdict
from typing import Literal

from pydantic import Field

from crucible.domain.events import Notice, Question, Todo, TodosChanged
from crucible.domain.session import SessionRecord
from crucible.engine.client import EngineClient
from crucible.errors import UsageError
from crucible.supervisor.tools.base import (
    NonEmptyText,
    SupervisorTool,
    ToolArguments,
    ToolCallContext,
    define_tool,
)
from crucible.utils.text import truncate_to_line

MAX_INSTRUCTION_COUNT = 40
MAX_INSTRUCTION_CHARACTERS = 500
_NON_INTERACTIVE_RESULT = (
    "The session is non-interactive, so there is no answer. If one interpretation is clearly the most "
    "likely and is cheap to undo, continue with it and say so. Otherwise end your reply with the question."
)


class AskUserArguments(ToolArguments):
    question: NonEmptyText
    options: list[str] = Field(
        [], max_length=9, description="Your recommendation first. Free text is also allowed."
    )
    multiple: bool = Field(False, description="Allow several options to be selected.")


class TodoItemArguments(ToolArguments):
    text: str
    state: Literal["pending", "in_progress", "done"] = "pending"


class TodosArguments(ToolArguments):
    todos: list[TodoItemArguments] = Field(max_length=30, description="Replaces the whole list.")


class RememberArguments(ToolArguments):
    text: str = Field("", max_length=MAX_INSTRUCTION_CHARACTERS, description="One self-contained sentence.")
    forget: int = Field(0, description="The number of an instruction that the operator has withdrawn.")


def parse_todos(session: SessionRecord | None) -> tuple[Todo, ...]:
    return tuple(Todo(**item) for item in json.loads(session.todos)) if session else ()


def build_interaction_tools(client: EngineClient, session_id: str) -> list[SupervisorTool]:
    @define_tool(
        "ask_user", "Ask the operator one question, and wait for the answer.", AskUserArguments, "question"
    )
    async def ask_user(args: AskUserArguments, context: ToolCallContext) -> str:
        question = Question(0, "question", args.question, options=tuple(args.options), multiple=args.multiple)
        answer = await client.request_answer(question)
        if answer is None:
            return _NON_INTERACTIVE_RESULT
        text = "; ".join(filter(None, (*answer.choices, answer.text)))
        return f"The operator answered: {text}" if text else "The operator declined to answer."

    @define_tool(
        "todos",
        "Set the to-do list that the operator sees, for multi-task or multi-step work.",
        TodosArguments,
    )
    async def set_todos(args: TodosArguments, context: ToolCallContext) -> str:
        todos = tuple(Todo(truncate_to_line(item.text), item.state) for item in args.todos)
        await client.sessions.set_todos(session_id, json.dumps([asdict(todo) for todo in todos]))
        await client.publish(TodosChanged(todos))
        return "The to-do list was updated."

    @define_tool(
        "remember",
        "Save a lasting preference of the operator, or an idea that they rejected, as a persistent "
        "instruction. Every station receives it, in later sessions too, and review enforces it.",
        RememberArguments,
    )
    async def update_instructions(args: RememberArguments, context: ToolCallContext) -> str:
        instructions = dict(client.sessions.list_instructions())
        text = truncate_to_line(args.text, MAX_INSTRUCTION_CHARACTERS)
        if not text and not args.forget:
            raise UsageError("`text` and `forget` are both empty.", "Set at least one.")
        if len(instructions) >= MAX_INSTRUCTION_COUNT and not args.forget:
            raise UsageError(
                f"The limit of {MAX_INSTRUCTION_COUNT} persistent instructions is reached.",
                "Ask the operator which one to remove, and pass its number as `forget`.",
            )
        if args.forget:
            if not await client.sessions.remove_instruction(args.forget):
                raise UsageError(f"There is no persistent instruction {args.forget}.")
            await client.publish(Notice(f"Persistent instruction removed: {instructions[args.forget]}"))
        if text:
            await client.sessions.add_instruction(text)
            await client.publish(Notice(f"Persistent instruction: {text}"))
        return "Saved, and shown to the operator."

    return [ask_user, set_todos, update_instructions]
