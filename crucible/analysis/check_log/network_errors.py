"""Decides whether a host that the sandbox denied explains a check's failure."""

import re
from collections.abc import Sequence

NETWORK_ERROR_PATTERN = (
    r"Could not resolve (?:host|proxy)|failure in name resolution|Network is unreachable|ENOTFOUND|EAI_AGAIN"
    r"|dns error|Name or service not known|nodename nor servname|no such host|UnknownHostException|gaierror"
    r"|getaddrinfo|Failed to resolve|unable to resolve|fetch failed|sandbox\.network|CONNECT tunnel failed"
)
_CONNECTION_ERROR_PATTERN = (
    r"(?i)connection ?(?:refused|reset|aborted)|ECONNREFUSED|ECONNRESET|couldn't connect|broken pipe"
    r"|server closed the connection|socket hang up"
)


def is_caused_by_denial(output: str, denied_hosts: Sequence[str]) -> bool:
    """A tool's telemetry is denied too, which must not keep an unrelated failure from being repaired."""
    return bool(denied_hosts) and (
        not output.strip()
        or any(host in output.lower() for host in denied_hosts)
        or bool(re.search(NETWORK_ERROR_PATTERN, output) or re.search(_CONNECTION_ERROR_PATTERN, output))
    )


def find_refused_ports(output: str, ports: Sequence[int]) -> list[int]:
    """Return those of `ports` that `output` names, if it reports a failed connection."""
    if not re.search(_CONNECTION_ERROR_PATTERN, output):
        return []
    return [port for port in ports if re.search(rf"(?i)(:|port[ =]|['\"], ){port}\b", output)]
