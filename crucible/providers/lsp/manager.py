"""Selects the language server for a file, and runs one instance per workspace."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from crucible.config.interpolation import interpolate_argv
from crucible.config.providers import LanguageServer
from crucible.errors import UsageError
from crucible.processes import get_environment_without_keys, spawn_process
from crucible.providers.health import ConnectionHealth
from crucible.providers.lsp.session import LspSession, open_lsp_session
from crucible.providers.lsp.types import Diagnostic, LspError, SourceLocation, find_symbol, read_source

REQUEST_TIMEOUT_SECONDS = 60  # The first response is delayed while the server indexes the workspace.
type _SessionKey = tuple[str, Path]  # The server name and the workspace root.


class LspManager:
    def __init__(self, servers: Mapping[str, LanguageServer], root: Path) -> None:
        self._servers = servers
        self._root = root
        self._health = {name: ConnectionHealth(name, "idle") for name in servers}
        self._request_locks = {name: asyncio.Lock() for name in servers}
        self._sessions: dict[_SessionKey, tuple[LspSession, AsyncExitStack]] = {}

    def get_health(self) -> list[ConnectionHealth]:
        return list(self._health.values())

    async def find_definition(self, path: Path, line: int | None, symbol: str) -> list[SourceLocation]:
        """Find the definition of `symbol` on `line`, or of its first occurrence if `line` is None."""
        return await self._find_locations("definition", path, line, symbol)

    async def find_references(self, path: Path, line: int | None, symbol: str) -> list[SourceLocation]:
        return await self._find_locations("references", path, line, symbol)

    async def get_diagnostics(self, path: Path) -> list[Diagnostic]:
        return await self._run_request(path, lambda session, file: session.get_diagnostics(file))

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop_session, list(self._sessions)))

    async def _find_locations(
        self, method: str, path: Path, line: int | None, symbol: str
    ) -> list[SourceLocation]:
        position = find_symbol(read_source(self._root / path), line, symbol)
        return await self._run_request(
            path, lambda session, file: session.find_locations(method, file, position)
        )

    async def _run_request[T](self, path: Path, request: Callable[[LspSession, Path], Awaitable[T]]) -> T:
        file = (self._root / path).resolve()
        name = self._select_server(file)
        key = (name, self._find_workspace_root(file, self._servers[name]))
        async with self._request_locks[name]:
            try:
                async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                    return await request(await self._ensure_session(key), file)
            except FileNotFoundError as error:
                reason = f"executable not found: {error.filename}"
            except TimeoutError:
                reason = f"the request timed out after {REQUEST_TIMEOUT_SECONDS}s"
            except ConnectionError as error:
                reason = str(error).rstrip(".")
            await self._stop_session(key)
            self._health[name] = ConnectionHealth(name, "down", reason)
            raise LspError(f"The language server {name} failed: {reason}.", f"Check lsp.{name}.command.")

    async def _ensure_session(self, key: _SessionKey) -> LspSession:
        name, workspace = key
        if key in self._sessions and not self._sessions[key][0].is_running:
            await self._stop_session(key)
        if key not in self._sessions:
            server = self._servers[name]
            argv = await asyncio.to_thread(
                interpolate_argv, [server.command or "", *server.args], f"lsp.{name}.command"
            )
            async with AsyncExitStack() as stack:
                child = await stack.enter_async_context(
                    spawn_process(argv, cwd=self._root, env=get_environment_without_keys())
                )
                session = await stack.enter_async_context(open_lsp_session(child, workspace))
                self._sessions[key] = (session, stack.pop_all())
            self._health[name] = ConnectionHealth(name, "ready")
        return self._sessions[key][0]

    async def _stop_session(self, key: _SessionKey) -> None:
        if key in self._sessions:
            _, exit_stack = self._sessions.pop(key)
            await exit_stack.aclose()

    def _select_server(self, file: Path) -> str:
        """Return the server for `file`. A server without `filetypes` matches any file, as a fallback."""
        dotted_name = f".{file.name.casefold()}"
        for name, server in sorted(self._servers.items(), key=lambda item: not item[1].filetypes):
            suffixes = tuple(f".{filetype.strip().lstrip('*.').casefold()}" for filetype in server.filetypes)
            if not suffixes or dotted_name.endswith(suffixes):
                return name
        raise UsageError(
            f"No language server is configured for {file.name}.", "Add one under `lsp`, with its `filetypes`."
        )

    def _find_workspace_root(self, file: Path, server: LanguageServer) -> Path:
        patterns = [marker.lstrip("/") for marker in server.root_markers if marker.strip("./")]
        for directory in file.parents:
            if directory.is_relative_to(self._root) and any(
                any(directory.glob(pattern)) for pattern in patterns
            ):
                return directory
        return self._root
