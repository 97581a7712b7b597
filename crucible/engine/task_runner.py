"""Executes the steps that `decide_next_step` returns until the task stops. Resuming is running it again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from crucible.actions import SuggestedAction
from crucible.domain.events import GateDetails, Question
from crucible.domain.evidence import Evidence
from crucible.domain.status_reason import ReasonCode, StatusReason
from crucible.domain.task import OPEN_STATES, Task
from crucible.engine.approvals.broker import AnswerRequiredError, ApprovalBroker
from crucible.engine.approvals.gates import build_gate_question, build_waiting_reason
from crucible.engine.components import SessionComponents
from crucible.engine.job_slots import JobSlots
from crucible.engine.original_config import require_original_config
from crucible.engine.progress_guard import NoProgressError, ProgressGuard
from crucible.engine.resources import ProjectResources
from crucible.engine.review.manual_edits import capture_stopped_task
from crucible.engine.task_locks import get_project_lock
from crucible.engine.task_recorder import get_operator_name
from crucible.errors import BudgetExhaustedError, CrucibleError, NoWorkerError, RefusedError, UntrustedError
from crucible.rules.decision import decide_next_step
from crucible.rules.reproducers import suggest_reproducer_waiver
from crucible.rules.required_checks import CONFLICT_MARKERS_CHECK, MERGE_EVIDENCE_NAME
from crucible.rules.steps import (
    ConfirmReproducer,
    Deliver,
    Escalate,
    RejectCall,
    RequestAnswer,
    RequestApproval,
    RunAction,
    RunAttempts,
    RunChecks,
    RunStations,
    Step,
    Stop,
)
from crucible.rules.task_progress import TaskProgress
from crucible.utils.concurrency import acquire_lock, gather_or_cancel, run_in_thread
lazy from crucible.engine.attempts.recorder import AttemptRecorder
lazy from crucible.engine.attempts.runner import AttemptRunner
lazy from crucible.engine.delivery.commit_message import find_commit_message
lazy from crucible.engine.delivery.merge_queue import MergeQueue
lazy from crucible.git.commits import MessageRejectedError

MAX_DELIVERY_ATTEMPTS = 10  # In one run. Reached only if the branch gets new commits during every attempt.
_ERROR_CODES: dict[type, ReasonCode] = {BudgetExhaustedError: "budget_exhausted", NoWorkerError: "no_worker"}


def build_error_reason(task_id: str, error: CrucibleError) -> StatusReason:
    actions = dict.fromkeys((*error.actions, SuggestedAction("retry", task_id)))
    return StatusReason(_ERROR_CODES.get(type(error), "error"), f"{error.message}\n", tuple(actions))


class TaskRunner:
    """One run of one task. The caller holds the task's lock."""

    def __init__(
        self,
        resources: ProjectResources,
        components: SessionComponents,
        broker: ApprovalBroker,
        slots: JobSlots,
        merge_queue: MergeQueue,
        run_attempt: Callable[[str], Awaitable[None]],
        task_id: str,
        approved_tree: str | None = None,
    ) -> None:
        self._resources = resources
        self._components = components
        self._recorder = components.recorder
        self._workspaces = components.workspaces
        self._broker = broker
        self._slots = slots
        self._merge_queue = merge_queue
        self._run_attempt = run_attempt
        self._task_id = task_id
        self._approved_tree = approved_tree  # The tree that the operator saw when they asked to ship.
        self._approved_message = ""  # The commit message at that time. Empty if it was not written yet.
        self._displayed_item_ids: set[str] = set()  # The review items of the open gate for that tree.
        self._delivery_count = 0
        self._station_evidence: dict[str, Evidence] = {}

    async def run_task(self) -> dict[str, Evidence]:
        """Return the latest evidence of each station that ran."""
        if self._load_task().state not in OPEN_STATES:
            return {}
        try:
            async with AsyncExitStack() as cleanup:
                if self._load_task().in_place:
                    await cleanup.enter_async_context(
                        acquire_lock(get_project_lock(self._resources.project, "in-place"))
                    )
                cleanup.callback(self._slots.release, self._task_id)
                cleanup.push_async_callback(lambda: self._workspaces.end_run(self._load_task()))
                await self._slots.acquire(self._task_id)
                try:
                    await self._execute_steps()
                except asyncio.CancelledError, CrucibleError:
                    await self._preserve_work()
                    raise
        except asyncio.CancelledError:
            await self._recorder.record_interruption(self._task_id)
            raise
        except RefusedError:
            raise
        except CrucibleError as error:
            await self._record_error(error)
            if isinstance(error, UntrustedError):
                raise
        return self._station_evidence

    def _load_task(self) -> Task:
        return self._resources.store.tasks.get(self._task_id)

    async def _execute_steps(self) -> None:
        task = await self._recorder.start_run(self._task_id)
        if self._approved_tree:
            progress = self._resources.load_progress(task.id)
            self._approved_message = find_commit_message(self._resources.store, progress)
            for question in self._resources.store.questions.list_open(task.id):
                if question.facts and question.facts.tree == self._approved_tree:
                    self._displayed_item_ids.update(question.facts.confirmation_ids)
        if task.delivery_attempts and await self._components.deliverer.complete_interrupted_delivery(task):
            return
        require_original_config(self._resources, task)
        if task.spec.kind in ("goal", "run", "revert"):
            # The sandbox probe runs now, so that the first station does not wait for it.
            capture = capture_stopped_task(self._resources, self._recorder, self._workspaces, task)
            await gather_or_cancel([capture, self._workspaces.warn_if_unsandboxed(task)])
            progress = self._resources.load_progress(task.id)
            if progress.evidence_log.is_just_retried and (
                task.spec.kind == "goal" or progress.last_write_index >= 0
            ):
                await self._components.base_updater.update_for_retry(progress.task)
        guard = ProgressGuard()
        while (progress := self._resources.load_progress(task.id)).task.state in OPEN_STATES:
            require_original_config(self._resources, progress.task)  # The config may have been reloaded.
            step = decide_next_step(progress.task, progress.evidence_log.evidence, progress.config)
            guard.record_step(step, progress)
            try:
                if not await self._execute_step(step, progress):
                    return
            except MessageRejectedError as error:
                await self._components.messages.record_rejection(task.id, error)

    async def _execute_step(self, step: Step, progress: TaskProgress) -> bool:
        """Return False if the task has stopped."""
        task, components = progress.task, self._components
        if not isinstance(step, RequestApproval) and self._resources.store.questions.list_open(task.id):
            await components.questions.withdraw_task_questions(task.id)
        needs_setup = _can_run_setup(step)
        if isinstance(step, RunStations | RunChecks | ConfirmReproducer | RunAction):
            await self._slots.acquire(task.id)
            if task.change and needs_setup:
                await self._workspaces.prepare(task)
            progress = self._resources.load_progress(task.id)  # Notes may have arrived during the wait.
        match step:
            case RunStations(stations=stations):
                stage = tuple(name for name in stations if name != progress.delivery_station)
                await self._recorder.enter_stations(task.id, stage or stations)
                evidence = await components.stages.run_stage(progress, step, with_setup=needs_setup)
                self._station_evidence |= {item.name: item for item in evidence}
            case RunChecks(checks=checks):
                await components.checks.run_phase(progress.task, checks)
            case ConfirmReproducer():
                await components.checks.confirm_reproducer(progress.task, step)
            case Escalate():
                await components.escalator.escalate_station(progress, step)
            case RunAttempts():
                runner = AttemptRunner(self._resources, components, self._slots, self._run_attempt)
                if stop := await runner.run_attempts(task):
                    await self._stop_task(progress, stop)
                    return False
            case RunAction():
                await components.actions.run_action(progress.task)
            case RequestApproval(station=station):
                return await self._request_approval(progress, station)
            case RequestAnswer(question=evidence_item):
                question = Question(
                    0, "question", evidence_item.summary, station=evidence_item.name, task_id=task.id
                )
                reason = build_waiting_reason(question)
                reason = replace(reason, actions=(*reason.actions, *suggest_reproducer_waiver(progress)))
                await components.questions.post_question(question, reason)
                return False
            case Deliver():
                await self._deliver_task(task)
            case Stop():
                await self._stop_task(progress, step)
                return False
            case RejectCall():
                await self._reject_call(step.reason)
        return True

    async def _request_approval(self, progress: TaskProgress, station: str) -> bool:
        """Return True if the gate is already approved. Otherwise open it, which stops the task."""
        questions = self._components.questions
        gate = await build_gate_question(self._resources, progress, station)
        if station == progress.delivery_station and gate.facts and self._is_covered_by_request(gate.facts):
            approver: str | None = get_operator_name()
        else:
            approver = self._broker.find_preapproval(gate, self._recorder.session_id)
        if approver:
            await questions.record_preapproval(gate, approver)
        else:
            if gate.facts and gate.facts.commit_message:
                await self._components.messages.require_valid_message(progress, gate.facts.commit_message)
            await questions.post_question(gate, build_waiting_reason(gate, progress.delivery_station))
        return bool(approver)

    def _is_covered_by_request(self, details: GateDetails) -> bool:
        """Return whether the operator could see everything in the gate when they asked to ship.

        A script cannot be shown a message that is written later, so it approves that one in advance.
        """
        covers_any_message = not (self._approved_message or self._broker.is_interactive)
        return (
            details.tree == self._approved_tree
            and (covers_any_message or details.commit_message in ("", self._approved_message))
            and self._displayed_item_ids.issuperset(details.confirmation_ids)
        )

    async def _deliver_task(self, task: Task) -> None:
        components = self._components
        self._delivery_count += 1
        self._approved_tree = None  # On another base, the same tree is a different change.
        if self._delivery_count > MAX_DELIVERY_ATTEMPTS:
            raise CrucibleError(
                f"{task.branch} got new commits during each of {MAX_DELIVERY_ATTEMPTS} delivery attempts."
            )
        if task.auto_advance and task.requested_station:  # The route repairs any failure during delivery.
            task = await self._recorder.clear_station_request(task.id)
        await self._workspaces.prepare(task)
        target = await run_in_thread(components.targets.resolve_target, task)
        if target.mode != "apply" and not await components.committer.run_pre_commit_hook(task):
            return
        if target.mode == "merge" and not task.in_place:
            self._slots.release(task.id)
            await self._merge_queue.merge_task(task, target, components.deliverer)
        else:
            await components.deliverer.deliver_task(task.id, target)

    async def _stop_task(self, progress: TaskProgress, stop: Stop) -> None:
        result = ""
        if stop.state == "done":
            result = "\n\n".join(
                item.detail for item in progress.evidence_log.evidence if item.kind == "report"
            )
            await self._workspaces.release(progress.task)
        await self._recorder.stop_run(self._task_id, stop.state, stop.reason, result)
        if parent_id := progress.task.parent_id:
            await AttemptRecorder(self._resources, self._recorder.session_id).requeue_waiting_parent(
                parent_id
            )

    async def _reject_call(self, reason: StatusReason) -> None:
        """Return the task to the state that it would have without the call, and raise `reason`."""
        task = await self._recorder.clear_station_request(self._task_id)
        step = decide_next_step(
            task, self._resources.store.tasks.list_evidence(task.id), self._resources.config
        )
        stop = step if isinstance(step, Stop) and step.state in OPEN_STATES else Stop("waiting", reason)
        await self._recorder.stop_run(task.id, stop.state, stop.reason)
        raise RefusedError(reason.message, actions=reason.actions)

    async def _preserve_work(self) -> None:
        """Snapshot what a station had written when its step was interrupted."""
        if (task := self._load_task()).change and task.state in OPEN_STATES:
            with suppress(CrucibleError):  # The files are still there, and the first error matters more.
                await self._workspaces.capture(task)

    async def _record_error(self, error: CrucibleError) -> None:
        if (task := self._load_task()).state not in OPEN_STATES:
            await self._recorder.publish_warning(task.id, str(error))
            return
        if isinstance(error, NoProgressError):
            reason = replace(build_error_reason(task.id, error), code="no_progress")
            await self._recorder.set_status(task.id, "stuck", reason)
            return
        questions = self._resources.store.questions.list_open(task.id)
        if questions and isinstance(error, AnswerRequiredError):
            reason = build_waiting_reason(questions[0])
        else:
            reason = build_error_reason(task.id, error)
        await self._recorder.set_status(task.id, "waiting", reason)


def _can_run_setup(step: Step) -> bool:
    """Return False while the files may contain conflict markers."""
    if isinstance(step, RunChecks):
        return step.checks[0].purpose != "rule"
    conflict_names = (MERGE_EVIDENCE_NAME, CONFLICT_MARKERS_CHECK)
    return not (isinstance(step, RunStations) and any(item.name in conflict_names for item in step.repairs))
