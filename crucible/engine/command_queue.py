"""Serializes this process's commands for one task."""

import asyncio
from collections.abc import Awaitable, Callable

from crucible.domain.evidence import Evidence


class TaskCommandQueue:
    """Commands execute one at a time, in order. Waiting at a gate is not a command, so it blocks nothing."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._commands: set[asyncio.Task[object]] = set()
        self._runs: set[asyncio.Task[object]] = set()  # The commands that can be interrupted.
        self._drivers: list[asyncio.Task[None]] = []  # Each resubmits a run when a gate is answered.
        self.station_evidence: dict[str, Evidence] = {}  # Collects results for the latest station call.

    @property
    def is_running(self) -> bool:
        return not all(run.done() for run in self._runs)

    @property
    def active_driver(self) -> asyncio.Task[None] | None:
        """The newest unfinished driver. One that waits at a gate outlives that of a rejected command."""
        return next((driver for driver in reversed(self._drivers) if not driver.done()), None)

    def add_driver(self, driver: asyncio.Task[None]) -> None:
        self._drivers = [*(other for other in self._drivers if not other.done()), driver]
        driver.add_done_callback(lambda _: driver.cancelled() or driver.exception())

    def submit_command[T](self, command: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        async def execute_in_order() -> T:
            async with self._lock:
                return await command()

        task = asyncio.create_task(execute_in_order())
        self._commands.add(task)
        task.add_done_callback(self._remove_command)
        return task

    def submit_run(self, run: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        task = self.submit_command(run)
        self._runs.add(task)
        return task

    def interrupt_runs(self) -> None:
        for run in self._runs:
            if not run.cancelling():
                run.cancel()

    async def wait_for_submitted_commands(self) -> None:
        if self._commands:
            await asyncio.wait(self._commands)

    def _remove_command(self, task: asyncio.Task[object]) -> None:
        self._commands.discard(task)
        self._runs.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have been canceled, and asyncio logs an unretrieved error.
