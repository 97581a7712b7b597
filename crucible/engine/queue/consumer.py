"""Starts each queued task as soon as it is ready, concurrently with any number of other processes."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress

from crucible.domain.events import FeedEntry, Notice, Question, QuestionClosed, TaskChanged
from crucible.domain.task import OPEN_STATES, Task
from crucible.engine.queue.queue_state import QueueState
from crucible.engine.service import Engine
from crucible.engine.task_locks import get_project_lock, reconcile_task_states
from crucible.engine.task_runner import build_error_reason
from crucible.errors import BusyError, CrucibleError, RefusedError, UntrustedError
from crucible.utils.concurrency import acquire_lock

log = logging.getLogger(__name__)
_OWNER_CHECK_INTERVAL_SECONDS = 2.0  # A process that dies or releases a task's lock publishes no event.
_START_TIMEOUT_SECONDS = 2.0  # Bounds how long one task's start holds the scheduling lock.


class QueueConsumer:
    """Wakes on the event feed and on free job slots. Its only periodic work is detecting dead owners."""

    def __init__(self, engine: Engine, lanes: Collection[str]) -> None:
        self._engine = engine
        self._store = engine.resources.store
        self._recorder = engine.get_components().recorder
        self._state = QueueState(engine.resources.project, self._store, engine.broker, lanes)
        self._jobs: dict[str, asyncio.Task[Task]] = {}
        self._locked_task_ids: set[str] = set()  # Queued, but locked by another process.
        self._awaited_task_ids: dict[str, None] = {}  # Other processes' tasks that this one has waited for.
        self._wakeup = asyncio.Event()
        self._next_owner_check_time = time.monotonic() + _OWNER_CHECK_INTERVAL_SECONDS

    async def run_until_idle(self, idle_timeout_seconds: float = 0) -> bool:
        """Run tasks until none can start, and return whether any ran.

        Waits up to `idle_timeout_seconds` for the first task to be ready.
        """
        has_run_tasks = False
        idle_deadline = time.monotonic() + idle_timeout_seconds
        self._engine.slots.listeners.append(self._wakeup.set)
        try:
            with self._store.feed.subscribe(self._handle_feed_entry):
                while True:
                    self._wakeup.clear()
                    await self._collect_finished_jobs()
                    await self._reclaim_orphaned_tasks()
                    await self._start_ready_tasks()
                    if self._jobs:
                        idle_deadline, has_run_tasks = 0, True
                    elif not await self._should_keep_waiting(idle_deadline):
                        return has_run_tasks
                    await self._wait_for_wakeup(idle_deadline)
        finally:
            self._engine.slots.listeners.remove(self._wakeup.set)
            for job in self._jobs.values():  # This cancels only the wait. The engine stops the tasks on exit.
                job.cancel()

    def list_reported_tasks(self) -> list[Task]:
        """Return the tasks that determine the exit code: those that ran, were blocked, or blocked others."""
        scheduler = self._state.scheduler
        task_ids = [
            *self._engine.scheduler.handled_task_ids,
            *self._awaited_task_ids,
            *scheduler.requested_task_ids,
            *scheduler.get_blocking_task_ids(),
        ] or [entry.id for entry in self._state.list_stopped_tasks()]
        tasks = map(self._store.tasks.get, dict.fromkeys(task_ids))
        return [task for task in tasks if task.state != "running"]

    def _handle_feed_entry(self, entry: FeedEntry) -> None:
        if isinstance(entry.event, TaskChanged | Question | QuestionClosed):
            self._wakeup.set()

    async def _wait_for_wakeup(self, idle_deadline: float) -> None:
        now, deadline = time.monotonic(), self._next_owner_check_time
        if now < idle_deadline:
            deadline = min(deadline, idle_deadline)
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - now):
                await self._wakeup.wait()

    async def _should_keep_waiting(self, idle_deadline: float) -> bool:
        """Other processes' tasks count, because this process must take over if their owner dies."""
        if self._engine.budget.is_exhausted():
            return False
        if time.monotonic() < idle_deadline:
            return True
        external_ids = self._state.list_externally_running_tasks()
        if new_ids := [task_id for task_id in external_ids if task_id not in self._awaited_task_ids]:
            self._awaited_task_ids |= dict.fromkeys(new_ids)
            await self._recorder.publish(Notice(f"Waiting for another process: {', '.join(new_ids)}."))
        scheduler = self._state.scheduler
        return bool(external_ids or self._locked_task_ids) or scheduler.is_blocked_by_running_task()

    async def _collect_finished_jobs(self) -> None:
        for task_id in [task_id for task_id, job in self._jobs.items() if job.done()]:
            error = self._jobs.pop(task_id).exception()
            if isinstance(error, UntrustedError):
                raise error
            if isinstance(error, BusyError):
                self._locked_task_ids.add(task_id)
            elif error and not isinstance(error, RefusedError):  # A refusal has already stopped its task.
                await self._record_failure(task_id, error)
            self._state.release_task(task_id, can_restart=task_id not in self._locked_task_ids)

    async def _reclaim_orphaned_tasks(self) -> None:
        """Once per interval, requeue the tasks of dead processes and retry the tasks that were locked."""
        if time.monotonic() < self._next_owner_check_time:
            return
        await reconcile_task_states(self._engine.resources)
        for task_id in self._locked_task_ids - self._jobs.keys():
            self._state.release_task(task_id)
        self._locked_task_ids.clear()
        self._next_owner_check_time = time.monotonic() + _OWNER_CHECK_INTERVAL_SECONDS

    async def _record_failure(self, task_id: str, error: BaseException) -> None:
        """Stop the task that raised `error`, so that the rest of the queue can continue."""
        log.error("%s failed", task_id, exc_info=error)
        if not isinstance(error, CrucibleError):
            error = CrucibleError(f"{error!r}. `crucible logs` has the traceback.")
        if self._store.tasks.get(task_id).state in OPEN_STATES:
            await self._recorder.set_status(task_id, "waiting", build_error_reason(task_id, error))

    def _has_capacity(self) -> bool:
        """A task in the merge queue holds no slot. With one job, the next task still waits to build on it."""
        if self._engine.slots.limit == 1:
            return not self._engine.scheduler.running_task_ids
        return self._engine.slots.has_free_slot

    async def _start_ready_tasks(self) -> None:
        """Claim tasks under a project-wide lock, so that each process sees the others' lanes and scopes."""
        while self._has_capacity() and not self._engine.budget.is_exhausted():
            async with acquire_lock(get_project_lock(self._engine.resources.project, "scheduling")):
                self._state.load_changes()
                if (entry := self._state.claim_next_task()) is None:
                    return
                await self._start_task(entry.id)

    async def _start_task(self, task_id: str) -> None:
        """Start a job, and return once the task's new state is stored or the job has ended."""
        acknowledged = asyncio.Event()

        def handle_entry(entry: FeedEntry) -> None:
            if entry.is_local and isinstance(entry.event, TaskChanged) and entry.event.task_id == task_id:
                acknowledged.set()

        def handle_job_done(_: object) -> None:
            acknowledged.set()
            self._wakeup.set()

        self._jobs[task_id] = asyncio.create_task(self._engine.advance_task(task_id, None))
        self._jobs[task_id].add_done_callback(handle_job_done)
        with self._store.feed.subscribe(handle_entry), suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await acknowledged.wait()
