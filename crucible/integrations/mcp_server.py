"""An MCP server on stdio that lets another agent act as the supervisor.

Its engines are non-interactive, and it serves the supervisor's task tools, so a client cannot approve a
gate, waive a check or retry a task.
"""

import asyncio
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from crucible import __version__
from crucible.config.project import Flags, Project, load_project
from crucible.engine.client import EngineClient
from crucible.errors import CrucibleError, UsageError
from crucible.prompts import load_prompt
from crucible.supervisor.tools.base import (
    SupervisorTool,
    SupervisorToolResult,
    ToolCallContext,
    build_error_result,
)
from crucible.supervisor.tools.tasks import build_task_tools
from crucible.utils.concurrency import BackgroundTasks, get_task_error, run_in_daemon_thread
from crucible.utils.json import Json
from crucible.utils.redaction import redact

type ClientFactory = Callable[[Project], AbstractAsyncContextManager[EngineClient]]
type _RequestContext = ServerRequestContext[Any]

_WAIT_TOOL = types.Tool(
    name="wait",
    description="Wait for the calls that returned `Running`, and return the first available result.",
    input_schema={"type": "object", "properties": {}},
    annotations=types.ToolAnnotations(read_only_hint=True),
)
_READ_ONLY_TOOL_NAMES = ("list_tasks", "read_artifact", "diff")
_PROGRESS_INTERVAL_SECONDS = 2.0
_PROJECT_PROPERTY_SCHEMA = {"type": "string", "description": "The absolute path of your current project."}
_OPERATOR_COMMAND_PATTERN = re.compile(r"\bcrucible (task (ship|skip|answer|retry|comment)|trust)\b")
_OPERATOR_COMMAND_WARNING = (
    "The `crucible` commands above are for the operator. Report them, and do not run one yourself."
)


@dataclass(frozen=True, eq=False)
class _ToolCall:
    """A tool call, which can continue after its request is answered or cancelled."""

    tool_name: str
    client: EngineClient
    idempotency_key: str
    task_id: str
    future: asyncio.Task[SupervisorToolResult]

    def describe_progress(self) -> str:
        queries = self.client.queries
        task = queries.find_task_by_key(self.idempotency_key) or queries.find_task(self.task_id)
        if task is None:
            return self.tool_name
        dispatches = queries.list_dispatches(task.id)
        stations = " and ".join(dispatch.station for dispatch in dispatches if dispatch.state == "running")
        return f"{task.id} ({task.title}), at {stations}" if stations else f"{task.id} ({task.title})"

    def get_result(self) -> SupervisorToolResult:
        error = get_task_error(self.future)
        return build_error_result(error) if error else self.future.result()


