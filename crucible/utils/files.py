"""Reads, replaces and removes files."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import shutil
lazy import tempfile

_PRIVATE_FILE_MODE = 0o600


def read_text_or_empty(path: Path) -> str:
    """Return "" if `path` is unreadable or is not a regular file."""
    with suppress(OSError):
        return path.read_text("utf-8", "replace") if path.is_file() else ""
    return ""


def write_text_atomically(path: Path, text: str, new_file_mode: int = _PRIVATE_FILE_MODE) -> None:
    """Replace `path` atomically, following symlinks. An existing file keeps its mode."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as temporary_file:
        temporary_file.write(text.encode())
    temporary_path = Path(temporary_file.name)
    temporary_path.chmod(path.stat().st_mode if path.exists() else new_file_mode)
    temporary_path.replace(path)


@contextmanager
def open_directory(path: Path | str, parent_fd: int | None = None) -> Iterator[int]:
    """Yield a descriptor of the directory `path`. Raises OSError if `path` is a symlink."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def remove_path(path: Path) -> None:
    """Remove a file, a symlink or a directory tree, including read-only directories."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        path.chmod(stat.S_IRWXU)
        for child in path.iterdir():
            remove_path(child)
        path.rmdir()
