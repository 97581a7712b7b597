"""Decide whether a sandbox may reach a host, ask the operator about unknown ones, and connect."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.sandbox.network.host_lookups import HostLookups
from crucible.backends.sandbox.network.relay import connect_socket
from crucible.backends.sandbox.network.reserved_ports import is_port_reserved
from crucible.backends.sandbox.network.rules import DATABASE_PORTS, NetworkRules
from crucible.utils.hosts import IpAddress, format_service, is_loopback_host, match_host, parse_address
lazy from crucible.backends.sandbox.network.host import list_tcp_listeners
lazy from crucible.backends.sandbox.network.local_services import list_named_services
lazy from crucible.backends.sandbox.network.registries import (
    is_registry,
    list_configured_hosts,
    list_default_hosts,
)

type _HostFinder = Callable[[ExecutionEnvironment | None, Mapping[str, str]], frozenset[str]]

_MAX_RECORDED_HOSTS = 100
_MAX_PROMPT_COUNT = 20  # For one process tree, so that a crawler cannot flood the operator.
_FALLBACK_TIMEOUT_SECONDS = 5  # For an address that is not a host's last.


class HostDeniedError(PermissionError):
    """The message names the destination and the setting that allows it."""


class EgressFilter:
    """The allow-list of one process tree. Every method takes a normalized host."""

    def __init__(self, rules: NetworkRules, env: Mapping[str, str]) -> None:
        self.rules = rules
        self.env = env  # Has the operator's proxy variables, which the process may not receive.
        self.request_access: Callable[[str], Awaitable[bool]] | None = None  # Asks the operator.
        self.is_running_tool: Callable[[], bool] = lambda: False
        self.denied_hosts: list[str] = []  # Includes those whose prompt is still open.
        self.contacted_hosts: list[str] = []
        self.lookups = HostLookups()
        self._prompts: dict[str, asyncio.Future[bool]] = {}
        self._discovered_hosts: dict[object, asyncio.Future[frozenset[str]]] = {}

    def adopt_rules(self, rules: NetworkRules) -> None:
        """Hand a prewarmed process to a dispatch. Its earlier denials did not affect that dispatch."""
        self.rules = rules
        self.denied_hosts.clear()

    def is_listed(self, host: str) -> bool:
        """Return whether a setting, an earlier answer or the agent's endpoints allow `host`."""
        rules = self.rules
        is_local = is_loopback_host(host) or host == socket.gethostname().lower()
        return not match_host(rules.blocked_hosts, host) and (
            is_local
            or not rules.is_filtered
            or match_host((*rules.allowed_hosts, *rules.granted_hosts), host)
        )

    async def is_allowed(self, host: str) -> bool:
        """Return whether `host` is reachable without a prompt."""
        rules = self.rules
        if self.is_listed(host):
            return is_loopback_host(host) or await self._is_in_scope(host)
        if rules.is_offline or match_host((*rules.blocked_hosts, *rules.optional_hosts), host):
            return False
        return await self._is_discovered(host, (list_configured_hosts, list_default_hosts))

    def can_prompt(self, host: str) -> bool:
        """Return whether the operator may yet allow `host`, or has just done so."""
        if prompt := self._prompts.get(host):
            return not prompt.done() or host not in self.denied_hosts
        rules = self.rules
        is_excluded = match_host(rules.blocked_hosts, host) or self._is_optional(host)
        has_capacity = len(self._prompts) < _MAX_PROMPT_COUNT
        return bool(self.request_access) and has_capacity and not (rules.is_offline or is_excluded)

    def record_denial(self, host: str) -> None:
        if not self._is_optional(host):
            _append_unique(self.denied_hosts, host)

    async def authorize(self, host: str, port: int) -> None:
        """Raise `HostDeniedError` unless `host` is allowed. Waits for the operator's answer."""
        if is_loopback_host(host):
            await self.authorize_host_port(port)
        elif await self.is_allowed(host) or await self._prompt_operator(host):
            if not ((address := parse_address(host)) and address.is_link_local):
                _append_unique(self.contacted_hosts, host)
        else:
            raise HostDeniedError(f"{host} is not in sandbox.network")

    async def connect(self, host: str, port: int, addresses: Sequence[str] = ()) -> socket.socket:
        """Connect to an authorized `host`, at `addresses` if the sandbox has resolved it already."""
        *others, last = addresses or await self.lookups.resolve_host(host)
        for address in others:
            with suppress(OSError):
                async with asyncio.timeout(_FALLBACK_TIMEOUT_SECONDS):
                    return await self._connect_address(address, port)
        return await self._connect_address(last, port)

    async def authorize_host_port(self, port: int) -> None:
        """Raise `HostDeniedError` unless the host's service on `port` is allowed. Waits for the operator."""
        rules, service = self.rules, format_service(port)
        if (
            not rules.forwards_port(port)
            or is_port_reserved(port)
            or not (await self._is_port_allowed(port) or await self._prompt_operator(service))
        ):
            raise HostDeniedError(f"The host's port {port} is not in sandbox.host_ports")
        if port not in DATABASE_PORTS:
            _append_unique(self.contacted_hosts, service)

    def list_unforwarded_ports(self) -> tuple[int, ...]:
        """Return the host's listening ports that the settings deny, to which connections are not seen."""
        if self.rules.mode == "shared":
            return ()
        return tuple(
            sorted({spec[3] for spec in list_tcp_listeners() if not self.rules.forwards_port(spec[3])})
        )

    async def close(self) -> None:
        """Withdraw the open prompts."""
        self.lookups.cancel_lookups()
        for prompt in self._prompts.values():
            prompt.cancel()
        await asyncio.gather(
            *self._prompts.values(), *self._discovered_hosts.values(), return_exceptions=True
        )

    async def _is_port_allowed(self, port: int) -> bool:
        rules, service = self.rules, format_service(port)
        is_granted = not {service, "*"}.isdisjoint(rules.granted_hosts)
        finders = (list_named_services, list_configured_hosts, list_default_hosts)
        return await self._is_in_scope(service) and (
            rules.other_ports == "allow"
            or port in rules.allowed_ports
            or is_granted
            or await self._is_discovered(service, finders)
        )

    async def _is_in_scope(self, host: str) -> bool:
        """A warm-up reaches only registries, because an interrupted test could damage a service's data."""
        environment = self.rules.environment
        if not (environment and environment.is_cache_warmup):
            return True
        return await asyncio.to_thread(is_registry, host, environment, self.env)

    async def _is_discovered(self, host: str, finders: Sequence[_HostFinder]) -> bool:
        """Each finder runs once, and only if those before it lack `host`, because some start processes."""
        environment = self.rules.environment
        for find_hosts in finders:
            key = (find_hosts, environment and environment.base)
            if key not in self._discovered_hosts:
                lookup = asyncio.to_thread(find_hosts, environment, self.env)
                self._discovered_hosts[key] = asyncio.ensure_future(lookup)
            if host in await asyncio.shield(self._discovered_hosts[key]):
                return True
        return False

    def _is_optional(self, host: str) -> bool:
        background_hosts = () if self.is_running_tool() else self.rules.background_hosts
        return match_host((*self.rules.optional_hosts, *background_hosts), host)

    async def _prompt_operator(self, host: str) -> bool:
        async def record_answer(answer: Awaitable[bool]) -> bool:
            if (is_granted := await answer) and host in self.denied_hosts:
                self.denied_hosts.remove(host)
            return is_granted

        if host not in self._prompts:
            self.record_denial(host)
            if not (self.request_access and self.can_prompt(host)):
                return False
            self._prompts[host] = asyncio.ensure_future(record_answer(self.request_access(host)))
        return await asyncio.shield(self._prompts[host])

    async def _connect_address(self, address: str, port: int) -> socket.socket:
        """An allowed name gives no access to this machine's other ports or to link-local services."""
        parsed_address = parse_address(address)
        assert parsed_address
        if _is_own_address(parsed_address):
            await self.authorize_host_port(port)
        elif parsed_address.is_link_local and not self._is_listed_by_address(str(parsed_address)):
            self.record_denial(str(parsed_address))
            raise HostDeniedError(f"{parsed_address} is not in sandbox.network")
        return await connect_socket((address, port))

    def _is_listed_by_address(self, address: str) -> bool:
        is_granted = (
            address in self.rules.granted_hosts or address in self._prompts.keys() - self.denied_hosts
        )
        return is_granted or not self.rules.is_filtered or match_host(self.rules.allowed_hosts, address)


def _is_own_address(address: IpAddress) -> bool:
    """Return whether `address` belongs to this machine. Connecting a UDP socket only selects a route."""
    if address.is_loopback or address.is_unspecified:
        return True
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 1))
        return parse_address(probe.getsockname()[0]) == address
    return False


def _append_unique(items: list[str], item: str) -> None:
    if item not in items and len(items) < _MAX_RECORDED_HOSTS:
        items.append(item)