class McpTaskServer:
    """Serves the task tools.

    With `requires_project_argument`, each call must name its project, because an editor may start its MCP
    servers in any directory.
    """

    def __init__(
        self,
        project: Project,
        client_factory: ClientFactory,
        wait_timeout_seconds: float,
        *,
        requires_project_argument: bool,
    ) -> None:
        self._flags = project.flags
        self._client_factory = client_factory
        self._wait_timeout_seconds = wait_timeout_seconds
        self._requires_project_argument = requires_project_argument
        self._tool_definitions = [*map(self._build_definition, _discover_tools(project)), _WAIT_TOOL]
        self._clients: dict[Path, EngineClient] = {}
        self._clients_lock = asyncio.Lock()
        self._exit_stack = AsyncExitStack()
        self._background_tasks = BackgroundTasks()
        self._unreported_calls: list[_ToolCall] = []

    async def serve_stdio(self) -> None:
        """Serve until the client closes stdin. Tasks that are still running return to `queued`."""
        server = Server(
            "crucible",
            version=__version__,
            instructions=load_prompt("clients/guidance"),
            on_list_tools=self._handle_list_tools,
            on_call_tool=self._handle_call_tool,
        )
        async with self._exit_stack:
            try:
                await _serve_stdio(server)
            finally:
                await self._background_tasks.stop()

    def _build_definition(self, tool: SupervisorTool) -> types.Tool:
        schema = tool.schema
        if self._requires_project_argument:
            schema = {
                **schema,
                "properties": {**schema["properties"], "project": _PROJECT_PROPERTY_SCHEMA},
                "required": [*schema.get("required", []), "project"],
            }
        hints = types.ToolAnnotations(
            read_only_hint=tool.name in _READ_ONLY_TOOL_NAMES, destructive_hint=False
        )
        return types.Tool(
            name=tool.name, description=tool.description, input_schema=schema, annotations=hints
        )

    async def _handle_list_tools(self, request: _RequestContext, _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._tool_definitions)

    async def _handle_call_tool(
        self, request: _RequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            result = await self._call_tool(request, params.name, dict(params.arguments or {}))
        except CrucibleError as error:
            result = build_error_result(error)
        text = result.text
        if params.name not in ("diff", "read_artifact") and _OPERATOR_COMMAND_PATTERN.search(text):
            text += f"\n\n{_OPERATOR_COMMAND_WARNING}"
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=redact(text))], is_error=result.is_error
        )

    async def _call_tool(self, request: _RequestContext, name: str, arguments: Json) -> SupervisorToolResult:
        if name == _WAIT_TOOL.name:
            return await self._wait_for_calls(request, list(self._unreported_calls))
        flags = self._flags
        if self._requires_project_argument:
            flags = replace(flags, cwd=_validate_project_path(arguments.pop("project", None)))
        client = await self._get_client(
            flags, reload_config=name not in (*_READ_ONLY_TOOL_NAMES, "cancel_task")
        )
        tool = next((tool for tool in build_task_tools(client, [_WAIT_TOOL.name]) if tool.name == name), None)
        if tool is None:
            raise UsageError(f"There is no tool {name}.", "Only the operator can approve or waive.")
        key = f"mcp:{uuid.uuid4().hex}"
        future = self._background_tasks.start(tool.run_call(arguments, ToolCallContext(key)))
        call = _ToolCall(name, client, key, str(arguments.get("task_id", "")), future)
        if tool.kind != "delegation":
            await asyncio.wait([future])
            return call.get_result()
        try:
            return await self._wait_for_calls(request, [call])
        finally:
            if not future.done():
                self._unreported_calls.append(call)

    async def _wait_for_calls(self, request: _RequestContext, calls: list[_ToolCall]) -> SupervisorToolResult:
        """Wait until one of `calls` finishes, but return before the client's request can time out."""
        if not calls:
            return SupervisorToolResult("No call is running. `list_tasks` shows the state of each task.")
        started_at = time.monotonic()
        while (remaining_seconds := started_at + self._wait_timeout_seconds - time.monotonic()) > 0:
            await request.session.report_progress(
                time.monotonic() - started_at, message=_format_progress(calls)
            )
            finished_futures, _ = await asyncio.wait(
                [call.future for call in calls],
                timeout=min(remaining_seconds, _PROGRESS_INTERVAL_SECONDS),
                return_when=asyncio.FIRST_COMPLETED,
            )
            if finished_futures:
                break
        finished_calls = [call for call in calls if call.future.done()]
        self._unreported_calls = [call for call in self._unreported_calls if call not in finished_calls]
        results = [call.get_result() for call in finished_calls]
        texts = [result.text for result in results]
        if running_calls := [call for call in calls if call not in finished_calls]:
            texts.append(
                f"{_format_progress(running_calls)} Do not start it again: `wait` returns the result."
            )
        return SupervisorToolResult("\n\n".join(texts), is_error=any(result.is_error for result in results))

    async def _get_client(self, flags: Flags, *, reload_config: bool) -> EngineClient:
        """Return the project's client, opening it on first use.

        With `reload_config`, a changed config is applied, so that the server needs no restart.
        """
        project = load_project(flags)
        async with self._clients_lock:
            client = self._clients.get(project.root)
            if client is None:
                client = await self._exit_stack.enter_async_context(self._client_factory(project))
                self._clients[project.root] = client
            elif reload_config and project != client.project:
                await client.reload_config()
        return client


async def serve_no_tools() -> None:
    """Serve an empty tool list to a station whose CLI has this server registered. Tasks must not nest."""

    async def list_no_tools(request: _RequestContext, _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[])

    await _serve_stdio(Server("crucible", version=__version__, on_list_tools=list_no_tools))


def _format_progress(calls: list[_ToolCall]) -> str:
    return redact(f"Running: {'; '.join(call.describe_progress() for call in calls)}.")


def _discover_tools(project: Project) -> list[SupervisorTool]:
    """Build the tools on a temporary data directory, so that starting the server creates no project files."""
    with tempfile.TemporaryDirectory() as data_directory:
        temporary_project = load_project(replace(project.flags, data_dir=Path(data_directory)))
        with closing(EngineClient(temporary_project)) as client:
            return build_task_tools(client, [_WAIT_TOOL.name])


def _validate_project_path(value: object) -> Path:
    if not (isinstance(value, str) and os.path.isabs(value) and os.path.isdir(value)):  # noqa: PTH112, PTH117
        raise UsageError(f"`project` must be the absolute path of the project's directory, not {value!r}.")
    if Path.home().resolve().is_relative_to(Path(value).resolve()):
        raise UsageError(
            f"{value} is not a project.", "Set `project` to the directory that contains the code."
        )
    return Path(value)


class _DaemonThreadReader(anyio.AsyncFile[str]):
    """Reads in daemon threads. The SDK's reader would delay SIGTERM handling until the client next wrote."""

    async def readline(self) -> str:
        return await run_in_daemon_thread(self.wrapped.readline)


async def _serve_stdio(server: Server[Any]) -> None:
    protocol_input = os.fdopen(os.dup(0), encoding="utf-8", errors="replace")
    with Path(os.devnull).open() as null_device:
        # Prevents child processes from reading protocol messages. The SDK redirects stdout in the same way.
        os.dup2(null_device.fileno(), 0)
    async with stdio_server(_DaemonThreadReader(protocol_input)) as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())
