"""Give one process tree its own ports, forward the host's services, and relay its other traffic."""

import asyncio
import marshal
import resource
import socket
from contextlib import suppress
from functools import lru_cache, partial
from typing import Self

from crucible.backends.sandbox.network.dns import DNS_PORT, DnsQuery, parse_query
from crucible.backends.sandbox.network.egress import EgressFilter
from crucible.backends.sandbox.network.gateway import GATEWAY_PORT, Gateway
from crucible.backends.sandbox.network.host import (
    list_host_addresses,
    list_nameserver_sockets,
    list_tcp_listeners,
)
from crucible.backends.sandbox.network.relay import Endpoint, Relay, connect_socket
from crucible.backends.sandbox.network.reserved_ports import list_reserved_ports
from crucible.backends.sandbox.network.resolver import Resolver
from crucible.backends.sandbox.network.rules import list_local_proxy_ports
from crucible.processes.network_namespace import SocketSpec
from crucible.utils.concurrency import wait_for_next_tick
from crucible.utils.hosts import is_loopback_host
lazy from crucible.backends.sandbox.network.proxy import serve_proxy_client

PROXY_PORT = 64919  # Like the gateway's port, above the range of ephemeral ports.
_LISTENER_POLL_INTERVAL_SECONDS = 0.1
_MIN_OPEN_FILE_LIMIT = 8192  # Each sandbox needs a descriptor for each forwarded port and connection.
_MAX_DATAGRAM_BYTES = 65535
_WILDCARD_ADDRESSES: dict[int, str] = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}


@lru_cache(maxsize=1)
def _read_host_ports(_tick: int) -> tuple[set[SocketSpec], set[int]]:
    """Return the listeners and the reserved ports, which are read once for all namespaces."""
    return list_tcp_listeners(), list_reserved_ports()


