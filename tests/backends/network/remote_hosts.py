"""Servers that stand for other hosts. They require a new network and mount namespace.

The documentation prefixes are routed to that namespace's loopback interface, so no packet leaves it. Every
name under `.test` resolves to `REMOTE_ADDRESS`.
"""

import asyncio
import socket
import ssl
import subprocess
from contextlib import AsyncExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler

from crucible.backends.sandbox.network.dns import NAME_ERROR, NO_ERROR, parse_query

OWN_ADDRESS, REMOTE_ADDRESS, REMOTE_IPV6_ADDRESS = "198.51.100.1", "192.0.2.7", "2001:db8:2::7"
NAMESERVER_ADDRESSES = {"remote": "192.0.2.53", "local": "127.0.0.53"}
ECHO_PORT = 7
_INTERFACE_COMMANDS = f"""link set lo up
address add {OWN_ADDRESS}/32 dev lo
address add 2001:db8:1::1/128 dev lo
route add local 192.0.2.0/24 dev lo src {OWN_ADDRESS}
route add local 2001:db8:2::/64 dev lo
"""
_IP_FREEBIND = 15
_CERTIFICATE_NAMES = ("model", "allowed", "denied", "index", "files", "npm", "git")


def configure_namespace(directory):
    """Set up the interface and the resolver, and create a certificate authority in `directory`."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    subprocess.run(["ip", "-batch", "-"], input=_INTERFACE_COMMANDS, text=True, check=True)
    (directory / "resolv.conf").touch()
    subprocess.run(["mount", "--bind", directory / "resolv.conf", "/etc/resolv.conf"], check=True)
    names = ",".join(f"DNS:{name}.test" for name in _CERTIFICATE_NAMES)
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    script = (
        f"{command} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign && "
        f"{command} -subj /CN=host -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    )
    subprocess.run(script, shell=True, cwd=directory, check=True, capture_output=True)


def bind_socket(address, port, socket_type=socket.SOCK_STREAM):
    server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket_type)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # No interface has the address.
    server.bind((address, port))
    return server


async def send_greeting_response(reader, writer):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.0 200 OK\r\n\r\nhello\n")
    writer.close()


async def copy_stream(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
    writer.close()


async def relay_streams(reader, writer, host, port, initial_data=b""):
    upstream_reader, upstream_writer = await asyncio.open_connection(host, port)
    upstream_writer.write(initial_data)
    await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))


class RemoteHosts(AsyncExitStack):
    """A nameserver, echo servers, and a web server on ports 80 and 443 for the files in `document_root`."""

    def __init__(self, directory, document_root):
        super().__init__()
        self.directory, self.document_root = directory, document_root
        self.queried_names, self.requests, self.proxy_requests = set(), [], []
        self.model_port = None  # The loopback port that serves model.test.

    async def start_servers(self):
        self.select_nameserver("remote")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.directory / "host.pem", self.directory / "host.key")
        await self.start_server(self._serve_http, REMOTE_ADDRESS, 80)
        await self.start_server(self._serve_http, REMOTE_ADDRESS, 443, ssl=context)
        for address in (REMOTE_ADDRESS, REMOTE_IPV6_ADDRESS):
            await self.start_server(copy_stream, address, ECHO_PORT)
            self._serve_datagrams(address, ECHO_PORT, lambda data: data)
        for address in NAMESERVER_ADDRESSES.values():
            self._serve_datagrams(address, 53, self._answer_query)

    def select_nameserver(self, location):
        text = f"nameserver {NAMESERVER_ADDRESSES[location]}\nsearch corporate.example\n"
        (self.directory / "resolv.conf").write_text(text)

    async def start_server(self, handler, address, port, **options):
        server = await asyncio.start_server(handler, sock=bind_socket(address, port), **options)
        self.callback(server.abort_clients)
        self.callback(server.close)

    async def serve_http_proxy(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        self.proxy_requests.append(head.decode())
        method, target, remainder = head.split(b" ", 2)
        if method == b"CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await relay_streams(reader, writer, REMOTE_ADDRESS, int(target.split(b":")[1]))
        else:
            request = b"%s /%s %s" % (method, target.split(b"/", 3)[3], remainder)
            await relay_streams(reader, writer, REMOTE_ADDRESS, 80, request)

    async def serve_socks_proxy(self, reader, writer):
        async def read_field():
            return (await reader.readexactly((await reader.readexactly(1))[0])).decode()

        assert await reader.readexactly(3) == b"\5\1\2"
        writer.write(b"\5\2")
        await reader.readexactly(1)
        credentials = f"{await read_field()}:{await read_field()}"
        writer.write(b"\1\0")
        assert await reader.readexactly(4) == b"\5\1\0\3"
        self.proxy_requests.append(f"{await read_field()} {credentials}")
        port = int.from_bytes(await reader.readexactly(2))
        writer.write(b"\5\0\0\1" + bytes(6))
        await relay_streams(reader, writer, REMOTE_ADDRESS, port)

    async def _serve_http(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, OSError):
            head = await reader.readuntil(b"\r\n\r\n")
            self.requests.append(head.decode())
            if b"model.test" in head:
                return await relay_streams(reader, writer, "127.0.0.1", self.model_port, head)
            path = self.document_root / head.split()[1].decode().partition("?")[0].lstrip("/")
            path = path / "index.html" if path.is_dir() else path
            status, body = ("200 OK", path.read_bytes()) if path.is_file() else ("404 Not Found", b"")
            content_type = SimpleHTTPRequestHandler.extensions_map.get(path.suffix, "text/html")
            headers = f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\nConnection: close"
            writer.write(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode())
            writer.write(b"" if head.startswith(b"HEAD") else body)
        return writer.close()

    def _serve_datagrams(self, address, port, build_reply):
        def send_reply(server):
            data, peer = server.recvfrom(4096)
            server.sendto(build_reply(data), peer)

        server, loop = (
            self.enter_context(bind_socket(address, port, socket.SOCK_DGRAM)),
            asyncio.get_running_loop(),
        )
        loop.add_reader(server, partial(send_reply, server))
        self.callback(loop.remove_reader, server)

    def _answer_query(self, data):
        query = parse_query(data)
        self.queried_names.add(query.name)
        if not query.name.endswith(".test"):
            return query.build_response(NAME_ERROR)
        return query.build_response(NO_ERROR, [REMOTE_ADDRESS] if query.family == socket.AF_INET else [])
