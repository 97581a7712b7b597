"""The task tools, which the supervisor and `crucible mcp` share.

No argument accepts a command, an approval or a waiver: only the operator can supply those.
"""

import asyncio
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from crucible.config.base import format_key_path
from crucible.config.layers import describe_validation_errors
from crucible.config.stations import Station
from crucible.config.task_spec import TaskSpec
from crucible.domain.task import Task
from crucible.engine.client import EngineClient, TaskOrigin
from crucible.engine.task_summary import format_station_result
from crucible.errors import ConfigError, RefusedError, UsageError
from crucible.supervisor.status_context import format_task_line
from crucible.supervisor.tools.base import (
    NonEmptyText,
    SupervisorTool,
    SupervisorToolResult,
    ToolArguments,
    ToolCallContext,
    define_tool,
)
from crucible.supervisor.tools.change_review import build_change_review_tool
from crucible.supervisor.tools.feedback import build_feedback_tools
from crucible.supervisor.tools.file_access import ProjectFileAccess
from crucible.supervisor.tools.pagination import PageArguments, format_page
from crucible.utils.globs import validate_patterns
from crucible.utils.json import Json

_MAX_LISTED_TASKS = 40
_ROLE_DESCRIPTIONS = {
    "advise": "Read-only.",
    "judge": "Read-only.",
    "write": "Without task_id it creates a task, which then waits for your next call.",
    "deliver": "Requires task_id, passing evidence and the operator's approval.",
}


class StartTaskArguments(ToolArguments):
    title: str = Field(description="A few words, like a commit subject.")
    goal: NonEmptyText = Field(description="The required outcome, its reason, and your findings.")
    route: str = Field("standard", description="A route name. Default: standard.")
    acceptance: list[str] = Field([], description="Verifiable outcomes, one per item.")
    allowed_paths: Annotated[list[str], AfterValidator(validate_patterns)] = Field(
        [], description="Globs. A change to any other path fails the task."
    )
    forbidden_paths: Annotated[list[str], AfterValidator(validate_patterns)] = Field(
        [], description="Globs that must not change."
    )
    depends_on: list[str] = Field([], description="Ids of tasks that must be delivered first.")
    changes_tests: bool = Field(
        False, description="Existing tests are expected to change. The operator confirms."
    )
    include_uncommitted: bool = Field(False, description="Include the operator's uncommitted edits.")
    follows: str = Field(
        "", description="The id of a task that this one continues. It gets that task's context."
    )
    base: str = Field("", description="The branch to start from and deliver to. Default: the current one.")
    backend: str = Field("", description="The agent that edits files, only if the operator names one.")
    model: str = Field("", description="That agent's model, only if the operator names one.")
    attempts: int = Field(
        0, description="A number of competing attempts, only if the operator asks for them."
    )
    backends: list[str] = Field([], description="Agents that compete, only if the operator names several.")


class StationArguments(ToolArguments):
    brief: NonEmptyText = Field(description="The instructions for this dispatch.")
    task_id: str = Field("", description="The task to work on, if any.")


class TaskIdArguments(ToolArguments):
    task_id: str


class ContinueTaskArguments(TaskIdArguments):
    note: str = Field("", description="Sent to the running station, or the next one.")


class ListTasksArguments(ToolArguments):
    task_id: str = Field("", description="Show this task in detail: its state, evidence and artifacts.")


class ReadArtifactArguments(PageArguments):
    task_id: str = Field("", description="Omit it for an artifact that belongs to no task.")
    name: str = Field("", description="The name from a result. Omit it to list the artifacts.")


class DiffArguments(PageArguments):
    task_id: str = Field("", description="Omit it for the operator's uncommitted edits.")


def build_task_tools(client: EngineClient, reserved_names: Collection[str] = ()) -> list[SupervisorTool]:
    """Build the task tools, and one tool for each enabled station.

    Raises ConfigError if a station has the name of a task tool or one of `reserved_names`.
    """
    tools = [
        *_build_control_tools(client),
        *build_feedback_tools(client, resume_task),
        *_build_query_tools(client),
        build_change_review_tool(client),
    ]
    stations = {name: station for name, station in client.config.stations.items() if not station.disabled}
    for name in stations:
        if name in reserved_names or name.startswith("mcp_") or any(name == tool.name for tool in tools):
            raise ConfigError(
                f"stations.{name}: a station's name is also its tool name, and {name} is reserved for a "
                "built-in tool.",
                "Rename the station.",
            )
    return [*tools, *(_build_station_tool(client, name, station) for name, station in stations.items())]


async def resume_task(client: EngineClient, task_id: str) -> SupervisorToolResult:
    """Run an interrupted task until it stops, and describe the outcome."""
    dispatch_count = len(client.queries.list_dispatches(task_id))
    return _build_task_result(client, await client.advance_task(task_id), dispatch_count)


def _build_origin(context: ToolCallContext) -> TaskOrigin:
    return TaskOrigin(context.operator_request, context.idempotency_key, request_id=context.request_id)


async def _run_new_task(client: EngineClient, fields: Json, context: ToolCallContext) -> SupervisorToolResult:
    try:
        spec = TaskSpec.model_validate(fields)
    except ValidationError as error:
        problems = (f"{format_key_path(path)}: {text}." for path, text in describe_validation_errors(error))
        raise UsageError(" ".join(problems)) from None
    task = await client.create_task(spec, _build_origin(context))
    return _build_task_result(client, await client.advance_task(task.id))


