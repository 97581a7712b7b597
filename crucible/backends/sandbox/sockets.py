"""Hide the host's Unix sockets, through which an SSH agent, Docker or a desktop would act for a process."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from crucible.backends.sandbox.access_rules import PolicyBuilder
from crucible.backends.sandbox.toolchain_paths import find_absolute_paths

_RUNTIME_DIRECTORY = Path("/run")
# Programs and libraries on NixOS and Guix, name and user lookups, removable drives, and database servers.
_REQUIRED_RUNTIME_PATHS = (
    *("current-system", "opengl-driver", "wrappers", "systemd/userdb", "media", "postgresql", "mysqld"),
)
DATABASE_SOCKET_GLOBS = (".s.PGSQL.*", "mysql*.sock", "mariadb*.sock", "mongodb*.sock", "redis*.sock")
_SOCKET_VARIABLES = ("SSH_AUTH_SOCK", "DOCKER_HOST", "CONTAINER_HOST", "DBUS_SESSION_BUS_ADDRESS", "TMUX")


def hide_runtime_directories(builder: PolicyBuilder) -> None:
    """Hide the directories in which sockets are created, so that later ones are unreachable too."""
    builder.set_access("ephemeral", [_RUNTIME_DIRECTORY, *filter(None, [os.environ.get("XDG_RUNTIME_DIR")])])
    paths = (_RUNTIME_DIRECTORY / name for name in _REQUIRED_RUNTIME_PATHS)
    builder.set_access("read", filter(os.path.exists, paths))
    builder.set_access("read", ["/etc/resolv.conf"])  # Often a symlink into /run.


def hide_visible_sockets(
    builder: PolicyBuilder, own_paths: list[Path], temp_directories: list[Path], *, allows_databases: bool
) -> None:
    """Hide each socket that the rules expose, except those of databases and those in `own_paths`."""
    named_paths = find_absolute_paths(os.environ.get(name, "") for name in _SOCKET_VARIABLES)
    for path in sorted({Path(os.path.realpath(path)) for path in (*named_paths, *_list_bound_sockets())}):
        if not path.is_socket() or any(map(path.is_relative_to, own_paths)):
            continue
        is_temporary = any(map(path.is_relative_to, temp_directories))
        if allows_databases and any(fnmatch(path.name, pattern) for pattern in DATABASE_SOCKET_GLOBS):
            if not builder.is_visible(path):
                builder.set_access("read", [path])
        # Mounting over a socket fails if it has just been deleted, which temporary ones often are.
        elif builder.is_visible(path) and (path in named_paths or not is_temporary):
            builder.set_access("hidden", [path])


def _list_bound_sockets() -> Iterator[Path]:
    try:
        table = os.fsdecode(Path("/proc/net/unix").read_bytes())
    except OSError:
        return
    yield from (Path(path) for path in set(re.findall(r" (/.*)", table)) if "/systemd/userdb/" not in path)
