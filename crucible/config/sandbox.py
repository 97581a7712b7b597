"""The `sandbox` settings."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from crucible.config.base import SettingsModel
from crucible.utils.hosts import match_host, normalize_host, parse_service_port, validate_host_pattern


def _validate_network(value: object) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError("should be true, false or a list of hosts")
    return tuple(map(validate_host_pattern, value))


def _validate_host_ports(value: object) -> bool | tuple[int | str, ...]:
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple) or not all(map(_is_port_entry, value)):
        raise ValueError('should be true, false or a list of ports from 1 to 65535, such as [8080, "!6379"]')
    return tuple(value)


def _is_port_entry(entry: object) -> bool:
    if isinstance(entry, str) and re.fullmatch(r"![0-9]{1,5}", entry):
        entry = int(entry[1:])
    return type(entry) is int and 0 < entry < 2**16


# Pydantic would report an invalid value once for each member of the union.
AllowedHosts = Annotated[
    bool | tuple[str, ...], BeforeValidator(_validate_network, json_schema_input_type=bool | list[str])
]
HostPorts = Annotated[
    bool | tuple[int | str, ...],
    BeforeValidator(_validate_host_ports, json_schema_input_type=bool | list[int | str]),
]


class Sandbox(SettingsModel):
    enabled: bool = Field(True, description="If true, the OS sandbox is used where it is available.")
    writable: tuple[str, ...] = Field(
        (), description="Additional directories that stations and checks may write to."
    )
    readable: tuple[str, ...] = Field(
        (), description="Additional files, directories and Unix sockets that stations and checks may read."
    )
    hidden: tuple[str, ...] = Field(
        (), description="Additional files and directories that stations and checks cannot read."
    )
    env: tuple[str, ...] = Field(
        (), description="Names or globs of credential variables that stations and checks inherit."
    )
    exempt_hooks: tuple[Literal["prepare-commit-msg", "commit-msg", "post-commit", "pre-push"], ...] = Field(
        (), description="Your git hooks that run in your checkout with your privileges, outside the sandbox."
    )
    network: AllowedHosts = Field(
        (),
        description="Hosts to allow besides model hosts and package registries. `true` is all, `false` none.",
    )
    host_ports: HostPorts = Field(
        (),
        description="The host's ports to allow besides those of databases and those that the project names. "
        "`true` is all, `false` none.",
    )
    private_ports: bool = Field(
        True, description="If false, stations and checks share the host's ports, so the host can reach them."
    )

    @property
    def has_network(self) -> bool:
        return self.network is not False

    @property
    def allowed_hosts(self) -> tuple[str, ...]:
        return tuple(pattern for pattern in self._host_patterns if not pattern.startswith("!"))

    @property
    def blocked_hosts(self) -> tuple[str, ...]:
        return tuple(pattern[1:] for pattern in self._host_patterns if pattern.startswith("!"))

    @property
    def allowed_ports(self) -> frozenset[int]:
        return frozenset(entry for entry in self._port_entries if isinstance(entry, int))

    @property
    def blocked_ports(self) -> frozenset[int]:
        return frozenset(int(entry[1:]) for entry in self._port_entries if isinstance(entry, str))

    def can_prompt_for(self, host: str) -> bool:
        """Return whether the settings leave `host`, which may be a local service, to the operator."""
        if port := parse_service_port(host):
            return self.host_ports is not False and port not in self.blocked_ports
        return bool(normalize_host(host)) and not match_host(self.blocked_hosts, host)

    @property
    def _port_entries(self) -> tuple[int | str, ...]:
        return () if isinstance(self.host_ports, bool) else self.host_ports

    @property
    def _host_patterns(self) -> tuple[str, ...]:
        return () if isinstance(self.network, bool) else self.network