def _build_task_result(
    client: EngineClient, task: Task, first_dispatch_index: int = 0
) -> SupervisorToolResult:
    """Describe a stopped task, with the steering hints of the dispatches from `first_dispatch_index` on."""
    dispatches = client.queries.list_dispatches(task.id)[first_dispatch_index:]
    needs_operator = any(not item.is_from_station for item in client.queries.list_open_questions(task.id))
    hints = _format_steering_hints(client, [dispatch.station for dispatch in dispatches])
    return SupervisorToolResult(
        client.queries.describe_task(task.id) + hints,
        needs_decision=task.state in ("stuck", "waiting") and not needs_operator,
    )


def _format_steering_hints(client: EngineClient, station_names: list[str]) -> str:
    stations = client.config.stations
    return "".join(
        f"\nThe operator's hint for after {name}: {stations[name].steering}"
        for name in dict.fromkeys(station_names)
        if name in stations and stations[name].steering
    )


def _build_control_tools(client: EngineClient) -> list[SupervisorTool]:
    @define_tool(
        "start_task",
        "Create a task and run its route: stations make the change in a worktree, Crucible runs the checks "
        "and returns failures for repair, the operator approves, and it ships. Returns when the task stops.",
        StartTaskArguments,
        "delegation",
    )
    async def start_task(args: StartTaskArguments, context: ToolCallContext) -> SupervisorToolResult:
        depends_on = [client.queries.get_task(task_id).id for task_id in args.depends_on]
        fields = {key: value for key, value in args.model_dump().items() if value}
        return await _run_new_task(client, fields | {"depends_on": depends_on}, context)

    @define_tool(
        "revert_task",
        "Create a task that reverts a shipped one. It is checked and approved like any other.",
        TaskIdArguments,
        "delegation",
    )
    async def revert_task(args: TaskIdArguments, context: ToolCallContext) -> SupervisorToolResult:
        return await _run_new_task(client, {"revert": client.queries.get_task(args.task_id).id}, context)

    @define_tool(
        "continue_task",
        "Run the rest of a stopped task's route, or send a note to a running task.",
        ContinueTaskArguments,
        "delegation",
    )
    async def continue_task(args: ContinueTaskArguments, context: ToolCallContext) -> SupervisorToolResult:
        task = client.queries.get_task(args.task_id)
        if args.note and task.id in client.running_task_ids:
            await client.add_note(task.id, args.note)
            return SupervisorToolResult(f"{task.id} received the note, and is still running.")
        dispatch_count = len(client.queries.list_dispatches(task.id))
        return _build_task_result(client, await client.continue_task(task.id, args.note), dispatch_count)

    @define_tool("cancel_task", "Stop a task. Its changes are preserved.", TaskIdArguments)
    async def cancel_task(args: TaskIdArguments, context: ToolCallContext) -> str:
        task = client.queries.get_task(args.task_id)
        if task.state == "stuck":  # Cancelling would change the state to `waiting` and hide the failure.
            raise RefusedError(
                f"Cannot cancel {task.id}: it is stuck, not running.", "Report the failure to the operator."
            )
        await client.cancel_task(task.id)
        return client.queries.describe_task(task.id)

    return [start_task, revert_task, continue_task, cancel_task]


def _build_query_tools(client: EngineClient) -> list[SupervisorTool]:
    @define_tool(
        "list_tasks", "List the latest tasks, including finished ones, or show one task.", ListTasksArguments
    )
    async def list_tasks(args: ListTasksArguments, context: ToolCallContext) -> str:
        if args.task_id:
            return client.queries.describe_task(client.queries.get_task(args.task_id).id)
        totals = ", ".join(
            f"{count} {state}" for state, count in client.queries.count_tasks_by_state().items()
        )
        lines = [format_task_line(row) for row in client.queries.list_task_rows(last=_MAX_LISTED_TASKS)]
        return "\n".join([f"Total: {totals}.", *lines]) if lines else "There are no tasks."

    @define_tool(
        "read_artifact", "Read a station's full report or a check's full log.", ReadArtifactArguments
    )
    async def read_artifact(args: ReadArtifactArguments, context: ToolCallContext) -> str:
        task_id = client.queries.get_task(args.task_id).id if args.task_id else None
        if not args.name:
            return format_page(
                reversed(client.queries.list_artifact_names(task_id)), args, context.max_characters
            )
        with client.queries.get_artifact_path(task_id, args.name).open(
            encoding="utf-8", errors="replace"
        ) as file:
            return format_page(file, args, context.max_characters)

    @define_tool("diff", "Show a task's changes as a unified diff.", DiffArguments)
    async def show_diff(args: DiffArguments, context: ToolCallContext) -> str:
        if args.task_id:
            patch = await client.queries.get_task_diff(args.task_id)
        else:
            patch = await asyncio.to_thread(ProjectFileAccess(client.project).read_uncommitted_diff)
        return format_page(patch.split("\n"), args, context.max_characters) if patch else "No changes."

    return [list_tasks, read_artifact, show_diff]


def _build_station_tool(client: EngineClient, name: str, station: Station) -> SupervisorTool:
    description = f"Run the {name} station once. {station.description} {_ROLE_DESCRIPTIONS[station.role]}"

    @define_tool(name, description, StationArguments, "delegation")
    async def call_station(args: StationArguments, context: ToolCallContext) -> SupervisorToolResult:
        task_id = client.queries.get_task(args.task_id).id if args.task_id else None
        result = await client.call_station(name, args.brief, task_id, _build_origin(context))
        sections = []
        if result.evidence:
            sections.append(format_station_result(result.evidence))
        if result.task:
            sections.append(client.queries.describe_task(result.task.id))
        return SupervisorToolResult(
            "\n\n".join(sections) + _format_steering_hints(client, [name]),
            needs_decision=result.task is not None and result.task.state == "stuck",
        )

    return call_station
