"""An OS file lock. The kernel releases it when its process ends, so a crash leaves no stale lock."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class FileLock:
    """Excludes every other `FileLock` on the same path, including those in this process.

    Locks with `is_shared` do not exclude each other.
    """

    def __init__(self, path: Path, *, is_shared: bool = False) -> None:
        self._path = path
        self._operation = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
        self._descriptor: int | None = None

    def acquire(self, *, wait: bool = False) -> bool:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(descriptor, self._operation | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing is not enough: a child between fork and exec shares the descriptor.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.acquire(wait=True)
        try:
            yield
        finally:
            self.release()


def is_locked(path: Path) -> bool:
    """Return whether any `FileLock` holds `path`."""
    if not path.exists():
        return False
    with FileLock(path.with_name(".probe")).locked():  # Concurrent probes would detect each other.
        lock = FileLock(path)
        is_free = lock.acquire()
        lock.release()
    return not is_free
