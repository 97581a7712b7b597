"""Find the host's loopback services that a project's own settings name."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from crucible.backends.requests import ExecutionEnvironment
from crucible.git.command import Git
from crucible.utils.hosts import find_loopback_ports, format_service

_SETTINGS_GLOBS = (
    *("*compose*.y*ml", ".github/workflows/*", ".gitlab-ci.yml", ".env*", "*.env", "Makefile", "[Jj]ustfile"),
    *("pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini", "conftest.py", "settings*.py", "settings/*.py"),
    *("package.json", "*.config.[jt]s", "application*.properties", "application*.y*ml", "database.yml"),
)
_PORT_SETTING_PATTERN = r"""(?im)(?<![a-z])(?:pg)?port["']?[ \t]*[=:,][ \t]*["']?(\d{1,5})\b"""
_PUBLISHED_PORT_PATTERN = r"""(?m)^[ \t]*-[ \t]*["']?(?:[\d.]+:)?(\d{1,5}):\d"""


def list_named_services(environment: ExecutionEnvironment | None, env: Mapping[str, str]) -> frozenset[str]:
    """Read `env` and the base commit, so that a change cannot add a service. Blocks on git."""
    # Crucible's own variables can have a model's text.
    text = "\n".join(f"{name}={value}" for name, value in env.items() if not name.startswith("CRUCIBLE_"))
    services = _extract_services(text)
    if environment and environment.base:
        services |= _list_base_services(environment.checkout, environment.base)
    return services


@lru_cache(maxsize=32)
def _list_base_services(checkout: str, base: str) -> frozenset[str]:
    pathspecs = [f":(glob)**/{glob}" for glob in _SETTINGS_GLOBS]
    return _extract_services(
        Git(Path(checkout)).try_read("grep", "-hI", "[0-9]", base, "--", *pathspecs) or ""
    )


def _extract_services(text: str) -> frozenset[str]:
    numbers = [*re.findall(pattern, text) for pattern in (_PORT_SETTING_PATTERN, _PUBLISHED_PORT_PATTERN)]
    return frozenset(map(format_service, (*find_loopback_ports(text), *map(int, numbers))))
