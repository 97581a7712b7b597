"""Host names, and the patterns of `sandbox.network` that match them."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from crucible.utils.text import format_truncated_list

type IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME_PATTERN = r"[a-z\d_-]{1,63}(\.[a-z\d_-]{1,63})*"
_LOOPBACK_ADDRESS_PATTERN = r"(?<![\w.-])(?:localhost|127(?:\.\d+){3}|0\.0\.0\.0|\[::1\]):(\d{1,5})\b"
_SERVICE_PREFIX = "localhost:"
_MAX_NAME_CHARACTERS = 253
_MAX_LISTED_HOSTS = 5


def parse_address(host: str) -> IpAddress | None:
    """Return None if `host` is a name. An IPv4-mapped address is returned as IPv4."""
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def normalize_host(host: str) -> str | None:
    """Return the canonical form of a name or an address, or None if `host` is neither."""
    if address := parse_address(host):
        return str(address)
    name = host.lower().removesuffix(".")
    return name if len(name) <= _MAX_NAME_CHARACTERS and re.fullmatch(_NAME_PATTERN, name, re.ASCII) else None


def parse_url_endpoint(url: str) -> tuple[str, int] | None:
    """Return the host and the port of `url`, or None if it has no valid host."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if host := normalize_host(parts.hostname or ""):
            return host, parts.port or (443 if parts.scheme.endswith("https") else 80)
    return None


def is_loopback_host(host: str) -> bool:
    if address := parse_address(host):
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def validate_host_pattern(pattern: str) -> str:
    pattern = pattern.strip().lower()
    body = pattern.removeprefix("!")
    if not (_parse_network(body) or normalize_host(body.replace("*", "x"))):
        raise ValueError(
            f'"{pattern}" should be a host without a scheme or a port, such as "example.com", '
            '"*.example.com" or "10.0.0.0/8"'
        )
    return pattern.removesuffix(".")


def match_host(patterns: Iterable[str], host: str) -> bool:
    """Return whether a pattern matches. A leading `*.` spans any subdomains, another `*` part of a label."""
    address = parse_address(host)
    for pattern in patterns:
        if pattern == "*":
            return True
        if address:
            if (network := _parse_network(pattern)) and address in network:
                return True
        else:
            expression = re.sub(r"^\\\*\\\.", r".+\\.", re.escape(pattern)).replace(r"\*", "[^.]*")
            if re.fullmatch(expression, host):
                return True
    return False


def format_service(port: int) -> str:
    """Return the name of the host's service on `port`, which prompts and denials use in place of a host."""
    return f"{_SERVICE_PREFIX}{port}"


def parse_service_port(name: str) -> int | None:
    """Return None unless `name` comes from `format_service`."""
    match = re.fullmatch(rf"{_SERVICE_PREFIX}([0-9]{{1,5}})", name)
    return int(match[1]) if match else None


def find_loopback_ports(text: str) -> list[int]:
    """Return the ports of the addresses such as `localhost:8000` in `text`."""
    return [int(port) for port in re.findall(_LOOPBACK_ADDRESS_PATTERN, text)]


def describe_denied_hosts(hosts: Sequence[str]) -> str:
    services = [host for host in hosts if parse_service_port(host)]
    other_hosts = [host for host in hosts if host not in services]
    groups = {"sandbox.network": other_hosts, "sandbox.host_ports": services}
    return " ".join(_describe_denial(group, setting) for setting, group in groups.items() if group)


def _describe_denial(hosts: Sequence[str], setting: str) -> str:
    names = format_truncated_list(hosts, _MAX_LISTED_HOSTS)
    pronoun = "it" if len(hosts) == 1 else "them"
    entry = pronoun if setting == "sandbox.network" else "the port" if len(hosts) == 1 else "the ports"
    return f"The sandbox denied access to {names}. To allow {pronoun}, add {entry} to `{setting}`."


def _parse_network(pattern: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return None
