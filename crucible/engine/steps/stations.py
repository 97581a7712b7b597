"""Runs the stations of one stage: builds their briefs, and prewarms the stages that follow."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from importlib import import_module

from crucible.backends.runner import resolve_backend
from crucible.config.stations import Station
from crucible.domain.events import Question
from crucible.domain.evidence import Evidence
from crucible.domain.task import Task
from crucible.engine.approvals.broker import AnswerRequiredError, ApprovalBroker
from crucible.engine.approvals.gates import CHECKOUT_CHANGED, get_gate_grant
from crucible.engine.resources import ProjectResources
from crucible.engine.steps.briefs import build_checkout_brief, build_task_brief
from crucible.engine.steps.dispatch import Dispatcher, DispatchPlan
from crucible.engine.steps.small_model import apply_small_model
from crucible.engine.task_recorder import TaskRecorder
from crucible.engine.task_workspaces import TaskWorkspaces
from crucible.errors import CrucibleError
from crucible.git.private_index import capture_checkout
from crucible.rules.feedback import uses_repair_round
from crucible.rules.steps import RunStations
from crucible.rules.task_progress import TaskProgress
from crucible.utils.concurrency import gather_or_cancel, run_in_thread
from crucible.utils.frozen import frozen_dataclass

_PREWARM_DELAY_SECONDS = 0.1  # Gives the CPU to the station that is starting now.
_MAX_LISTED_PATHS = 10
# What the steps after a writer need. These are imported while it runs. Each grammar uses `resources`.
_PRELOADED_MODULES = (
    *("crucible.engine.change_analysis", "tree_sitter", "importlib.resources"),
    *("crucible.engine.steps.test_proof", "crucible.execution.check_process"),
    *("crucible.rules.caveats", "crucible.rules.verdict_parser", "crucible.engine.review_summary"),
    *("crucible.engine.delivery.deliver", "crucible.engine.delivery.message_validation"),
)


@frozen_dataclass
class StageRunner:
    resources: ProjectResources
    recorder: TaskRecorder
    broker: ApprovalBroker
    workspaces: TaskWorkspaces
    dispatcher: Dispatcher

    async def run_stage(
        self, progress: TaskProgress, step: RunStations, *, with_setup: bool
    ) -> list[Evidence]:
        """Run the stations of `step` concurrently, and return the evidence of each."""
        task, first_name = progress.task, step.stations[0]
        if self.broker.holds_dispatches and first_name != progress.delivery_station:  # One stage at a time.
            step = replace(
                step, stations=tuple(name for name in step.stations if name != progress.delivery_station)
            )
        for name in step.stations:  # Without an agent CLI, fail before anything starts.
            resolve_backend(progress.config.stations[name])
        is_writer = progress.get_role(first_name) == "write"

        briefs = await gather_or_cancel(  # All are built first, so that the stations start in order.
            run_in_thread(build_task_brief, self.resources, progress, name, step.repairs)
            for name in step.stations
        )

        async def run_station(name: str) -> Evidence | AnswerRequiredError:
            brief = briefs[step.stations.index(name)]
            plan = DispatchPlan(
                name,
                _select_station(progress, name),
                task,
                self.workspaces.build_spec(task, with_setup=with_setup),
                brief,
                # A justification uses no repair round.
                is_repair=uses_repair_round(progress, step.repairs) and not brief.items,
                resume_token=self._find_resume_token(progress, name) if is_writer else None,
            )
            try:
                return await self.dispatcher.run_dispatch(plan)
            except AnswerRequiredError as error:  # The other stations are already paid for, so they finish.
                return error

        prewarm = asyncio.create_task(self._prepare_next_steps(progress, first_name))
        try:
            if is_writer:
                async with self._report_checkout_edits(task, first_name):
                    outcomes = [await run_station(first_name)]
            else:
                outcomes = await gather_or_cancel(map(run_station, step.stations))
        finally:
            prewarm.cancel()
        for outcome in outcomes:
            if isinstance(outcome, AnswerRequiredError):
                raise outcome
        if is_writer:
            await self._prewarm_stages(self.resources.load_progress(task.id), first_name, 2)
        return [outcome for outcome in outcomes if isinstance(outcome, Evidence)]

    async def run_on_checkout(self, name: str, request: str, operator_request: str) -> Evidence:
        """Run one dispatch without a task, on a copy of the operator's current files."""
        repository = self.resources.repository
        tree = await run_in_thread(lambda: repository.get_tree(capture_checkout(repository)))
        head = await run_in_thread(lambda: repository.get_tip(None) or repository.empty_commit)
        workspace = await self.workspaces.build_temporary_spec(head, tree)
        brief = build_checkout_brief(self.resources, name, request, operator_request)
        plan = DispatchPlan(name, self.resources.config.stations[name], None, workspace, brief)
        return await self.dispatcher.run_dispatch(plan)

    def _find_resume_token(self, progress: TaskProgress, name: str) -> str | None:
        """A new escalation level starts its own conversation."""
        log = progress.evidence_log
        if log.is_at_new_level(name) and log.find_last_index("question") < log.find_last_index("escalation"):
            return None
        dispatches = self.resources.store.dispatches.list_for_task(progress.task.id)
        return next((record.conversation for record in reversed(dispatches) if record.station == name), None)

    async def _prepare_next_steps(self, progress: TaskProgress, current_station: str) -> None:
        await asyncio.sleep(_PREWARM_DELAY_SECONDS)
        await self._prewarm_stages(progress, current_station, 1)
        await asyncio.sleep(_PREWARM_DELAY_SECONDS)
        for name in _PRELOADED_MODULES:
            await asyncio.to_thread(import_module, name)

    async def _prewarm_stages(self, progress: TaskProgress, current_station: str, stage_count: int) -> None:
        """Start the processes of the next `stage_count` stages, so that no hand-off waits for one."""
        task = progress.task
        if not task.auto_advance or task.in_place:
            return
        stages = itertools.dropwhile(lambda stage: current_station not in stage, progress.stages)
        for name in itertools.chain(*itertools.islice(stages, 1, 1 + stage_count)):
            station = _select_station(progress, name)
            if station.role == "deliver" and (
                task.commit_message or progress.get_role(current_station) == "judge"
            ):
                return  # It does not run, or it runs with the judges.
            gate = Question(0, "gate", "", station=name, grant=get_gate_grant(name))
            if progress.has_dispatch_gate(name) and not self.broker.find_preapproval(
                gate, self.recorder.session_id
            ):
                return  # The task will stop at this gate.
            with suppress(CrucibleError):  # The dispatch itself reports the same error.
                plan = DispatchPlan(name, station, task, self.workspaces.build_spec(task))
                await self.dispatcher.prewarm_station(plan)

    @asynccontextmanager
    async def _report_checkout_edits(self, task: Task, name: str) -> AsyncIterator[None]:
        """Warn if the operator's files change while a station runs without a sandbox. Nothing is reverted."""
        if task.in_place or await self.workspaces.is_sandboxed(task):
            yield
            return
        repository = self.resources.repository

        def read_modification_times() -> set[tuple[str, int]]:
            files = {path: repository.checkout / path for path in repository.list_uncommitted_paths()}
            return {(path, file.stat().st_mtime_ns if file.exists() else 0) for path, file in files.items()}

        times_before = await run_in_thread(read_modification_times)
        yield
        if paths := sorted({path for path, _ in times_before ^ await run_in_thread(read_modification_times)}):
            listed_paths = ", ".join(paths[:_MAX_LISTED_PATHS])
            summary = f"{listed_paths} changed in your checkout while {name} ran without a sandbox."
            await self.recorder.publish_warning(
                task.id, f"{summary} If you did not make those edits, review them: nothing was reverted."
            )
            evidence = Evidence("check", CHECKOUT_CHANGED, task.tree, "failed", summary, required=False)
            await self.recorder.add_evidence(task.id, [evidence])


def _select_station(progress: TaskProgress, name: str) -> Station:
    """After a fault, use the CLI's default model, since a gateway may not serve the small one."""
    station = progress.config.stations[name]
    return station if progress.evidence_log.find_latest("fault", name) else apply_small_model(station)
