"""Serialize a station's MCP servers to the `mcpServers` JSON that Claude Code and Copilot accept."""

import json
from collections.abc import Mapping

from crucible.config.providers import McpServer


def list_disabled_tools(servers: Mapping[str, McpServer]) -> list[tuple[str, str]]:
    """Return the name of the server and of the tool. A setting may use the supervisor's prefixed name."""
    return [
        (name, tool.removeprefix(f"mcp_{name}_"))
        for name, server in servers.items()
        for tool in server.disabled_tools
    ]


def list_unrequested_servers(user_servers: object, servers: Mapping[str, McpServer]) -> list[str]:
    """Return the names in `user_servers`, a table from a CLI's own settings, that `servers` lacks."""
    return [name for name in user_servers if name not in servers] if isinstance(user_servers, dict) else []


def build_mcp_config(servers: Mapping[str, McpServer], **extra_fields: object) -> tuple[str, dict[str, str]]:
    """Return the JSON and the environment variables that it references.

    Values that may be secret are passed in variables, because every local user can read a process's argv.
    """
    variables: dict[str, str] = {}

    def create_reference(value: str) -> str:
        name = f"CRUCIBLE_MCP_{len(variables)}"
        variables[name] = value
        return f"${{{name}}}"

    def build_entry(server: McpServer) -> dict[str, object]:
        if server.type == "stdio":
            env = {name: create_reference(value) for name, value in server.env.items()}
            return {"type": "stdio", "command": server.command, "args": server.args, "env": env}
        headers = {name: create_reference(value) for name, value in server.headers.items()}
        return {"type": server.type, "url": create_reference(server.url or ""), "headers": headers}

    entries = {name: {**build_entry(server), **extra_fields} for name, server in servers.items()}
    return json.dumps({"mcpServers": entries}), variables
