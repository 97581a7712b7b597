"""A session with one MCP server, which converts the SDK's types and errors to Crucible's."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx2
import mcp_types
from mcp import Client
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from crucible import __version__
from crucible.config.providers import McpServer
from crucible.providers.mcp.transports import create_transport, describe_http_status, describe_missing_login
from crucible.providers.mcp.types import (
    McpCapabilities,
    McpImage,
    McpPrompt,
    McpPromptArgument,
    McpResource,
    McpResult,
    McpTool,
)
from crucible.utils.json import Json

_MAX_PAGES = 100
_RESUBSCRIBE_DELAY_SECONDS = 5
# The SDK raises the last two for invalid responses.
_RESPONSE_ERRORS = (MCPError, OAuthError, ValueError, RuntimeError)
_STREAM_CLOSED_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError)
_SESSION_ERRORS = (*_RESPONSE_ERRORS, *_STREAM_CLOSED_ERRORS, OSError, httpx2.HTTPError)


class McpSession:
    """Each method raises `ConnectionError` if the server has disconnected."""

    def __init__(self, server_name: str, client: Client) -> None:
        self._server_name = server_name
        self._client = client

    async def fetch_capabilities(self) -> McpCapabilities:
        """Fetch the tools and prompts. This always sends a request, so it is also a liveness probe."""
        client, supported = self._client, self._client.server_capabilities
        tools = {tool.name: tool for page in await _fetch_pages(client.list_tools) for tool in page.tools}
        prompt_pages = await _fetch_pages(client.list_prompts) if supported.prompts else []
        return McpCapabilities(
            tuple(
                McpTool(self._server_name, tool.name, tool.description or "", tool.input_schema)
                for tool in tools.values()
            ),
            tuple(self._convert_prompt(prompt) for page in prompt_pages for prompt in page.prompts),
            has_resources=supported.resources is not None,
        )

    async def call_tool(self, tool: str, arguments: Json) -> McpResult:
        try:
            result = await self._client.call_tool(tool, arguments)
            items = list(_convert_blocks(result.content))
            if result.structured_content is not None and not any(isinstance(item, str) for item in items):
                items.insert(0, json.dumps(result.structured_content))
            return _build_result(items, failed=result.is_error)
        except _RESPONSE_ERRORS as error:
            return _build_error_result(error)

    async def get_prompt(self, name: str, arguments: dict[str, str]) -> McpResult:
        try:
            result = await self._client.get_prompt(name, arguments)
            return _build_result(_convert_blocks(message.content for message in result.messages))
        except _RESPONSE_ERRORS as error:
            return _build_error_result(error)

    async def read_resource(self, uri: str) -> McpResult:
        try:
            return _build_result(map(_convert_resource, (await self._client.read_resource(uri)).contents))
        except _RESPONSE_ERRORS as error:
            return _build_error_result(error)

    async def list_resources(self) -> list[McpResource]:
        try:
            resources = [*page.resources for page in await _fetch_pages(self._client.list_resources)]
            template_pages = await _fetch_pages(self._client.list_resource_templates)
        except _RESPONSE_ERRORS as error:
            raise ConnectionError(str(error)) from None
        templates = [*page.resource_templates for page in template_pages]
        return [
            *(McpResource(str(item.uri), item.name, item.description or "") for item in resources),
            *(McpResource(item.uri_template, item.name, item.description or "") for item in templates),
        ]

    def _convert_prompt(self, prompt: mcp_types.Prompt) -> McpPrompt:
        arguments = tuple(
            McpPromptArgument(argument.name, argument.description or "", bool(argument.required))
            for argument in prompt.arguments or ()
        )
        return McpPrompt(self._server_name, prompt.name, prompt.description or "", arguments)


@asynccontextmanager
async def open_mcp_session(
    name: str, server: McpServer, root: Path, request_probe: Callable[[], None]
) -> AsyncIterator[McpSession]:
    """Connect to `server`, and call `request_probe` whenever its capabilities or health may have changed.

    Raises `ConnectionError` if the connection fails.
    """
    failure_reasons: list[str] = []

    def on_failure(reason: str) -> None:
        failure_reasons.append(reason)
        request_probe()

    async def on_message(message: object) -> None:
        if isinstance(
            message,
            mcp_types.ToolListChangedNotification | mcp_types.PromptListChangedNotification | Exception,
        ):
            request_probe()

    client = Client(
        await asyncio.to_thread(create_transport, name, server, root, on_failure),
        client_info=mcp_types.Implementation(name="crucible", version=__version__),
        message_handler=on_message,
        mode="legacy" if server.type == "sse" else "auto",
        cache=None,
        validate_tool_results=False,  # The tool has already run, so the model must see its result.
    )
    try:
        async with client, asyncio.TaskGroup() as tasks:
            listener = tasks.create_task(_listen_for_changes(client, request_probe))
            yield McpSession(name, client)
            listener.cancel()
    except* _SESSION_ERRORS as group:
        raise ConnectionError(
            failure_reasons[0] if failure_reasons else _describe_error(name, group)
        ) from None


async def _listen_for_changes(client: Client, request_probe: Callable[[], None]) -> None:
    """Subscribe to list changes. Since protocol version 2026-07-28, only subscribers are notified."""
    supported = client.server_capabilities
    if not any(feature and feature.list_changed for feature in (supported.tools, supported.prompts)):
        return
    with suppress(ListenNotSupportedError, MCPError, OAuthError, TimeoutError):
        while True:
            with suppress(SubscriptionLost):
                async with client.listen(tools_list_changed=True, prompts_list_changed=True) as changes:
                    request_probe()  # A change before the subscription is not replayed.
                    async for _ in changes:
                        request_probe()
            await asyncio.sleep(_RESUBSCRIBE_DELAY_SECONDS)


def _describe_error(name: str, error: BaseException) -> str:
    match error:
        case BaseExceptionGroup():
            return _describe_error(name, error.exceptions[0])
        case AuthorizationRequiredError():
            return f"the server {describe_missing_login(name)}"
        case FileNotFoundError():
            return f"executable not found: {error.filename}"
        case httpx2.HTTPStatusError():  # `str(error)` includes the URL, which may contain a secret.
            return describe_http_status(name, error.response)
    return str(error) or type(error).__name__


async def _fetch_pages[Page: mcp_types.PaginatedResult](
    fetch_page: Callable[..., Awaitable[Page]],
) -> list[Page]:
    """Fetch up to `_MAX_PAGES` pages. The result is empty if the server does not implement the method."""
    pages: list[Page] = []
    try:
        while not pages or (pages[-1].next_cursor and len(pages) < _MAX_PAGES):
            pages.append(await fetch_page(cursor=pages[-1].next_cursor if pages else None))
    except MCPError as error:
        if error.code != mcp_types.METHOD_NOT_FOUND:
            raise
    return pages


def _build_error_result(error: Exception) -> McpResult:
    """Return a failed result for `error`, or raise `ConnectionError` if it indicates a disconnection."""
    if isinstance(error, ConnectionClosedError | SessionNotFoundError | OAuthError):
        raise ConnectionError(str(error))
    return McpResult(str(error), failed=True)


def _build_result(items: Iterable[str | McpImage], *, failed: bool = False) -> McpResult:
    items = list(items)
    text = "\n\n".join(item for item in items if isinstance(item, str))
    return McpResult(text, tuple(item for item in items if isinstance(item, McpImage)), failed)


def _convert_blocks(blocks: Iterable[mcp_types.ContentBlock]) -> Iterator[str | McpImage]:
    for block in blocks:
        match block:
            case mcp_types.TextContent():
                yield block.text
            case mcp_types.ImageContent() | mcp_types.AudioContent():
                yield _decode_blob(block.mime_type, block.data)
            case mcp_types.EmbeddedResource():
                yield _convert_resource(block.resource)
            case mcp_types.ResourceLink():
                yield f"Resource {block.name}: {block.uri}"


def _convert_resource(
    resource: mcp_types.TextResourceContents | mcp_types.BlobResourceContents,
) -> str | McpImage:
    if isinstance(resource, mcp_types.TextResourceContents):
        return resource.text
    return _decode_blob(resource.mime_type or "application/octet-stream", resource.blob)


def _decode_blob(mime_type: str, base64_data: str) -> str | McpImage:
    data = base64.b64decode(base64_data)
    if mime_type.startswith("image/"):
        return McpImage(mime_type, data)
    if mime_type.startswith("text/") or mime_type.endswith(("json", "xml")):
        return data.decode(errors="replace")
    return f"({len(data):,} bytes of {mime_type}, which cannot be displayed)"
