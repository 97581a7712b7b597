"""The MCP client. The SDK is imported only once a server is started."""

from crucible.providers.health import ConnectionHealth
from crucible.providers.mcp.manager import McpManager
from crucible.providers.mcp.types import (
    McpCallLog,
    McpError,
    McpImage,
    McpPrompt,
    McpPromptArgument,
    McpResource,
    McpResult,
    McpTool,
)

__all__ = [
    "ConnectionHealth",
    "McpCallLog",
    "McpError",
    "McpImage",
    "McpManager",
    "McpPrompt",
    "McpPromptArgument",
    "McpResource",
    "McpResult",
    "McpTool",
]
