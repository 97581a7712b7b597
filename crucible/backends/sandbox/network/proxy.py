"""An HTTP proxy that applies the allow-list, and continues through the operator's own proxy."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

import h11

from crucible.backends.sandbox.network.egress import EgressFilter, HostDeniedError
from crucible.backends.sandbox.network.upstream_proxy import Streams, UpstreamProxy, select_upstream_proxy
from crucible.utils.hosts import parse_url_endpoint

_CHUNK_BYTES = 256 * 1024
_HOP_HEADERS = (b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive", b"host")


async def serve_proxy_client(client: socket.socket, egress: EgressFilter) -> None:
    """Serve one request. A later one on the same connection could name another host, so it is dropped."""
    reader, writer = await asyncio.open_connection(sock=client)
    parser = h11.Connection(h11.SERVER)
    try:
        if isinstance(request := await _read_event(parser, reader), h11.Request):
            await _relay_request(request, parser, (reader, writer), egress)
    except* OSError, h11.ProtocolError:
        writer.transport.abort()
    finally:
        writer.close()


async def _relay_request(
    request: h11.Request, parser: h11.Connection, client: Streams, egress: EgressFilter
) -> None:
    reader, writer = client
    is_tunnel = request.method == b"CONNECT"
    url = f"https://{request.target.decode()}" if is_tunnel else request.target.decode()
    if not (is_tunnel or url.startswith("http://")) or not (endpoint := parse_url_endpoint(url)):
        return _write_error(writer, "400 Bad Request", "The request's target must be an absolute http URL.")
    try:
        await egress.authorize(*endpoint)
        proxy = select_upstream_proxy(egress.env, "https" if is_tunnel else "http", *endpoint)
        forwarding_proxy = proxy if proxy and proxy.is_http and not is_tunnel else None
        if forwarding_proxy:
            upstream = await forwarding_proxy.connect()
        elif proxy:
            upstream = await proxy.open_tunnel(*endpoint)
        else:
            upstream = await asyncio.open_connection(sock=await egress.connect(*endpoint))
    except HostDeniedError as error:  # Some clients show only the reason phrase.
        return _write_error(writer, f"403 {error}", f"Crucible's sandbox denied this request. {error}.")
    except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
        return _write_error(writer, "502 Bad Gateway", f"Cannot connect to {endpoint[0]}: {error}")
    upstream_reader, upstream_writer = upstream
    try:
        async with asyncio.TaskGroup() as group:
            if is_tunnel:
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                upstream_writer.write(parser.trailing_data[0])
                upload = group.create_task(_copy_stream(reader, upstream_writer))
            else:
                head = _build_upstream_request(request, endpoint, forwarding_proxy)
                upload = group.create_task(_forward_request(head, parser, reader, upstream_writer))
            await _copy_stream(upstream_reader, writer)
            upload.cancel()
    finally:
        upstream_writer.close()


def _build_upstream_request(
    request: h11.Request, endpoint: tuple[str, int], proxy: UpstreamProxy | None
) -> h11.Request:
    """Rebuild the target from the authorized `endpoint`, which another URL parser cannot read differently."""
    host, port = endpoint
    parts = urlsplit(request.target.decode())
    authority = (f"[{host}]" if ":" in host else host) + ("" if port == 80 else f":{port}")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    added_headers: Mapping[str, str] = {"Host": authority, "Connection": "close"}
    if proxy:
        target, added_headers = f"http://{authority}{target}", {**added_headers, **proxy.headers}
    headers = [(name.encode(), value.encode()) for name, value in added_headers.items()]
    headers += (item for item in request.headers.raw_items() if item[0].lower() not in _HOP_HEADERS)
    return h11.Request(method=request.method, target=target, headers=headers)


async def _forward_request(
    head: h11.Request, parser: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    serializer = h11.Connection(h11.CLIENT)
    event: h11.Event = head
    with suppress(ConnectionError):  # The server may respond before it has read the body.
        while True:
            writer.write(serializer.send(event) or b"")
            await writer.drain()
            if isinstance(event, h11.EndOfMessage):
                return
            event = await _read_event(parser, reader)


async def _read_event(parser: h11.Connection, reader: asyncio.StreamReader) -> h11.Event:
    while not isinstance(event := parser.next_event(), h11.Event):
        parser.receive_data(await reader.read(_CHUNK_BYTES))
    return event


async def _copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(_CHUNK_BYTES):
        writer.write(chunk)
        await writer.drain()
    if writer.can_write_eof():
        with suppress(OSError):
            writer.write_eof()
    else:
        writer.close()


def _write_error(writer: asyncio.StreamWriter, status: str, message: str) -> None:
    body = f"{message}\n".encode()
    headers = f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
    writer.write(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body)
