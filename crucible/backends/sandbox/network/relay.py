"""Copy TCP streams and UDP datagrams between a sandbox's sockets and sockets of the host."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

type Endpoint = tuple[str, int]  # An IP address and a port.

_CHUNK_BYTES = 256 * 1024
_MAX_DATAGRAM_BYTES = 65535
_MAX_UDP_SOCKET_COUNT = 128  # UDP has no end of stream, so the least recently used socket is closed.
_FLUSH_TIMEOUT_SECONDS = 1


class Relay:
    """Owns the tasks and the UDP sockets that carry one sandbox's traffic."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._pending_uploads: set[asyncio.Future[None]] = set()
        self._udp_sockets: dict[tuple[Endpoint, Endpoint], socket.socket] = {}  # By client and destination.

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine, eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def relay_stream(
        self, client: socket.socket, upstream: socket.socket | Callable[[], Awaitable[socket.socket]]
    ) -> None:
        """Copy data in both directions, then close both sockets. A callable opens the upstream socket."""
        upload_finished = self._loop.create_future()
        self._pending_uploads.add(upload_finished)
        upload_finished.add_done_callback(self._pending_uploads.discard)
        sockets = [client]
        try:
            if callable(upstream):
                upstream = await upstream()
            sockets.append(upstream)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._copy_stream(upstream, client))
                await self._copy_stream(client, upstream)
                upload_finished.cancel()
        except* OSError:  # Reset both connections, so that neither peer sees a normal end of stream.
            for connection in sockets:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        finally:
            upload_finished.cancel()
            for connection in sockets:
                connection.close()

    def relay_datagram(
        self, server: socket.socket, client: Endpoint, destination: Endpoint, data: bytes
    ) -> None:
        """Send `data` to `destination`, and send the replies to `client` from the socket `server`."""
        key = (client, destination)
        with suppress(OSError):
            upstream = self._udp_sockets.pop(key, None) or _create_socket(destination, socket.SOCK_DGRAM)
            self._udp_sockets[key] = upstream
            if len(self._udp_sockets) > _MAX_UDP_SOCKET_COUNT:
                self.close_socket(self._udp_sockets.pop(next(iter(self._udp_sockets))))
            upstream.connect(destination)
            self._loop.add_reader(upstream, _copy_datagram, upstream, server, client)
            upstream.send(data)

    def close_socket(self, watched_socket: socket.socket) -> None:
        self._loop.remove_reader(watched_socket)
        watched_socket.close()

    async def flush_uploads(self) -> None:
        """Wait for the data that the sandbox sent just before it exited."""
        if self._pending_uploads:
            await asyncio.wait(self._pending_uploads, timeout=_FLUSH_TIMEOUT_SECONDS)

    async def close(self) -> None:
        for upstream in self._udp_sockets.values():
            self.close_socket(upstream)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _copy_stream(self, source: socket.socket, destination: socket.socket) -> None:
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := await self._loop.sock_recv(source, _CHUNK_BYTES):
            try:
                await self._loop.sock_sendall(destination, chunk)
            except ConnectionError:  # The other direction may still have a response to deliver.
                return
            await asyncio.sleep(0)  # Neither call yields to the event loop while its socket is ready.
        with suppress(OSError):
            destination.shutdown(socket.SHUT_WR)


async def connect_socket(destination: Endpoint) -> socket.socket:
    upstream = _create_socket(destination, socket.SOCK_STREAM)
    try:
        await asyncio.get_running_loop().sock_connect(upstream, destination)
    except BaseException:
        upstream.close()
        raise
    return upstream


async def exchange_datagram(destination: Endpoint, data: bytes) -> bytes:
    with _create_socket(destination, socket.SOCK_DGRAM) as upstream:
        upstream.connect(destination)
        upstream.send(data)
        return await asyncio.get_running_loop().sock_recv(upstream, _MAX_DATAGRAM_BYTES)


def _create_socket(destination: Endpoint, socket_type: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in destination[0] else socket.AF_INET
    return socket.socket(family, socket_type | socket.SOCK_NONBLOCK)


def _copy_datagram(upstream: socket.socket, server: socket.socket, client: Endpoint) -> None:
    with suppress(OSError):
        server.sendto(upstream.recv(_MAX_DATAGRAM_BYTES), client)
