"""A session with one language server, for definitions, references and diagnostics."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from crucible.errors import UsageError
from crucible.processes import ChildProcess
from crucible.processes.jsonrpc import JsonRpcPeer
from crucible.providers.lsp.transport import LspTransport
from crucible.providers.lsp.types import Diagnostic, LspError, SourceLocation, decode_position, read_source
from crucible.utils.json import Json
from crucible.utils.text import truncate_to_line

_PUBLISH_TIMEOUT_SECONDS = 20
_DEBOUNCE_SECONDS = 0.3  # Some servers publish diagnostics twice: for syntax, and then for types.
_FLUSH_TIMEOUT_SECONDS = 2
_SHUTDOWN_TIMEOUT_SECONDS = 0.5
_SEVERITY_NAMES = {1: "error", 2: "warning", 3: "information", 4: "hint"}
_LANGUAGE_IDS_BY_EXTENSION = {  # Only where the protocol's language ID differs from the extension.
    **{"py": "python", "pyi": "python", "rs": "rust", "rb": "ruby", "cs": "csharp", "kt": "kotlin"},
    **{"js": "javascript", "mjs": "javascript", "cjs": "javascript", "jsx": "javascriptreact"},
    **{"ts": "typescript", "mts": "typescript", "cts": "typescript", "tsx": "typescriptreact"},
    **{"h": "c", "cc": "cpp", "cxx": "cpp", "hpp": "cpp", "hs": "haskell", "ex": "elixir", "exs": "elixir"},
    **{"sh": "shellscript", "md": "markdown", "yml": "yaml", "tf": "terraform", "ml": "ocaml"},
}
_CLIENT_CAPABILITIES: Json = {
    "textDocument": {
        "definition": {},
        "references": {},
        "diagnostic": {},
        "publishDiagnostics": {"versionSupport": True},
    }
}


class LspSession:
    """Handles one request at a time. Each request reopens its file, so the server sees what is on disk."""

    def __init__(self, child: ChildProcess) -> None:
        self._child = child
        self._peer = JsonRpcPeer(LspTransport(child), self._handle_notification, _handle_server_request)
        self._latest_publication: Json | None = None  # The last published diagnostics, for any file.
        self._supports_pull_diagnostics = False
        self._document_version = 0

    @property
    def is_running(self) -> bool:
        return self._child.is_running

    async def initialize(self, workspace: Path) -> None:
        params = {
            "processId": os.getpid(),
            "clientInfo": {"name": "crucible"},
            "rootUri": workspace.as_uri(),
            "workspaceFolders": [{"uri": workspace.as_uri(), "name": workspace.name}],
            "capabilities": _CLIENT_CAPABILITIES,
        }
        result = await self._peer.call_method("initialize", params)
        self._supports_pull_diagnostics = bool(result["capabilities"].get("diagnosticProvider"))
        self._peer.send_notification("initialized", {})

    async def find_locations(self, method: str, file: Path, position: Json) -> list[SourceLocation]:
        """Send the request `textDocument/{method}`, where `method` is `definition` or `references`."""
        with self._open_document(file) as document:
            params = {**document, "position": position, "context": {"includeDeclaration": True}}
            result = await self._peer.call_method(f"textDocument/{method}", params)
        return _parse_locations([result] if result and isinstance(result, dict) else result or [])

    async def get_diagnostics(self, file: Path) -> list[Diagnostic]:
        if self._supports_pull_diagnostics:
            with self._open_document(file) as document:
                items = (await self._peer.call_method("textDocument/diagnostic", document))["items"]
        else:
            items = await self._wait_for_diagnostics(file)
        lines = read_source(file).split("\n")
        return sorted(
            Diagnostic(
                *decode_position(lines, item["range"]["start"]),
                _SEVERITY_NAMES.get(item.get("severity"), "error"),
                item["message"],
                item.get("source") or "",
            )
            for item in items
        )

    async def shutdown(self) -> None:
        """Ask the server to exit. This reads no response, because another request may still be reading."""
        self._peer.send_request("shutdown")
        self._peer.send_notification("exit")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._child.wait(), _SHUTDOWN_TIMEOUT_SECONDS)

    @contextmanager
    def _open_document(self, file: Path) -> Iterator[Json]:
        self._document_version += 1
        extension = file.suffix.removeprefix(".").lower()
        item = {
            "uri": file.as_uri(),
            "languageId": _LANGUAGE_IDS_BY_EXTENSION.get(extension, extension),
            "version": self._document_version,
            "text": read_source(file),
        }
        self._peer.send_notification("textDocument/didOpen", {"textDocument": item})
        document = {"textDocument": {"uri": file.as_uri()}}
        try:
            yield document
        finally:
            self._peer.send_notification("textDocument/didClose", document)

    def _handle_notification(self, method: str, params: Json) -> None:
        if method == "textDocument/publishDiagnostics":
            self._latest_publication = params

    async def _receive_publication(self) -> Json:
        self._latest_publication = None
        while not self._latest_publication:
            await self._peer.handle_next_message()
        return self._latest_publication

    async def _wait_for_diagnostics(self, file: Path) -> list[Json]:
        # Closing a file makes the server publish an empty list for it, which would look like a clean result.
        # The response to any request, even an unknown one, arrives after that notification.
        with suppress(LspError, TimeoutError):
            await asyncio.wait_for(self._peer.call_method("$/crucible/flush", {}), _FLUSH_TIMEOUT_SECONDS)
        diagnostics: list[Json] | None = None
        with self._open_document(file), suppress(TimeoutError):
            async with asyncio.timeout(_PUBLISH_TIMEOUT_SECONDS) as deadline:
                while True:
                    params = await self._receive_publication()
                    version = params.get("version")
                    if _parse_uri(params["uri"]) == file and version in (None, self._document_version):
                        diagnostics = params["diagnostics"]
                        delay_seconds = (
                            _DEBOUNCE_SECONDS if diagnostics or version else _FLUSH_TIMEOUT_SECONDS
                        )
                        deadline.reschedule(asyncio.get_running_loop().time() + delay_seconds)
        if diagnostics is None:
            raise LspError(
                f"No diagnostics were published for {file.name} within {_PUBLISH_TIMEOUT_SECONDS}s.",
                "The file may still contain errors. Run the project's checks.",
            )
        return diagnostics


@asynccontextmanager
async def open_lsp_session(child: ChildProcess, workspace: Path) -> AsyncIterator[LspSession]:
    session = LspSession(child)
    try:
        await session.initialize(workspace)
        yield session
    finally:
        await session.shutdown()


async def _handle_server_request(method: str, params: Json) -> object:
    """Answer `workspace/configuration` with nulls, and acknowledge other requests, such as for progress."""
    return [None] * len(params.get("items", ())) if method == "workspace/configuration" else None


def _parse_uri(uri: str) -> Path:
    parts = urlsplit(uri)
    return Path(unquote(parts.path) if parts.scheme == "file" else uri)


def _parse_locations(items: list[Json]) -> list[SourceLocation]:
    @cache
    def read_lines(path: Path) -> list[str]:
        try:
            return read_source(path).split("\n")
        except UsageError:  # For example, the path is inside an archive.
            return []

    locations = set()
    for item in items:
        path = _parse_uri(item.get("uri") or item["targetUri"])
        lines = read_lines(path)
        line, column = decode_position(lines, (item.get("range") or item["targetSelectionRange"])["start"])
        text = truncate_to_line("".join(lines[line - 1 : line]), 200)
        locations.add(SourceLocation(path, line, column, text))
    return sorted(locations)
