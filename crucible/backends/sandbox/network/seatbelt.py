"""The network rules of a Seatbelt profile. A later rule overrides an earlier one."""

from crucible.backends.sandbox.network.reserved_ports import list_reserved_ports
from crucible.backends.sandbox.network.rules import NetworkRules

# An argument of `sandbox-exec`. The port is appended when the proxy starts listening.
PROXY_PARAMETER = "-DPROXY=localhost:"
_DNS_SOCKET_PATH = "/private/var/run/mDNSResponder"


def build_seatbelt_network_rules(rules: NetworkRules | None, *, has_network: bool) -> list[str]:
    """macOS has no network namespaces, so a rule cannot tell the host's ports from the sandbox's own."""
    is_filtered = bool(rules and rules.is_filtered)
    profile = []
    if is_filtered or not has_network:
        profile.append("(deny network-outbound (remote ip))")
        profile.append(f'(deny network-outbound (literal "{_DNS_SOCKET_PATH}"))')
        profile.append('(deny mach-lookup (global-name "com.apple.dnssd.service"))')
    if rules and rules.other_ports == "deny":
        profile.append(_build_port_rule("deny", "*"))
        profile += (_build_port_rule("allow", port) for port in sorted(rules.allowed_ports))
    else:
        profile.append(_build_port_rule("allow", "*"))
    blocked_ports = rules.blocked_ports if rules else ()
    profile += (_build_port_rule("deny", port) for port in sorted({*blocked_ports, *list_reserved_ports()}))
    if is_filtered:
        profile.append('(allow network-outbound (remote ip (param "PROXY")))')
    return profile


def _build_port_rule(action: str, port: int | str) -> str:
    return f'({action} network-outbound (remote ip "localhost:{port}"))'
