"""Keeps what the project's checks download, by running them once on the base while no other check runs.

A check on a change runs untrusted code, so its own writes to the package caches are discarded.
"""

import asyncio
import hashlib
import logging
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from crucible.backends.sandbox.cache_layers import get_project_cache_directory
from crucible.errors import CrucibleError
from crucible.execution.check_environments import CheckEnvironments
from crucible.execution.messages import SilentChannel
from crucible.execution.process_runner import ProcessRunner
from crucible.execution.requests import CheckSpec
from crucible.utils.concurrency import run_in_thread, run_until_first_completes
from crucible.utils.files import write_text_atomically
from crucible.utils.frozen import frozen_dataclass
lazy from crucible.backends.sandbox.network.registries import is_registry

log = logging.getLogger(__name__)
_IDLE_SECONDS = 1  # A task's requests for checks often follow each other.
_CLOSE_TIMEOUT_SECONDS = 10
_MAX_AGE_SECONDS = 24 * 3600  # A tool that no lock file pins gets new releases.
_INCOMPLETE_SUFFIX = " incomplete"
# With `sandbox.network: true`, no host name is seen, so only the command can indicate a download.
_DOWNLOAD_COMMAND_PATTERN = r"\b(?:bunx|dlx|gradlew?|mvnw?|nox|npx|pipx|tox|uvx)\b|--with\b"
_MANIFEST_PATTERN = re.compile(
    r".*(?:\.(?:lock|toml|gradle|gradle\.kts|csproj)|-lock\.\w+|requirements[^/]*(?:/[^/]+)?\.txt)"
    r"|(?:.*/)?(?:package\.json|pom\.xml|go\.mod|tox\.ini|noxfile\.py|setup\.cfg|Makefile|[Jj]ustfile"
    r"|\.pre-commit-config\.yaml|\.python-version|\w+-wrapper\.properties)"
)


@frozen_dataclass
class _Warmup:
    processes: ProcessRunner
    check: CheckSpec
    contacted_hosts: tuple[str, ...]

    @property
    def is_unobserved_download(self) -> bool:
        is_unfiltered = self.processes.spec.settings.sandbox.network is True
        return is_unfiltered and bool(re.search(_DOWNLOAD_COMMAND_PATTERN, self.check.command))

    def may_have_downloaded(self) -> bool:
        """Blocks on the package managers."""
        environment = self.processes.build_environment(self.processes.repository.checkout)
        env = {**os.environ, **self.check.env}
        return self.is_unobserved_download or any(
            is_registry(host, environment, env) for host in self.contacted_hosts
        )

    def compute_marker(self) -> tuple[Path, str]:
        """Return the file that records the last run, and the digest of the base's manifests."""
        processes, check = self.processes, self.check
        entries = processes.repository.git.read_fields("ls-tree", "-r", "-z", processes.spec.base)
        manifests = [entry for entry in entries if _MANIFEST_PATTERN.fullmatch(entry.partition("\t")[2])]
        name = hashlib.sha256(
            ascii((check.command, check.cwd, processes.compute_cache_scope(check))).encode()
        )
        directory = get_project_cache_directory(processes.repository.checkout) / "warmed"
        return directory / name.hexdigest()[:16], hashlib.sha256(ascii(manifests).encode()).hexdigest()


class CacheWarmer:
    def __init__(self, environments: CheckEnvironments) -> None:
        self._environments = environments
        self._pending: dict[tuple[str, str], _Warmup] = {}  # By command and cwd.
        self._task: asyncio.Task[None] | None = None
        self._pause_count = 0
        self._is_closing = asyncio.Event()

    def add_check(self, processes: ProcessRunner, check: CheckSpec, contacted_hosts: tuple[str, ...]) -> None:
        """Queue `check` if it may need a warm-up. Call it inside `pause_warmup`, whose end starts it."""
        if check.is_configured:
            spec = replace(processes.spec, key=None, task_id=None)
            warmup = _Warmup(replace(processes, spec=spec, channel=SilentChannel()), check, contacted_hosts)
            if contacted_hosts or warmup.is_unobserved_download:
                self._pending[check.command, check.cwd] = warmup

    @asynccontextmanager
    async def pause_warmup(self) -> AsyncIterator[None]:
        """Free the CPU, the ports and the checkout for a check. An interrupted run keeps its downloads."""
        self._pause_count += 1
        try:
            await self._stop_task()
            yield
        finally:
            self._pause_count -= 1
            if self._pending and not self._pause_count and (not self._task or self._task.done()):
                self._task = asyncio.create_task(self._run_pending_checks())

    async def close(self) -> None:
        """Let a short run finish, unless the process has been interrupted."""
        self._is_closing.set()
        current_task = asyncio.current_task()
        try:
            if self._task and not (current_task and current_task.cancelling()):
                await asyncio.wait([self._task], timeout=_CLOSE_TIMEOUT_SECONDS)
        finally:
            await self._stop_task()

    async def _stop_task(self) -> None:
        if task := self._task:
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])

    async def _run_pending_checks(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_closing.wait(), _IDLE_SECONDS)
        for key, warmup in list(self._pending.items()):
            try:
                await self._run_if_outdated(warmup)
            except (CrucibleError, OSError) as error:  # The next check only downloads again.
                log.info("Cannot warm the package caches for check %s: %s", warmup.check.name, error)
            del self._pending[key]

    async def _run_if_outdated(self, warmup: _Warmup) -> None:
        """A run that was too long for one `close` is repeated, but delays no other."""
        marker, digest = await run_in_thread(warmup.compute_marker)
        last_result = ""
        with suppress(OSError):
            if time.time() - marker.stat().st_mtime < _MAX_AGE_SECONDS:
                last_result = marker.read_text()
        if last_result == digest:
            return
        if last_result == digest + _INCOMPLETE_SUFFIX:
            if not self._is_closing.is_set():
                await run_until_first_completes(
                    self._run_on_base(warmup, marker, digest), self._wait_for_close()
                )
            return
        try:
            await self._run_on_base(warmup, marker, digest)
        except asyncio.CancelledError:
            if self._is_closing.is_set():
                with suppress(OSError):
                    write_text_atomically(marker, digest + _INCOMPLETE_SUFFIX)
            raise

    async def _wait_for_close(self) -> None:
        await self._is_closing.wait()

    async def _run_on_base(self, warmup: _Warmup, marker: Path, digest: str) -> None:
        processes = warmup.processes
        if not (
            await processes.backend_runner.is_sandboxed() and await run_in_thread(warmup.may_have_downloaded)
        ):
            return
        tree = await run_in_thread(processes.repository.get_tree, processes.spec.base)
        check = replace(warmup.check, name=f"{warmup.check.name}-cache-warmup", collects_test_results=False)
        async with self._environments.open_checkout(processes, tree) as checkout:
            await processes.run_check(check, checkout, is_cache_warmup=True)
        write_text_atomically(marker, digest)
