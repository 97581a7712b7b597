"""Provides the tools, prompts, resources and health of all of a project's MCP servers."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path

from crucible.config.providers import McpServer
from crucible.errors import UsageError
from crucible.providers.health import ConnectionHealth
from crucible.providers.mcp.connection import McpConnection
from crucible.providers.mcp.types import McpCallLog, McpError, McpPrompt, McpResource, McpResult, McpTool
from crucible.utils.json import Json


class McpManager:
    """Starts each server at `start` or at its first use. The caller is responsible for permission checks."""

    def __init__(
        self,
        servers: Mapping[str, McpServer],
        call_log: McpCallLog,
        root: Path,
        on_change: Callable[[ConnectionHealth], None] | None = None,
    ) -> None:
        self._call_log = call_log
        self._connections = {
            name: McpConnection(name, settings, call_log, root, on_change or (lambda _: None))
            for name, settings in servers.items()
        }

    def start(self) -> None:
        """Connect to every server in the background."""
        for connection in self._connections.values():
            connection.start()

    def get_health(self) -> list[ConnectionHealth]:
        return [connection.health for connection in self._connections.values()]

    async def list_tools(self) -> list[McpTool]:
        """Return all tools, including cached tools of servers that are down. Waits only on a cache miss."""
        self.start()
        for connection in self._connections.values():
            await connection.wait_for_capabilities()
        return [*connection.tools for connection in self._connections.values()]

    async def call_tool(
        self,
        server: str,
        tool: str,
        arguments: Json,
        *,
        session_id: str | None = None,
        task_id: str | None = None,
    ) -> McpResult:
        """Call `tool` on `server`, and record the call and its result in the call log."""
        connection = self._get_connection(server)
        if connection.is_tool_disabled(tool):
            raise UsageError(f"The tool {tool} is disabled.", f"Remove it from mcp.{server}.disabled_tools.")
        call_id = await self._call_log.start_call(server, tool, arguments, session_id, task_id)
        try:
            result = await connection.run_request(lambda session: session.call_tool(tool, arguments))
        except McpError as error:
            await self._call_log.finish_call(call_id, error.cause, failed=True)
            raise
        image_summaries = (f"({len(image.data):,} bytes of {image.mime_type})" for image in result.images)
        logged_text = "\n".join([result.text, *image_summaries])
        await self._call_log.finish_call(call_id, logged_text, failed=result.failed)
        return result

    def list_prompts(self) -> list[McpPrompt]:
        return [*connection.capabilities.prompts for connection in self._connections.values()]

    async def get_prompt(self, server: str, name: str, arguments: dict[str, str] | str) -> McpResult:
        """Render the prompt `name`. If `arguments` is a string, it is parsed as the operator's input."""
        connection = self._get_connection(server)
        await connection.wait_for_capabilities()
        prompt = next((prompt for prompt in connection.capabilities.prompts if prompt.name == name), None)
        if prompt is None:
            raise UsageError(f"The MCP server {server} has no prompt {name}.", "Type / to list the commands.")
        values = prompt.bind_arguments(arguments) if isinstance(arguments, str) else arguments
        result = await connection.run_request(lambda session: session.get_prompt(name, values))
        if result.failed:
            raise UsageError(
                f"The MCP server {server} rejected the prompt {name}: {result.text.rstrip('.')}.",
                "Check the prompt's arguments.",
            )
        return result

    def list_resource_servers(self) -> list[str]:
        return [
            name for name, connection in self._connections.items() if connection.capabilities.has_resources
        ]

    async def list_resources(self, server: str) -> list[McpResource]:
        return await self._get_connection(server).run_request(lambda session: session.list_resources())

    async def read_resource(self, server: str, uri: str) -> McpResult:
        return await self._get_connection(server).run_request(lambda session: session.read_resource(uri))

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    def _get_connection(self, server: str) -> McpConnection:
        connection = self._connections.get(server)
        if connection is None:
            names = ", ".join(self._connections) or "none"
            raise UsageError(f'"{server}" is not defined under `mcp`.', f"Configured servers: {names}.")
        if connection.settings.disabled:
            raise UsageError(f"The MCP server {server} is disabled.", f"Remove mcp.{server}.disabled.")
        return connection
