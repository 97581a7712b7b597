"""Stand in for an overlay: fill a writable cache directory with links to the caches below it.

Links point into read-only mounts, so a tool can add and replace entries but cannot change an original. Files
that tools edit in place are copied. Directories are read through descriptors, because a sandboxed process
could replace an entry with a symlink to a file that the sandbox hides.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from crucible.backends.sandbox.access_rules import DATABASE_NAME, CacheSeed, CacheSource
from crucible.backends.sandbox.cache_selection import select_entries
from crucible.utils.files import open_directory
lazy from crucible.backends.sandbox import uv_pointers

type _SourceEntry = tuple[str, int, os.stat_result, bool]  # Path, parent, status, and whether to link it.

_MAX_COPIED_BYTES = 2**16  # A larger file is a download, unless it is a database.
_DATABASE_PATTERN = re.compile(r"\.(?:db|sqlite3?|bin|lock|json)(?:-wal)?$")


def write_missing_entries(seed: CacheSeed, output_directory: Path) -> None:
    """Create in `output_directory` what `seed.layer` lacks, or has in an older version."""
    mtimes = _index_layer(seed)
    seen_paths: set[str] = set()  # The highest source that has a path supplies it.
    output_root = str(output_directory)
    directory_paths, created_directories = {""}, {""}

    def create_directory(path: str) -> None:
        """Fails if the name is taken, so nothing is created through a symlink, whatever its name's case."""
        if path not in created_directories:
            create_directory(path.rpartition("/")[0])
            os.mkdir(f"{output_root}/{path}")  # noqa: PTH102
            created_directories.add(path)

    def create_link(path: str, link_target: str) -> None:
        os.symlink(link_target, f"{output_root}/{path}")  # noqa: PTH211

    def copy_link(source: CacheSource, path: str, link_target: str) -> None:
        archive_path = None
        if seed.name == "uv":
            link_target, archive_path = uv_pointers.redirect_link(source, link_target)
        create_link(path, link_target)
        if archive_path:
            create_directory(archive_path.partition("/")[0])
            create_link(archive_path, link_target)

    for source in reversed(seed.sources):
        for path, directory_fd, status, is_linked in _iterate_entries(seed, source):
            if path in seen_paths or (parent := path.rpartition("/")[0]) not in directory_paths:
                continue
            seen_paths.add(path)
            if stat.S_ISDIR(status.st_mode) and not is_linked:
                directory_paths.add(path)
            if path in mtimes and (is_linked or mtimes[path] >= status.st_mtime_ns):
                continue
            with suppress(OSError):  # A missing entry is only downloaded again.
                if path in directory_paths:
                    create_directory(path)
                    continue
                create_directory(parent)
                name = path.rpartition("/")[2]
                if is_linked:
                    create_link(path, f"{source.mount_point}/{path}")
                elif stat.S_ISLNK(status.st_mode):
                    copy_link(source, path, os.readlink(name, dir_fd=directory_fd))
                elif stat.S_ISREG(status.st_mode):
                    is_pointer = seed.name == "uv" and name.endswith(uv_pointers.POINTER_SUFFIXES)
                    _copy_file(name, directory_fd, status, f"{output_root}/{path}", is_pointer=is_pointer)
                    if name == DATABASE_NAME:
                        _copy_file(f"{name}-wal", directory_fd, status, f"{output_root}/{path}-wal")


def _index_layer(seed: CacheSeed) -> dict[str, float]:
    """Return the mtime of each entry, and delete the links whose originals no longer exist."""
    mtimes: dict[str, float] = {}
    directories = {str(source.mount_point): source.directory for source in seed.sources}
    with suppress(OSError):
        for prefix, directory_names, file_names, directory_fd in _walk_directory(seed.layer):
            for name in (*directory_names, *file_names):
                with suppress(OSError):
                    path, status = prefix + name, os.lstat(name, dir_fd=directory_fd)
                    root = _read_link_root(path, directory_fd, status)
                    if root and not (root in directories and os.path.lexists(f"{directories[root]}/{path}")):
                        os.unlink(name, dir_fd=directory_fd)
                    else:
                        mtimes[path] = float("inf") if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns
    return mtimes


def _iterate_entries(seed: CacheSeed, source: CacheSource) -> Iterator[_SourceEntry]:
    """Yield the entries of `source` that the process needs. Parents come first."""
    layout, selection, skipped_pattern = seed.layout, {}, seed.layout.omitted_pattern
    if source.is_user_cache:
        skipped_pattern += f"|{layout.excluded_pattern}"
        with suppress(OSError):
            selection = select_entries(seed.name, source.directory, seed.project, seed.command_words)
    is_linked_path, is_skipped_path = (
        re.compile(layout.linked_pattern).fullmatch,
        re.compile(skipped_pattern).fullmatch,
    )

    def iterate_directory(directory_name: str, parent_fd: int | None, prefix: str) -> Iterator[_SourceEntry]:
        with suppress(OSError), open_directory(directory_name, parent_fd) as fd:
            for name in selection[prefix] if prefix in selection else os.listdir(fd):  # noqa: PTH208
                try:
                    path, status = prefix + name, os.lstat(name, dir_fd=fd)
                    is_directory = stat.S_ISDIR(status.st_mode)
                    pattern_path = f"{path}/" if is_directory else path
                    if is_skipped_path(pattern_path) or _read_link_root(path, fd, status):
                        continue
                except OSError:
                    continue
                is_large = stat.S_ISREG(status.st_mode) and status.st_size > _MAX_COPIED_BYTES
                is_linked = not stat.S_ISLNK(status.st_mode) and bool(
                    is_linked_path(pattern_path) or (is_large and not _DATABASE_PATTERN.search(name))
                )
                yield path, fd, status, is_linked
                if is_directory and not is_linked:
                    yield from iterate_directory(name, fd, pattern_path)

    return iterate_directory(str(source.directory), None, "")


def _walk_directory(root: Path) -> Iterator[tuple[str, list[str], list[str], int]]:
    """Like `os.fwalk`, with each directory as a prefix of relative paths."""
    prefix_length = len(str(root)) + 1
    for directory, directory_names, file_names, directory_fd in os.fwalk(root):
        yield f"{directory}/"[prefix_length:], directory_names, file_names, directory_fd


def _read_link_root(path: str, directory_fd: int, status: os.stat_result) -> str:
    """Return the mount point that the entry links into, or "" unless this module created it as a link."""
    if not stat.S_ISLNK(status.st_mode):
        return ""
    target = os.readlink(path.rpartition("/")[2], dir_fd=directory_fd)
    return target.removesuffix(f"/{path}") if target.startswith("/") and target.endswith(f"/{path}") else ""


def _copy_file(
    name: str, directory_fd: int, status: os.stat_result, target: str, *, is_pointer: bool = False
) -> None:
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
    with os.fdopen(fd, "rb", buffering=0) as original, open(target, "xb") as copy:  # noqa: PTH123
        if is_pointer:
            copy.write(uv_pointers.rewrite_pointer(name, directory_fd, original.readall()))
        else:
            shutil.copyfileobj(original, copy)
        copy.flush()
        os.fchmod(copy.fileno(), status.st_mode & 0o777)
        os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
