"""The process that a client forks. It gives the connection to a running server, or becomes the server."""

import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Literal

from crucible import __version__
from crucible.config.background_processes import BackgroundProcess, list_background_processes
from crucible.config.project import Flags, Project, load_project
from crucible.errors import CrucibleError
from crucible.ui.remote.connection import (
    AttachRequest,
    ClientConnection,
    build_unresponsive_error,
    send_connection,
)
from crucible.ui.remote.failures import encode_failure
from crucible.utils.file_lock import FileLock
lazy from crucible.domain.session import SessionRecord
lazy from crucible.engine.client import EngineClient
lazy from crucible.ui.chat.server import run_server

# Without a session id, "continue" selects the latest session, and "attach" prefers any running one.
type LaunchMode = Literal["new", "continue", "attach"]
_EXIT_TIMEOUT_SECONDS = 30
_EXIT_POLL_SECONDS = 0.05


def launch_server(
    client_socket: socket.socket,
    terminal_descriptor: int,
    flags: Flags,
    mode: LaunchMode,
    session_id: str | None,
) -> None:
    request = AttachRequest(dict(os.environ), sys.stdout.encoding, _format_flags(flags), session_id)
    connection = ClientConnection(client_socket, terminal_descriptor, request)
    try:
        project = load_project(flags)
        # Of two terminals that resume a session at once, the second waits to attach to the first's server.
        resume_lock = FileLock(project.data_dir / "locks" / "resume")
        is_resuming = mode != "new" or session_id is not None
        if is_resuming and not project.untrusted and project.data_dir.is_dir():
            resume_lock.acquire(wait=True)
        if not connection.has_client_exited and not _attach_to_server(connection, project, mode):
            run_server(connection, project, should_resume=mode != "new", on_listed=resume_lock.release)
    except Exception as error:  # noqa: BLE001  This process has no stderr.
        with suppress(OSError):
            client_socket.sendall(encode_failure(error))


def _format_flags(flags: Flags) -> list[str]:
    values = asdict(flags) | {"no-worktree": flags.worktree is False}
    return [f"--{name}" for name, value in values.items() if value is True]


def select_server(
    servers: Sequence[BackgroundProcess],
    mode: LaunchMode,
    session_id: str | None,
    find_latest_session: Callable[[], SessionRecord | None],
) -> BackgroundProcess | None:
    """Return the one of `servers`, which are oldest first, that has the requested session open."""
    if session_id is not None:
        matches = [server for server in servers if server.has_session(session_id)]
        return matches[0] if len(matches) == 1 else None
    if mode == "new" or not servers:
        return None
    detached_servers = [server for server in servers if not server.terminal_count]
    if mode == "attach":
        return (detached_servers or servers)[-1]
    latest = find_latest_session()
    # A session has no stored record until its first message, but it can already be running tasks.
    matches = [server for server in servers if latest and server.has_session(latest.id)]
    matches += [server for server in detached_servers if not latest or server.started_at > latest.updated]
    return matches[-1] if matches else None


def _attach_to_server(connection: ClientConnection, project: Project, mode: LaunchMode) -> bool:
    """Return whether a running server accepted `connection`. Wait for one that is exiting."""

    def find_latest_session() -> SessionRecord | None:
        with closing(EngineClient(project)) as client:
            return next(iter(client.sessions.list_recent_sessions(1)), None)

    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    while True:
        servers = [record for record in list_background_processes(project.data_dir) if record.session_ids]
        if not (server := select_server(servers, mode, connection.request.session_id, find_latest_session)):
            return False
        if server.version != __version__:
            session_id = server.session_ids[0]
            raise CrucibleError(
                f"The server of session {session_id} is Crucible {server.version}, "
                f"and this client is {__version__}.",
                f"Wait for its tasks, or end it with `crucible stop {session_id}`, then attach again.",
            )
        if send_connection(connection, server):
            return True
        if time.monotonic() > deadline:
            raise build_unresponsive_error(server)
        time.sleep(_EXIT_POLL_SECONDS)
