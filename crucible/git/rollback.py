"""Restores a checkout's files when a git command fails halfway through writing them.

Git replaces a file instead of overwriting it, so a hard link preserves the old content, and restoring it is a
rename. Neither needs disk space.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crucible.errors import CrucibleError

BACKUP_DIRECTORY_NAME = "backups"  # In the data directory.


class _FileBackup:
    """The files at `paths` under `root`, and the directories that contain them, as they are now."""

    def __init__(self, root: Path, paths: Iterable[str], directory: Path) -> None:
        self._root, self._directory = root.resolve(), directory
        self._signatures = {path: self._read_signature(path) for path in sorted(paths)}
        candidates = {self._root / parent for path in self._signatures for parent in Path(path, "_").parents}
        self._new_directories = [path for path in candidates if not path.is_dir(follow_symlinks=False)]
        for path, signature in self._signatures.items():
            if signature:
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(self._root / path, directory / path, follow_symlinks=False)
                except OSError:  # Another file system, or one without hard links.
                    shutil.copy2(self._root / path, directory / path, follow_symlinks=False)

    def restore_files(self) -> bool:
        """Restore the files that have changed, and return whether there were any."""
        changed_paths = [path for path, old in self._signatures.items() if self._read_signature(path) != old]
        for path in changed_paths:  # All are deleted first, to free their space.
            if self._read_signature(path):
                (self._root / path).unlink()
        for directory in sorted(self._new_directories, reverse=True):
            if directory.resolve() == directory:
                with suppress(OSError):
                    directory.rmdir()
        for path in filter(self._signatures.get, changed_paths):
            (self._root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._directory / path, self._root / path)
        return bool(changed_paths)

    def _read_signature(self, relative_path: str) -> tuple[int, ...] | None:
        """Identify a file's version. Return None if it is absent, a directory or behind a symlink."""
        path = self._root / relative_path
        with suppress(FileNotFoundError, NotADirectoryError):
            status = path.lstat()
            if not stat.S_ISDIR(status.st_mode) and path.parent.resolve() == path.parent:
                return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns
        return None


@contextmanager
def roll_back_on_error(
    data_dir: Path, checkout: Path, paths: Iterable[str], git_dir: Path | None = None
) -> Iterator[None]:
    """Restore `paths` in `checkout`, and the index in `git_dir`, if the block raises `CrucibleError`."""
    paths = list(paths)
    (data_dir / BACKUP_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(dir=data_dir / BACKUP_DIRECTORY_NAME))
    try:
        files = _FileBackup(checkout, paths, directory / "files")
        index = git_dir and _FileBackup(git_dir, ["index"], directory / "git")
    except OSError as error:
        shutil.rmtree(directory, ignore_errors=True)
        raise CrucibleError(
            f"Cannot back up the files in {checkout}: {error.strerror}.", "The checkout is unchanged."
        ) from None
    try:
        yield
    except CrucibleError as error:
        try:
            # If git refused to write any file, a new index comes from the operator's own command.
            if (files.restore_files() or not paths) and index:
                index.restore_files()
        except OSError as restore_error:
            raise CrucibleError(
                f"{error.cause} Restoring {checkout} also failed: {restore_error.strerror}.",
                f"The original files are in {directory}.",
            ) from None
        shutil.rmtree(directory, ignore_errors=True)
        raise
    shutil.rmtree(directory, ignore_errors=True)
