"""Store what sandboxed processes add to package caches, apart from the user's own caches.

A process writes to its own staging directory, because two overlays cannot share one. When it exits, the
new files are renamed into the project's layer, which later processes see on top of the user's cache.
"""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread

from crucible.backends.sandbox.access_rules import (
    DATABASE_NAME,
    CacheSeed,
    DownloadTransfer,
    SandboxPolicy,
    ensure_directory,
)
from crucible.utils.concurrency import run_in_thread
from crucible.utils.files import open_directory, remove_path, write_text_atomically
lazy from crucible.backends.sandbox import cache_downloads
lazy from crucible.backends.sandbox.cache_seeds import write_missing_entries

_MAX_STAGING_AGE_SECONDS = 2 * 24 * 3600  # An older staging directory was left by a killed process.
_MAX_SEED_AGE_SECONDS = 3600


def get_cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def get_sandbox_cache_directory() -> Path:
    return get_cache_home().resolve() / "crucible" / "sandbox"


def get_project_cache_directory(checkout: Path) -> Path:
    digest = hashlib.sha256(bytes(checkout)).hexdigest()[:10]
    return get_sandbox_cache_directory() / "projects" / f"{checkout.name}-{digest}"


@asynccontextmanager
async def stage_cache_writes(policy: SandboxPolicy) -> AsyncIterator[SandboxPolicy]:
    """Seed the caches, and yield `policy` with a staging directory for each persistent overlay."""
    layers = {path: overlay.layer for path, overlay in policy.overlays.items() if overlay.layer}
    if not (layers or policy.cache_seeds or policy.disposable_paths):
        yield policy
        return
    with ExitStack() as stack:
        for path in policy.disposable_paths:
            stack.callback(_remove_disposable_path, path)
        transfers = stack.enter_context(ExitStack())  # These follow the merges below.
        overlays = dict(policy.overlays)
        for path, layer in layers.items():
            staging = stack.enter_context(create_staging_directory(get_sandbox_cache_directory()))
            stack.callback(merge_into_layer, staging / "upper", layer)
            overlays[path] = replace(overlays[path], staging_directory=staging)
        has_exited = Event()
        try:
            if policy.cache_seeds:
                await run_in_thread(seed_layers, policy.cache_seeds)
            if policy.download_transfers:
                transfer = _transfer_downloads(policy.download_transfers, has_exited)
                await run_in_thread(transfers.enter_context, transfer)
            yield replace(policy, overlays=overlays)
            has_exited.set()
        finally:
            await run_in_thread(stack.close)


def merge_into_layer(source: Path, layer: Path) -> None:
    """Move the entries of `source` into `layer`. Each new file or directory tree appears atomically."""
    # A lost entry is only downloaded again.
    with suppress(OSError), _open_writable_directory(layer) as layer_fd:
        _merge_directory(source, layer_fd)


def seed_layers(seeds: Iterable[CacheSeed]) -> None:
    for seed in seeds:
        sources_text = ascii(seed.sources)  # Links into a source that is no longer mounted would dangle.
        with suppress(OSError):
            if (
                seed.marker
                and time.time() - seed.marker.stat().st_mtime < _MAX_SEED_AGE_SECONDS
                and seed.marker.read_text() == sources_text
            ):
                continue
        with suppress(OSError), create_staging_directory(get_sandbox_cache_directory()) as staging:
            write_missing_entries(seed, staging / "upper")
            merge_into_layer(staging / "upper", ensure_directory(seed.layer))
            if seed.marker:
                write_text_atomically(seed.marker, sources_text)


@contextmanager
def _transfer_downloads(transfers: Sequence[DownloadTransfer], has_exited: Event) -> Iterator[None]:
    """`has_exited` remains unset if the process is interrupted."""
    seeded_stamps = [cache_downloads.read_entry_stamps(transfer.directory) for transfer in transfers]
    yield
    for transfer, stamps in zip(transfers, seeded_stamps, strict=True):
        with suppress(OSError):
            if cache_downloads.read_entry_stamps(transfer.directory) != stamps:
                cache_downloads.remove_other_entries(
                    transfer.name, transfer.directory, stamps, is_complete=has_exited.is_set()
                )
                merge_into_layer(transfer.directory, ensure_directory(transfer.layer))


def _remove_disposable_path(path: Path) -> None:
    """Deleting thousands of entries takes seconds, so only the rename delays the process's result."""

    def remove_trash() -> None:
        with suppress(OSError):
            remove_path(trash)

    trash = ensure_directory(get_sandbox_cache_directory() / "staging") / uuid.uuid4().hex
    with suppress(OSError):
        path.rename(trash)
        Thread(target=remove_trash).start()


def _merge_directory(source: Path, target_fd: int) -> None:
    """The target is a descriptor, because another sandbox could replace a directory in it with a symlink."""
    if os.path.lexists(source / DATABASE_NAME):  # Another version's write-ahead log would corrupt it.
        for suffix in ("-wal", "-shm"):
            with suppress(OSError):
                (source / f"{DATABASE_NAME}{suffix}").touch(exist_ok=False)
    for path in list(source.iterdir()):
        with suppress(OSError):
            is_directory = path.is_dir(follow_symlinks=False)
            if is_directory:  # Go makes its directories read-only, which prevents a rename.
                path.chmod(path.stat().st_mode | stat.S_IRWXU)
            with suppress(FileNotFoundError):
                is_target_directory = stat.S_ISDIR(os.lstat(path.name, dir_fd=target_fd).st_mode)
                if is_directory and is_target_directory and not _is_opaque(path):
                    with _open_writable_directory(path.name, target_fd) as child_fd:
                        _merge_directory(path, child_fd)
                    continue
                if is_target_directory:
                    shutil.rmtree(path.name, dir_fd=target_fd)
                elif is_directory:
                    os.unlink(path.name, dir_fd=target_fd)
            os.rename(path, path.name, dst_dir_fd=target_fd)


def _is_opaque(directory: Path) -> bool:
    """Return whether a process deleted `directory` in an overlay and then created it again."""
    return sys.platform == "linux" and "user.overlay.opaque" in os.listxattr(directory)


@contextmanager
def _open_writable_directory(path: Path | str, parent_fd: int | None = None) -> Iterator[int]:
    with open_directory(path, parent_fd) as fd:
        os.fchmod(fd, os.fstat(fd).st_mode | stat.S_IRWXU)
        yield fd


@contextmanager
def create_staging_directory(cache_directory: Path) -> Iterator[Path]:
    root = cache_directory / "staging"
    root.mkdir(parents=True, exist_ok=True)
    for directory in root.iterdir():
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > _MAX_STAGING_AGE_SECONDS:
                remove_path(directory)
    with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as name:
        Path(name, "upper").mkdir()
        Path(name, "work").mkdir()
        yield Path(name)
