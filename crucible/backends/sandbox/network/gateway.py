"""Connect a sandbox to other hosts, transparently for its programs.

The sandbox's default route is a TUN device. Each packet is reflected to a gateway socket in the same
namespace, with a flow id as its source port, so the kernel implements TCP and the relay sees plain sockets.
"""

import asyncio
import itertools
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from crucible.backends.sandbox.network.packets import Packet, parse_packet
from crucible.backends.sandbox.network.relay import Endpoint, Relay

# Both are above the range of ephemeral ports, so no client in the sandbox has one as its source port.
GATEWAY_PORT = 64917
_CLOSED_PORT = 64918  # Nothing listens on it, so the kernel refuses a connection that is reflected to it.
_MAX_FLOW_ID = 65535
_MAX_PACKET_BYTES = 65535
_MAX_BATCH_PACKET_COUNT = 64

type _FlowKey = tuple[int, int, bytes, int]  # The protocol, source port, destination address and port.


@dataclass
class _Flow:
    id: int
    key: _FlowKey
    first_packet: Packet
    gateway_port: int | None = None  # None while the upstream connection is being opened.
    upstream: socket.socket | None = None  # Set until the gateway socket accepts the connection.
    is_active: bool = False

    @property
    def destination(self) -> Endpoint:
        packet = self.first_packet
        return socket.inet_ntop(packet.family, packet.destination_address), packet.destination_port


class Gateway:
    def __init__(
        self, tun_fd: int, relay: Relay, connect_upstream: Callable[[Endpoint], Awaitable[socket.socket]]
    ) -> None:
        self._tun_fd = tun_fd
        self._relay = relay
        self._connect_upstream = connect_upstream
        self._flows_by_key: dict[_FlowKey, _Flow] = {}
        self._flows_by_id: dict[int, _Flow] = {}
        self._last_flow_id = 0
        asyncio.get_running_loop().add_reader(tun_fd, self.reflect_packets)

    def get_destination(self, flow_id: int) -> Endpoint | None:
        flow = self._flows_by_id.get(flow_id)
        return flow.destination if flow else None

    async def relay_connection(self, client: socket.socket, flow_id: int) -> None:
        """Relay a connection that the gateway socket has accepted."""
        if not (flow := self._flows_by_id.get(flow_id)) or not flow.upstream:
            client.close()
            return
        upstream, flow.upstream = flow.upstream, None
        await self._relay.relay_stream(client, upstream)
        flow.is_active = False

    def reflect_packets(self) -> None:
        with suppress(OSError):
            for _ in range(_MAX_BATCH_PACKET_COUNT):
                if packet := parse_packet(os.read(self._tun_fd, _MAX_PACKET_BYTES)):
                    self._reflect_packet(packet)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._tun_fd)
        os.close(self._tun_fd)
        for flow in self._flows_by_id.values():
            if flow.upstream:
                flow.upstream.close()

    def _reflect_packet(self, packet: Packet) -> None:
        if packet.source_port in (GATEWAY_PORT, _CLOSED_PORT):
            if flow := self._flows_by_id.get(packet.destination_port):
                request = flow.first_packet
                os.write(self._tun_fd, packet.build_reflection(request.destination_port, request.source_port))
            return
        key = (packet.protocol, packet.source_port, packet.destination_address, packet.destination_port)
        flow, sequence_number = self._flows_by_key.get(key), packet.initial_sequence_number
        if packet.protocol == socket.IPPROTO_UDP:
            flow = flow or self._create_flow(key, packet, GATEWAY_PORT)
        elif sequence_number is not None and not (
            flow and flow.first_packet.initial_sequence_number == sequence_number  # A retransmission.
        ):
            self._relay.start_task(self._open_connection(self._create_flow(key, packet, None)))
            return
        if flow and flow.gateway_port:
            os.write(self._tun_fd, packet.build_reflection(flow.id, flow.gateway_port))

    def _create_flow(self, key: _FlowKey, packet: Packet, gateway_port: int | None) -> _Flow:
        """Register a flow under the least recently assigned id that has no open connection."""
        flow_ids = itertools.chain(range(self._last_flow_id + 1, _MAX_FLOW_ID), range(1, _MAX_FLOW_ID))
        for flow_id in flow_ids:
            if not (previous := self._flows_by_id.get(flow_id)) or not previous.is_active:
                break
        if previous and self._flows_by_key.get(previous.key) is previous:
            del self._flows_by_key[previous.key]
        self._last_flow_id = flow_id
        flow = self._flows_by_id[flow_id] = self._flows_by_key[key] = _Flow(
            flow_id, key, packet, gateway_port
        )
        return flow

    async def _open_connection(self, flow: _Flow) -> None:
        """Delay the handshake until the destination responds, so that refusals and timeouts are preserved."""
        flow.is_active = True
        try:
            flow.upstream = await self._connect_upstream(flow.destination)
            flow.gateway_port = GATEWAY_PORT
        except OSError:
            flow.gateway_port, flow.is_active = _CLOSED_PORT, False
        with suppress(OSError):
            os.write(self._tun_fd, flow.first_packet.build_reflection(flow.id, flow.gateway_port))
