"""The destinations that one sandboxed process tree may connect to."""

import re
import sys
from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from crucible.backends.requests import ExecutionEnvironment
from crucible.config.sandbox import Sandbox
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.hosts import is_loopback_host, parse_url_endpoint

type NetworkMode = Literal[
    "routed",  # A namespace whose default route is a TUN device, so programs need no proxy settings.
    "proxied",  # A namespace without a route. Programs reach other hosts through the proxy variables.
    "shared",  # The host's network, with the proxy variables. Only Seatbelt can enforce their use.
]

type PortPolicy = Literal[
    "allow",
    "prompt",  # Those that the project names are allowed, and the operator decides the rest.
    "deny",
]

PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
DATABASE_PORTS = frozenset({3306, 5432, 6379, 27017})  # MySQL, PostgreSQL, Redis and MongoDB.
_DOCKER_PORTS = frozenset({2375, 2376})  # The daemon's API runs commands outside the sandbox.


@frozen_dataclass
class AgentEndpoints:
    """What an agent CLI itself connects to."""

    hosts: tuple[str, ...] = ()  # Patterns of its model and login hosts.
    urls: tuple[str, ...] = ()  # Its configured model and MCP servers.
    optional_hosts: tuple[str, ...] = ()  # Patterns of its telemetry and update hosts, which it can lack.
    background_hosts: tuple[str, ...] = ()  # Like `optional_hosts`, but only while it runs no tool.


@frozen_dataclass
class NetworkRules:
    mode: NetworkMode
    is_filtered: bool  # If False, every host is reachable, and only the rules for ports apply.
    allowed_hosts: tuple[str, ...] = ()
    blocked_hosts: tuple[str, ...] = ()  # These take precedence, and the operator is not asked about them.
    optional_hosts: tuple[str, ...] = ()  # Denied without a prompt or a report.
    background_hosts: tuple[str, ...] = ()  # Optional while the agent runs no tool.
    is_offline: bool = False  # If True, only the agent's own endpoints are reachable.
    allowed_ports: frozenset[int] = frozenset()  # Of the host's services.
    blocked_ports: frozenset[int] = frozenset()  # These take precedence.
    other_ports: PortPolicy = "prompt"
    # A prewarmed agent adopts this from its dispatch, so it does not prevent its reuse.
    environment: ExecutionEnvironment | None = field(default=None, compare=False)

    @property
    def granted_hosts(self) -> tuple[str, ...]:
        return self.environment.allowed_hosts if self.environment and not self.is_offline else ()

    def forwards_port(self, port: int) -> bool:
        """Return whether connections to `port` go to Crucible, which may still deny them."""
        return port not in self.blocked_ports and (self.other_ports != "deny" or port in self.allowed_ports)


def build_network_rules(
    mode: NetworkMode,
    settings: Sandbox,
    environment: ExecutionEnvironment,
    env: Mapping[str, str],
    agent: AgentEndpoints | None = None,
) -> NetworkRules | None:
    """Return None if the process needs no relay: it is offline, or uses the host's network unchanged."""
    if not (settings.has_network or agent):
        return None
    is_filtered = settings.network is not True or environment.is_cache_warmup
    if not is_filtered and mode != "routed" and sys.platform != "darwin":
        return None
    agent = agent or AgentEndpoints()
    endpoints = [endpoint for url in agent.urls if (endpoint := parse_url_endpoint(url))]
    allowed_ports = settings.allowed_ports | {port for host, port in endpoints if is_loopback_host(host)}
    unsafe_ports = _DOCKER_PORTS | (list_local_proxy_ports(env) if is_filtered else frozenset())
    blocked_ports = (unsafe_ports - allowed_ports) | settings.blocked_ports
    if environment.is_cache_warmup:  # Seatbelt applies only these rules for ports.
        blocked_ports |= DATABASE_PORTS
    elif settings.host_ports is not False:
        allowed_ports |= DATABASE_PORTS
    return NetworkRules(
        mode,
        is_filtered,
        allowed_hosts=(
            *agent.hosts,
            *(host for host, _ in endpoints),
            *(("*",) if settings.network is True else settings.allowed_hosts),
        ),
        blocked_hosts=settings.blocked_hosts,
        optional_hosts=agent.optional_hosts,
        background_hosts=agent.background_hosts,
        is_offline=not settings.has_network,
        allowed_ports=allowed_ports,
        blocked_ports=blocked_ports,
        other_ports=_select_port_policy(settings),
        environment=environment,
    )


def _select_port_policy(settings: Sandbox) -> PortPolicy:
    if settings.host_ports is False:
        return "deny"
    # Containers get random ports, and a process that can start one already controls the host.
    paths = (*settings.readable, *settings.writable)
    can_start_containers = any(re.search(r"(docker|podman)\.sock$", path) for path in paths)
    is_open = settings.host_ports is True or can_start_containers or settings.allowed_ports & _DOCKER_PORTS
    return "allow" if is_open else "prompt"


def get_proxy_url(env: Mapping[str, str], scheme: str) -> str | None:
    """Return the operator's proxy for `scheme`. Lowercase variables take precedence, as in curl."""
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    url = next(filter(None, map(env.get, names)), None)
    return url if url is None or "://" in url else f"http://{url}"


def list_local_proxy_ports(env: Mapping[str, str]) -> frozenset[int]:
    """Return the ports of the operator's proxies on this machine, which would bypass the allow-list."""
    urls = (get_proxy_url({"all_proxy": env.get(name, "")}, "all") for name in PROXY_VARIABLES)
    endpoints = filter(None, map(parse_url_endpoint, filter(None, urls)))
    return frozenset(port for host, port in endpoints if is_loopback_host(host))
