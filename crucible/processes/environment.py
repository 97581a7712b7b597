"""The environment variables that child processes inherit."""

import os
import re

from crucible.utils.redaction import PROVIDER_KEY_VARIABLES, redact, register_secret

_CREDENTIAL_NAME_PATTERN = re.compile(
    r"(auth(orization)?(?!_sock)|key|token|secret|password|cookie)s?(?![a-z])", re.IGNORECASE
)
_inheritable_secrets: set[str] = set()


def get_environment_without_keys() -> dict[str, str]:
    """Return `os.environ` without provider keys, which are matched by variable name and by value."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in PROVIDER_KEY_VARIABLES
        and (value in _inheritable_secrets or redact(value) != "[redacted]")
    }


def register_credentials(values: dict[str, str]) -> dict[str, str]:
    """Register the credentials among a server's headers or variables as secrets, and return `values`.

    Credentials are recognized by name. They are then redacted, and child processes do not inherit them.
    """
    for name in filter(_CREDENTIAL_NAME_PATTERN.search, values):
        register_secret(values[name].rpartition(" ")[2])  # Strip a scheme such as `Bearer`.
    return values


def register_inheritable_secret(value: str) -> None:
    """Redact `value` but let child processes inherit it, because the project's tests may need it."""
    if redact(value) == value:
        _inheritable_secrets.add(register_secret(value))
