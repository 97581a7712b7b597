"""The engine's commands. The chat, `run`, `work` and the MCP server call these through `EngineClient`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Self

from crucible.actions import SuggestedAction
from crucible.config.schema import DeliveryMode
from crucible.config.task_spec import TaskSpec
from crucible.domain.events import CancellationRequested, FeedEntry, Question
from crucible.domain.evidence import Evidence
from crucible.domain.operator_comment import OperatorComment
from crucible.domain.task import OPEN_STATES, StationCallResult, Task
from crucible.engine.approvals.broker import ApprovalBroker
from crucible.engine.approvals.gates import get_gate_grant
from crucible.engine.budget import BudgetTracker
from crucible.engine.components import SessionComponents
from crucible.engine.job_slots import JobSlots
from crucible.engine.resources import EngineOptions, ProjectResources
from crucible.engine.run_scheduler import RunRequest, RunScheduler
from crucible.engine.task_creation import TaskCreator, TaskOrigin
from crucible.engine.task_locks import lock_task, reconcile_task_states
from crucible.engine.task_recorder import get_operator_name, require_startable_by_model
from crucible.errors import RefusedError, UsageError
from crucible.execution.executor import Executor
from crucible.execution.local_executor import LocalExecutor
from crucible.rules.attempts import is_finished_attempt
from crucible.utils.concurrency import run_in_thread
lazy from crucible.engine.attempts.recorder import AttemptRecorder
lazy from crucible.engine.remote_workers import RemoteWorkers
lazy from crucible.engine.task_commands import is_already_shipped


class Engine:
    """Use with `async with`. Leaving the block interrupts the running tasks, which become queued."""

    def __init__(
        self,
        resources: ProjectResources,
        options: EngineOptions,
        creator: TaskCreator,
        executor: Executor | None = None,
    ) -> None:
        if unknown := [name for name in options.approved_stations if name not in resources.config.stations]:
            raise UsageError(f"--approve: there is no station {unknown[0]}.", "Run: crucible stations")
        self.resources = resources
        self.creator = creator
        self._job_limit = options.job_limit
        self.budget = BudgetTracker(resources, options.budget_usd)
        self.broker = ApprovalBroker(resources, options)
        self.slots = JobSlots(self._get_job_limit)
        self.scheduler = RunScheduler(resources, self.broker, self.slots)
        self._tasks = resources.store.tasks
        self._local_executor = LocalExecutor(
            resources.repository,
            resources.project.worktrees_dir,
            resources.store,
            lambda: resources.project.config,
        )
        self.workers: RemoteWorkers | None = None
        if executor is None and resources.project.config.workers.address:
            self.workers = RemoteWorkers(resources, self._local_executor, self.slots.notify_changed)
            executor = self.workers.executor
        self._executor = executor or self._local_executor
        self._components: dict[str | None, SessionComponents] = {}
        self._subscriptions = ExitStack()

    async def __aenter__(self) -> Self:
        self.budget.require_enforceable_option()
        await run_in_thread(self.resources.load_copied_secrets)
        await reconcile_task_states(self.resources)
        self._subscriptions.enter_context(
            self.resources.store.feed.subscribe(self._handle_cancellation_request)
        )
        if self.workers:
            self.workers.reserve_server_port()
            if not self._job_limit:
                self.workers.start_polling()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._subscriptions.close()
        await self.scheduler.stop_all()
        if self.workers:
            await self.workers.stop()
        for executor in dict.fromkeys([self._executor, self._local_executor]):
            await executor.close()

    @property
    def local_job_limit(self) -> int:
        """The limit for work that runs on this machine even if there are workers."""
        return self._job_limit or self.resources.project.config.limits.jobs

    def _get_job_limit(self) -> int:
        return self.workers.job_limit if self.workers and not self._job_limit else self.local_job_limit

    def get_components(self, session_id: str | None = None) -> SessionComponents:
        if session_id not in self._components:
            self._components[session_id] = SessionComponents(
                self.resources, self.budget, self.broker, self._local_executor, self._executor, session_id
            )
        return self._components[session_id]

    # Commands that a model may give.

    async def advance_task(self, task_id: str, session_id: str | None) -> Task:
        request = RunRequest(self._tasks.get(task_id).id, self.get_components(session_id))
        return await self.scheduler.run_or_join(request)

    async def continue_task(self, task_id: str, note: str, session_id: str | None) -> Task:
        recorder = self.get_components(session_id).recorder
        task = await recorder.add_note(task_id, note) if note else self._tasks.get(task_id)
        require_startable_by_model(task)
        is_idle = self.scheduler.get_queue(task.id).active_driver is None
        await recorder.resume_route(task.id, clear_faults=task.state == "waiting" and is_idle)
        return await self.advance_task(task.id, session_id)

    async def call_station(
        self, name: str, brief: str, task_id: str | None, origin: TaskOrigin, session_id: str | None
    ) -> StationCallResult:
        station = self.resources.config.stations.get(name)
        if station is None or station.disabled:
            raise UsageError(f"There is no station {name}.", "Run: crucible stations")
        if task_id:
            task = self._tasks.get(task_id)
            return await self._call_station_on_task(name, brief, task, session_id, origin.from_operator)
        if station.role == "deliver":
            raise RefusedError(f"{name} needs a task: only a task's change can be delivered.")
        if station.role != "write":
            evidence = await self._call_station_on_checkout(name, brief, origin.operator_request, session_id)
            return StationCallResult(None, evidence)
        routes = self.resources.config.routes if station.reproduces else {}
        route = next((route for route, stages in routes.items() if (name,) in stages), "standard")
        [task] = await self.creator.create_tasks(
            [TaskSpec(goal=brief, route=route)], origin, session_id, auto_advance=False
        )
        return await self._call_station_on_task(name, "", task, session_id)

    async def cancel_task(self, task_id: str, session_id: str | None) -> Task:
        task_id, components = self._tasks.get(task_id).id, self.get_components(session_id)
        await components.recorder.request_cancellation(task_id)
        task = await self._submit_command(
            task_id, lambda: components.commands.complete_cancellation(task_id), interrupt=True
        )
        for attempt in self._list_open_attempts(task):
            if not is_finished_attempt(attempt):
                await self.cancel_task(attempt.id, session_id)
        return task

    async def request_changes(
        self, task_id: str, comments: Sequence[OperatorComment], author: str, session_id: str | None
    ) -> Task:
        task, feedback = self._tasks.get(task_id), self.get_components(session_id).feedback
        self._require_not_advancing(task)
        return await self._submit_command(
            task.id, lambda: feedback.request_changes(task.id, comments, author)
        )

    async def set_commit_message(self, task_id: str, text: str, author: str, session_id: str | None) -> Task:
        task, feedback = self._tasks.get(task_id), self.get_components(session_id).feedback
        self._require_not_advancing(task)
        return await self._submit_command(task.id, lambda: feedback.set_commit_message(task.id, text, author))

    # Commands that only the operator may give.

    async def ship_task(
        self,
        task_id: str,
        mode: DeliveryMode | None,
        tree: str | None,
        message: str | None,
        session_id: str | None,
    ) -> Task:
        task, components = self._tasks.get(task_id), self.get_components(session_id)
        if is_already_shipped(task, mode):
            if message is not None and message.strip() != task.result:
                raise RefusedError(f"Cannot change the commit message of {task.id}: it is {task.state}.")
            return task
        self._require_not_advancing(task)

        async def request_delivery() -> None:
            if message is not None and not is_already_shipped(self._tasks.get(task.id), mode):
                await components.feedback.record_valid_message(task.id, message, get_operator_name())
            await components.commands.request_delivery(task.id, mode)

        request = RunRequest(task.id, components, request_delivery, tree or task.tree)
        try:
            return await self.scheduler.run_task(request)
        except RefusedError:
            await components.recorder.set_delivery_mode(task.id, task.mode)
            raise

    async def retry_task(self, task_id: str, note: str, session_id: str | None) -> Task:
        recorder = self.get_components(session_id).recorder
        await reconcile_task_states(self.resources)  # Its process may have died since this one started.
        task = await recorder.grant_retry(task_id, note)
        for attempt in self._list_open_attempts(task):
            if attempt.state != "running" and not is_finished_attempt(attempt):
                await recorder.grant_retry(attempt.id, note)
        return task

    async def choose_attempt(self, task_id: str, attempt_id: str, session_id: str | None) -> Task:
        task, recorder = self._tasks.get(task_id), AttemptRecorder(self.resources, session_id)
        self._require_not_advancing(task)

        async def overrule_comparison() -> Task:
            async with lock_task(self.resources.project, task.id):
                return await recorder.overrule_comparison(task.id, attempt_id)

        return await self._submit_command(task.id, overrule_comparison)

    async def skip_step(self, task_id: str, name: str, reason: str, session_id: str | None) -> Task:
        task, commands = self._tasks.get(task_id), self.get_components(session_id).commands
        self._require_not_advancing(task)
        return await self._submit_command(
            task.id, lambda: commands.waive_step(task.id, name, reason, task.tree)
        )

    async def discard_task(self, task_id: str, session_id: str | None) -> Task:
        task_id, commands = self._tasks.get(task_id).id, self.get_components(session_id).commands
        task = await self._submit_command(task_id, lambda: commands.discard_task(task_id), interrupt=True)
        for attempt in self._list_open_attempts(task):
            await self.discard_task(attempt.id, session_id)
        return task

    async def restore_task(self, task_id: str, session_id: str | None) -> Task:
        task, commands = self._tasks.get(task_id), self.get_components(session_id).commands
        self._require_not_advancing(task)
        task = await self._submit_command(task.id, lambda: commands.restore_task(task.id))
        if task.spec.attempt_count > 1 and not (task.comparison and task.comparison.chosen_id):
            for attempt in self._tasks.list_attempts(task):
                if attempt.state == "discarded":
                    await self.restore_task(attempt.id, session_id)
        return task

    async def _submit_command(
        self, task_id: str, command: Callable[[], Awaitable[Task]], *, interrupt: bool = False
    ) -> Task:
        queue = self.scheduler.get_queue(task_id)
        if interrupt:
            queue.interrupt_runs()
        return await asyncio.shield(queue.submit_command(command))

    def _list_open_attempts(self, task: Task) -> list[Task]:
        return [attempt for attempt in self._tasks.list_attempts(task) if attempt.state in OPEN_STATES]

    def _handle_cancellation_request(self, entry: FeedEntry) -> None:
        task_id = entry.event.task_id
        if isinstance(entry.event, CancellationRequested) and task_id and self._tasks.get(task_id).canceled:
            self.scheduler.get_queue(task_id).interrupt_runs()

    def _require_not_advancing(self, task: Task) -> None:
        """Reject a command that would wait for a whole route. Calls to single stations just queue."""
        if (
            task.auto_advance
            and task.state in ("queued", "running")
            and self.scheduler.get_queue(task.id).is_running
        ):
            raise RefusedError(f"{task.id} is running.", "Send it a note, or cancel it first.")

    async def _call_station_on_task(
        self, name: str, brief: str, task: Task, session_id: str | None, is_from_operator: bool = False
    ) -> StationCallResult:
        components, queue = self.get_components(session_id), self.scheduler.get_queue(task.id)
        station_evidence: dict[str, Evidence] = {}

        async def request_station() -> None:
            if (current := self._tasks.get(task.id)).state not in OPEN_STATES:
                raise RefusedError(f"{task.id} is {current.state}.", "Open a new task for more work.")
            if current.canceled:
                raise RefusedError(f"{task.id} was canceled.", actions=(SuggestedAction("retry", task.id),))
            if not is_from_operator:
                require_startable_by_model(current)
            queue.station_evidence = station_evidence
            await components.recorder.request_station(task.id, name, brief)

        self._require_not_advancing(task)
        stopped_task = await self.scheduler.run_task(RunRequest(task.id, components, request_station))
        return StationCallResult(stopped_task, station_evidence.get(name))

    async def _call_station_on_checkout(
        self, name: str, brief: str, operator_request: str, session_id: str | None
    ) -> Evidence:
        if self.resources.config.stations[name].gate:
            gate = Question(0, "gate", f"Dispatch {name}?", brief, name, grant=get_gate_grant(name))
            answer = await self.broker.request_answer(gate, session_id)
            if answer is None or not answer.allow:
                remedy = (
                    answer.text if answer else f"This session is not interactive. Pass `--approve {name}`."
                )
                raise RefusedError(f"{name} needs the operator's approval, and does not have it.", remedy)
        async with self.slots.hold_anonymous_slot():
            return await self.get_components(session_id).stages.run_on_checkout(name, brief, operator_request)
