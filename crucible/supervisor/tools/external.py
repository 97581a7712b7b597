"""The tools that external services provide: MCP servers, language servers and web search."""

import asyncio
import json
from typing import Literal

from pydantic import Field

from crucible.domain.events import Notice, Question
from crucible.engine.client import EngineClient
from crucible.errors import RefusedError, UsageError
from crucible.providers.completion import search_web
from crucible.supervisor.images import parse_image
from crucible.supervisor.session import ActiveSession
from crucible.supervisor.tools.base import (
    SupervisorTool,
    SupervisorToolResult,
    ToolArguments,
    ToolCallContext,
    define_tool,
)
from crucible.supervisor.tools.file_access import ProjectFileAccess
from crucible.supervisor.tools.pagination import truncate_lines
from crucible.utils.json import Json
from crucible.utils.text import truncate_to_line
lazy from crucible.providers.lsp import LspManager
lazy from crucible.providers.mcp import McpManager, McpResult, McpTool

_MAX_LISTED_ITEMS = 100
_TRUNCATION_NOTE = "[More results omitted.]"


class LspArguments(ToolArguments):
    action: Literal["definition", "references", "diagnostics"]
    path: str = Field(description="Relative to the project root.")
    symbol: str = Field("", description="An identifier in that file. Not needed for diagnostics.")
    line: int = Field(0, ge=0, description="The symbol's line. Default: its first occurrence.")


class ReadResourceArguments(ToolArguments):
    server: str
    uri: str = Field("", description="Omit it to list the server's resources.")


class WebSearchArguments(ToolArguments):
    query: str = Field(min_length=1)


def build_web_search_tool(session: ActiveSession) -> SupervisorTool:
    model = session.large_model

    @define_tool(
        "web_search", "Search the web with Google. Cite the sources that you rely on.", WebSearchArguments
    )
    async def run_web_search(args: WebSearchArguments, context: ToolCallContext) -> str:
        completion = await session.track_usage(model, search_web(model, args.query))
        if completion.sources:
            sources = "\n".join(f"{source.title}: {source.url}" for source in completion.sources)
            session.publish_event(Notice(f"Sources:\n{sources}"))
        return completion.text

    return run_web_search


def build_lsp_tool(manager: LspManager, file_access: ProjectFileAccess) -> SupervisorTool:
    @define_tool(
        "lsp",
        "Query the language server for a symbol's definition or references, or a file's diagnostics.",
        LspArguments,
    )
    async def query_language_server(args: LspArguments, context: ToolCallContext) -> str:
        path = await asyncio.to_thread(file_access.resolve_path, args.path)
        if args.action == "diagnostics":
            lines = [f"{args.path}:{diagnostic}" for diagnostic in await manager.get_diagnostics(path)]
        elif not args.symbol:
            raise UsageError(f"The action {args.action} requires `symbol`.")
        else:
            find_locations = (
                manager.find_definition if args.action == "definition" else manager.find_references
            )
            locations = (await find_locations(path, args.line or None, args.symbol))[: _MAX_LISTED_ITEMS + 1]
            readable_paths = await asyncio.to_thread(
                set, filter(file_access.can_read, {location.path for location in locations})
            )
            lines = [
                f"{file_access.get_relative_path(location.path.resolve())}:{location.line}: "
                f"{truncate_to_line(location.text, 200)}"
                if location.path in readable_paths
                else f"{location.path}:{location.line} (not a readable project file)"
                for location in locations
            ]
        return (
            truncate_lines(lines, _MAX_LISTED_ITEMS, context.max_characters, _TRUNCATION_NOTE)
            or "No results."
        )

    return query_language_server


async def build_mcp_tools(client: EngineClient, manager: McpManager) -> list[SupervisorTool]:
    tools = [_wrap_mcp_tool(client, manager, mcp_tool) for mcp_tool in await manager.list_tools()]
    if manager.list_resource_servers():
        tools.append(_build_resource_tool(client, manager))
    return tools


def _wrap_mcp_tool(client: EngineClient, manager: McpManager, mcp_tool: McpTool) -> SupervisorTool:
    async def call_mcp_tool(arguments: Json, context: ToolCallContext) -> SupervisorToolResult:
        title = f"Call {mcp_tool.tool} on the MCP server {mcp_tool.server}?"
        await _require_permission(
            client, mcp_tool.name, title, json.dumps(arguments, indent=2, ensure_ascii=False)
        )
        result = await manager.call_tool(
            mcp_tool.server, mcp_tool.tool, arguments, session_id=client.session_id
        )
        return _convert_mcp_result(result)

    return SupervisorTool(mcp_tool.name, mcp_tool.description, mcp_tool.parameters, call_mcp_tool)


def _build_resource_tool(client: EngineClient, manager: McpManager) -> SupervisorTool:
    server_names = ", ".join(manager.list_resource_servers())

    @define_tool(
        "read_resource",
        f"List or read the resources of an MCP server: {server_names}.",
        ReadResourceArguments,
    )
    async def read_resource(
        args: ReadResourceArguments, context: ToolCallContext
    ) -> SupervisorToolResult | str:
        resources = await manager.list_resources(args.server)
        if not args.uri:
            lines = [
                truncate_to_line(f"{resource.uri} {resource.name}: {resource.description}", 300)
                for resource in resources
            ]
            listing = truncate_lines(lines, _MAX_LISTED_ITEMS, context.max_characters, _TRUNCATION_NOTE)
            return listing or "The server lists no resources."
        if args.uri not in {resource.uri for resource in resources}:  # An unlisted URI can exfiltrate data.
            title = f"Read from the MCP server {args.server}?"
            await _require_permission(client, "read_resource", title, args.uri)
        return _convert_mcp_result(await manager.read_resource(args.server, args.uri))

    return read_resource


async def _require_permission(client: EngineClient, tool_name: str, title: str, detail: str) -> None:
    """Ask the operator to allow a call of `tool_name`. Raises RefusedError unless it is allowed."""
    answer = await client.request_answer(Question(0, "permission", title, detail, grant=tool_name))
    if answer is None:
        error = RefusedError(
            f"{tool_name} requires the operator's permission, and the session is non-interactive.",
            f'To allow it, add "{tool_name}" to permissions.allowed_tools.',
        )
        await client.publish_warning(str(error))
        raise error
    if not answer.allow:
        raise RefusedError("The operator denied this call.", answer.text)


def _convert_mcp_result(result: McpResult) -> SupervisorToolResult:
    lines = [f"Error: {result.text}" if result.failed else result.text]
    images = []
    for image in result.images:
        try:
            images.append(parse_image("An attachment", image.data))
        except UsageError as error:
            lines.append(f"[Omitted: {error.cause}]")
    return SupervisorToolResult("\n".join(lines).strip() or "Done.", result.failed, images=tuple(images))
