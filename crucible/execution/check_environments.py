"""The pool of clean checkouts in which checks, hooks and setup run. All processes of a project share it."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

from crucible.errors import CrucibleError
from crucible.execution.copy_untracked import list_paths_to_copy
from crucible.execution.file_stamps import list_root_paths
from crucible.execution.process_runner import ProcessRunner
from crucible.execution.requests import SetupSpec
from crucible.execution.setup_cache import ModifiedCacheError, SetupCache, SetupOutput, compute_setup_key
from crucible.execution.setup_inputs import build_setup_inputs, list_accessed_paths
from crucible.git.repository import Repository
from crucible.git.worktrees import has_large_index
from crucible.utils.concurrency import acquire_lock, run_in_thread
from crucible.utils.file_lock import FileLock
lazy from crucible.execution.clean_checkout import CheckoutTarget, CleanCheckout

_PERMANENT_CHECKOUT_COUNT = 2
_MAX_IDLE_SECONDS = 3600  # For the other checkouts.
_MIN_SCAN_STATE_BYTES = 200_000  # About 4,000 paths. Fewer are fast to scan.
_MAX_SCAN_AGE_SECONDS = 5


def get_environments_directory(worktrees_directory: Path) -> Path:
    return worktrees_directory.with_name(f"{worktrees_directory.name}.checks")


class CheckEnvironments:
    def __init__(self, repository: Repository, worktrees_directory: Path) -> None:
        self._repository = repository
        self._root = get_environments_directory(worktrees_directory)
        self._cache = SetupCache(self._root / "setup")
        self._background_tasks: set[asyncio.Task[object]] = set()
        self._stop_requested = Event()
        self._prewarm_task: asyncio.Task[None] | None = None
        self._scans: dict[str | None, asyncio.Task[CleanCheckout | None]] = {}  # By workspace key.

    @asynccontextmanager
    async def open_checkout(
        self, processes: ProcessRunner, tree: str, *, is_staged: bool = False
    ) -> AsyncIterator[CleanCheckout]:
        """Yield a clean checkout of `tree` that is set up. Raises SetupError if setup fails."""
        if self._prewarm_task:
            await asyncio.wait([self._prewarm_task])
        setup = processes.spec.setup or SetupSpec(None)
        target = await self._build_target(processes, setup, tree)
        scan = self._scans.pop(processes.spec.key, None)
        with self._lease_checkout(await scan if scan else None) as checkout:
            await self._prepare_checkout(checkout, processes, setup, replace(target, is_staged=is_staged))
            yield checkout

    async def reset_checkout(self, checkout: CleanCheckout, processes: ProcessRunner) -> None:
        """Discard all writes to a `checkout` that `open_checkout` has yielded."""
        setup = processes.spec.setup or SetupSpec(None)
        target = await self._build_target(processes, setup, checkout.tree)
        await self._prepare_checkout(checkout, processes, setup, target)

    async def install_setup_output(
        self,
        processes: ProcessRunner,
        setup: SetupSpec,
        tree: str,
        directory: Path,
        protected_paths: Collection[str] = (),
    ) -> tuple[str, ...]:
        """Copy the setup output's roots, except `protected_paths`, to `directory`. Return those roots."""
        await processes.require_setup_permission(setup)
        target = await self._build_target(processes, setup, tree)
        key = await run_in_thread(compute_setup_key, setup, self._repository.checkout, target.copied_paths)
        with suppress(ModifiedCacheError):
            outputs = self._cache.find_outputs(key, self._repository.git, tree)
            if output := await run_in_thread(lambda: next(outputs, None)):
                return await self._install_output(output, directory, protected_paths)
        with self._lease_checkout() as checkout:
            output = await self._prepare_checkout(checkout, processes, setup, target)
        return await self._install_output(output, directory, protected_paths) if output else ()

    def prewarm_checkout(self, processes: ProcessRunner, setup: SetupSpec) -> None:
        """Create a large repository's first checkout in the background, while a station runs."""

        async def create_checkout() -> None:
            with suppress(CrucibleError, OSError):  # The first check reports the same error.
                target = await self._build_target(processes, setup, processes.spec.tree)
                with self._lease_checkout() as checkout:
                    await run_in_thread(checkout.reset_files, target, None)

        if not self._prewarm_task and not self._root.exists() and has_large_index(self._repository.git_dir):
            self._prewarm_task = asyncio.create_task(create_checkout())

    def start_scan(self, key: str | None) -> None:
        """Scan a large checkout for the checks of workspace `key`, in the background."""

        def scan_checkout() -> CleanCheckout | None:
            with suppress(OSError), self._lease_checkout() as checkout:
                checkout.scan_files()
                return checkout
            return None

        with suppress(FileNotFoundError):
            if (self._root / "01" / "state.json").stat().st_size > _MIN_SCAN_STATE_BYTES:
                self._scans[key] = self._start_background_task(scan_checkout)

    def renew_scan(self, key: str | None) -> None:
        """Start a scan unless workspace `key` has a current one, and discard it unless checks start soon."""
        scan = self._scans.get(key)
        if scan and scan.done() and not ((checkout := scan.result()) and checkout.is_unused_since_scan()):
            scan = None
        if not scan:
            self.start_scan(key)
        if key in self._scans:
            asyncio.get_running_loop().call_later(_MAX_SCAN_AGE_SECONDS, self.discard_scan, key)

    def discard_scan(self, key: str | None) -> None:
        """Make the next checks of workspace `key` scan again. Call it before an untrusted process starts."""
        self._scans.pop(key, None)

    def remove_idle_checkouts(self) -> None:
        for state_file in self._root.glob("*/state.json"):
            lock = FileLock(state_file.with_name("lock"))
            if int(state_file.parent.name) > _PERMANENT_CHECKOUT_COUNT and lock.acquire():
                with suppress(OSError):  # Disk space is all that is lost.
                    if time.time() - state_file.stat().st_mtime > _MAX_IDLE_SECONDS:
                        CleanCheckout(self._repository, state_file.parent).delete_files()
                lock.release()

    async def close(self) -> None:
        self._stop_requested.set()
        await asyncio.gather(*self._background_tasks, *filter(None, [self._prewarm_task]))

    async def _install_output(
        self, output: SetupOutput, directory: Path, protected_paths: Collection[str]
    ) -> tuple[str, ...]:
        roots = await run_in_thread(output.install_files, directory, protected_paths)
        self._start_background_task(partial(output.create_spare, self._stop_requested))
        return roots

    def _start_background_task[T](self, function: Callable[[], T]) -> asyncio.Task[T]:
        task = asyncio.create_task(run_in_thread(function))
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def _build_target(self, processes: ProcessRunner, setup: SetupSpec, tree: str) -> CheckoutTarget:
        spec = processes.spec
        copied_paths = await run_in_thread(list_paths_to_copy, self._repository.checkout, setup.copy_patterns)
        branch = f"crucible/{spec.task_id or 'checks'}"
        return CheckoutTarget(spec.base, tree, branch, spec.base_branch, tuple(copied_paths))

    @contextmanager
    def _lease_checkout(self, scanned: CleanCheckout | None = None) -> Iterator[CleanCheckout]:
        directories = (self._root / f"{number:02}" for number in itertools.count(1))
        directory, lock = next(
            (directory, lock) for directory in directories if (lock := FileLock(directory / "lock")).acquire()
        )
        try:
            if scanned and scanned.directory.is_relative_to(directory) and scanned.is_unused_since_scan():
                yield scanned
            else:
                yield CleanCheckout(self._repository, directory)
        finally:
            lock.release()

    async def _prepare_checkout(
        self, checkout: CleanCheckout, processes: ProcessRunner, setup: SetupSpec, target: CheckoutTarget
    ) -> SetupOutput | None:
        if not setup.command:
            await run_in_thread(checkout.reset_files, target, None)
            return None
        await processes.require_setup_permission(setup)
        key = await run_in_thread(compute_setup_key, setup, self._repository.checkout, target.copied_paths)

        def reset_from_cache() -> SetupOutput | None:
            outputs = self._cache.find_outputs(key, self._repository.git, target.tree)
            for output in filter(checkout.can_use_output, outputs):
                with suppress(ModifiedCacheError):
                    checkout.reset_files(target, output)
                    return output
            return None

        if output := await run_in_thread(reset_from_cache):
            return output
        async with acquire_lock(self._cache.get_lock(target.tree)):
            if output := await run_in_thread(reset_from_cache):
                return output
            output = await self._run_setup(checkout, processes, setup, target, key)
        await run_in_thread(checkout.reset_files, target, output)  # Reverts tracked files and `.git`.
        return output

    async def _run_setup(
        self,
        checkout: CleanCheckout,
        processes: ProcessRunner,
        setup: SetupSpec,
        target: CheckoutTarget,
        key: str,
    ) -> SetupOutput:
        await run_in_thread(checkout.reset_files, replace(target, is_staged=False), None)
        stamps = await run_in_thread(checkout.start_setup)
        await processes.run_setup(setup, checkout.directory, target.tree)

        def store_output() -> SetupOutput:
            accessed_paths = list_accessed_paths(checkout.directory, stamps)
            output_stamps = checkout.list_setup_output(target.copied_paths)
            roots = list_root_paths(output_stamps)
            inputs = build_setup_inputs(target.tree, setup.input_patterns, stamps, accessed_paths, roots)
            output = self._cache.add_output(key, inputs, checkout.directory, roots, output_stamps)
            checkout.finish_setup(output, output_stamps)
            return output

        return await run_in_thread(store_output)
