"""The host's ports that no sandbox may reach, such as the dashboard's. Each is a locked file."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crucible.config.paths import get_user_data_dir


@contextmanager
def reserve_host_port(port: int) -> Iterator[None]:
    """Keep `port` out of this user's sandboxes until the block or the process exits."""
    directory = _get_lock_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / str(port)).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def list_reserved_ports() -> set[int]:
    return {port for path in _get_lock_directory().glob("[0-9]*") if is_port_reserved(port := int(path.name))}


def is_port_reserved(port: int) -> bool:
    with suppress(OSError), (_get_lock_directory() / str(port)).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _get_lock_directory() -> Path:
    return get_user_data_dir() / "reserved-ports"
