"""Measures and formats disk usage."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 512  # The unit of `st_blocks`.


def measure_bytes(paths: Iterable[Path]) -> int:
    """Return the space that the files at or under `paths` occupy, without following symlinks."""
    byte_count, pending_paths = 0, [str(path) for path in paths]
    while pending_paths:
        path = pending_paths.pop()
        with suppress(OSError):  # Another process may be deleting it.
            if os.path.isdir(path) and not os.path.islink(path):  # noqa: PTH112, PTH114
                pending_paths += (entry.path for entry in os.scandir(path))
            else:
                byte_count += os.lstat(path).st_blocks * _BLOCK_BYTES
    return byte_count


def format_bytes(byte_count: int) -> str:
    for unit, unit_bytes in (("GB", 10**9), ("MB", 10**6)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count / 1000:.0f} kB"