class PrivateNetwork:
    """An async context manager. The process that has `namespace_channel` opens the namespace's sockets."""

    def __init__(self, egress: EgressFilter) -> None:
        _raise_open_file_limit()
        self._egress, self._resolver = egress, Resolver(egress)
        self._is_filtered, self._is_routed = egress.rules.is_filtered, egress.rules.mode == "routed"
        addresses = list_host_addresses() if self._is_routed else []
        self._gateway_specs: set[SocketSpec] = {
            (family, socket_type.value, _WILDCARD_ADDRESSES[family], GATEWAY_PORT, True)
            for family, _ in addresses
            for socket_type in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        }
        self._permanent_specs = self._gateway_specs | (
            list_nameserver_sockets() if self._is_routed else set()
        )
        # A tool's config file may name the operator's proxy too, so Crucible's also takes over that port.
        self._proxy_ports = {PROXY_PORT, *list_local_proxy_ports(egress.env)} if self._is_filtered else set()
        self._permanent_specs |= {
            (socket.AF_INET.value, socket.SOCK_STREAM.value, "127.0.0.1", port, False)
            for port in self._proxy_ports
        }
        self._requested_specs = self._list_required_specs(list_tcp_listeners(), list_reserved_ports())
        self._sockets: dict[SocketSpec, socket.socket] = {}
        self._relay = Relay()
        self._gateway: Gateway | None = None
        self._channel, self.namespace_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        self._channel.send(marshal.dumps((addresses, list(self._requested_specs))))

    async def __aenter__(self) -> Self:
        asyncio.get_running_loop().add_reader(self._channel, self._receive_descriptors)
        if self._is_routed:
            self._relay.start_task(self._track_host_listeners())
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        try:
            self._receive_descriptors()
            if self._gateway:
                self._gateway.reflect_packets()
            for spec in self._sockets:
                self._serve_socket(spec)
            await self._relay.flush_uploads()
        finally:
            self.namespace_channel.close()
            for watched_socket in (self._channel, *self._sockets.values()):
                self._relay.close_socket(watched_socket)
            if self._gateway:
                self._gateway.close()
            await self._relay.close()

    def _list_required_specs(self, listeners: set[SocketSpec], reserved_ports: set[int]) -> set[SocketSpec]:
        # Inside another sandbox, the host's listeners include that sandbox's gateway socket and proxy.
        excluded_ports, rules = {GATEWAY_PORT, *self._proxy_ports, *reserved_ports}, self._egress.rules
        specs = {spec for spec in listeners if spec[3] not in excluded_ports and rules.forwards_port(spec[3])}
        specs |= self._permanent_specs
        if self._is_filtered:  # The resolver answers only over UDP.
            return {spec for spec in specs if (spec[1], spec[3]) != (socket.SOCK_STREAM, DNS_PORT)}
        return specs

    async def _track_host_listeners(self) -> None:
        """Forward the ports that open later, such as those of a container that a check starts."""
        while True:
            tick = await wait_for_next_tick(_LISTENER_POLL_INTERVAL_SECONDS)
            with suppress(OSError):
                specs = self._list_required_specs(*_read_host_ports(tick))
                for spec in self._sockets.keys() - specs:
                    self._relay.close_socket(self._sockets.pop(spec))
                if new_specs := specs - self._requested_specs:
                    self._channel.send(marshal.dumps(list(new_specs)))
                self._requested_specs = specs

    def _receive_descriptors(self) -> None:
        with suppress(BlockingIOError):
            while True:  # There is no end of stream, because this process keeps `namespace_channel` open.
                message, fds, _, _ = socket.recv_fds(self._channel, 4096, 1)
                spec = marshal.loads(message)
                if fds and spec is None:
                    self._gateway = Gateway(fds[0], self._relay, self._connect_upstream)
                elif fds:
                    self._sockets[spec] = socket.socket(fileno=fds[0])
                    self._sockets[spec].setblocking(False)
                    asyncio.get_running_loop().add_reader(self._sockets[spec], self._serve_socket, spec)

    def _serve_socket(self, spec: SocketSpec) -> None:
        """Relay the pending connections, or the next datagram, of the socket that `spec` describes."""
        server = self._sockets[spec]
        gateway = self._gateway if spec in self._gateway_specs else None
        with suppress(OSError):
            if server.type == socket.SOCK_DGRAM:
                data, peer = server.recvfrom(_MAX_DATAGRAM_BYTES)
                if destination := gateway.get_destination(peer[1]) if gateway else server.getsockname()[:2]:
                    self._relay_datagram(server, peer[:2], destination, data)
                return
            while True:
                client, peer = server.accept()
                client.setblocking(False)
                if gateway:
                    self._relay.start_task(gateway.relay_connection(client, peer[1]))
                elif spec[3] in self._proxy_ports:
                    self._relay.start_task(serve_proxy_client(client, self._egress))
                else:
                    connect = partial(self._connect_upstream, client.getsockname()[:2])
                    self._relay.start_task(self._relay.relay_stream(client, connect))

    async def _connect_upstream(self, destination: Endpoint) -> socket.socket:
        address, port = destination
        if not is_loopback_host(address):
            return await self._resolver.connect(destination)
        if port != DNS_PORT:
            await self._egress.authorize_host_port(port)
        return await connect_socket(destination)

    def _relay_datagram(
        self, server: socket.socket, client: Endpoint, destination: Endpoint, data: bytes
    ) -> None:
        async def send_answer(query: DnsQuery) -> None:
            with suppress(OSError):
                server.sendto(await self._resolver.answer_query(query, destination), client)

        if self._is_filtered and destination[1] == DNS_PORT:
            if query := parse_query(data):
                self._relay.start_task(send_answer(query))
        elif self._resolver.allows_datagram(destination[0]):
            self._relay.relay_datagram(server, client, destination, data)


def _raise_open_file_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < _MIN_OPEN_FILE_LIMIT:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(_MIN_OPEN_FILE_LIMIT, hard_limit), hard_limit))
