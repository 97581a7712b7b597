"""Runs one station once on an executor, and converts its reply to evidence."""

import asyncio
import time
from dataclasses import replace

from crucible.backends.requests import DispatchResult
from crucible.backends.runner import resolve_backend
from crucible.config.stations import Station
from crucible.domain.events import DispatchEnded, Question
from crucible.domain.evidence import Evidence
from crucible.domain.task import Task
from crucible.domain.usage import Usage
from crucible.engine.approvals.broker import AnswerRequiredError, ApprovalBroker
from crucible.engine.budget import BudgetTracker
from crucible.engine.resources import ProjectResources
from crucible.engine.steps.briefs import Brief, add_verdict_reminder
from crucible.engine.steps.dispatch_channel import DispatchChannel
from crucible.engine.steps.dispatch_recorder import DispatchRecorder
from crucible.engine.task_recorder import TaskRecorder
from crucible.engine.task_workspaces import TaskWorkspaces
from crucible.errors import CrucibleError, NoWorkerError, WorkerLostError
from crucible.execution.executor import Executor
from crucible.execution.requests import StationRequest, StationResponse, WorkspaceSpec
from crucible.rules.feedback import REPAIR_QUESTION_KEY
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.hosts import describe_denied_hosts
from crucible.utils.redaction import redact
from crucible.utils.text import truncate_middle, truncate_to_line
lazy from crucible.engine.delivery.commit_message import split_station_reply
lazy from crucible.rules.verdict_parser import parse_justifications, parse_question, parse_verdict

_MAX_REPORT_CHARACTERS = 4000
_MAX_FAULT_CHARACTERS = 2000
_LOCAL_BACKENDS = {"manual", "model"}  # These need the operator, or the operator's provider keys.


@frozen_dataclass
class DispatchPlan:
    name: str
    station: Station  # A copy, because the config can be reloaded during the dispatch.
    task: Task | None
    workspace: WorkspaceSpec
    brief: Brief = Brief("")
    is_repair: bool = False
    resume_token: str | None = None

    @property
    def task_id(self) -> str | None:
        return self.task.id if self.task else None


@frozen_dataclass
class Dispatcher:
    resources: ProjectResources
    recorder: TaskRecorder
    budget: BudgetTracker
    broker: ApprovalBroker
    workspaces: TaskWorkspaces

    async def run_dispatch(self, plan: DispatchPlan) -> Evidence:
        """Run the station and record its evidence. A judge that gives no valid verdict is asked once more."""
        await self._wait_if_on_hold(plan)
        evidence, result = await self._run_until_reported(plan, is_last_attempt=False)
        if evidence.outcome == "invalid":
            brief = add_verdict_reminder(plan.brief, result.text)
            retry_plan = replace(plan, brief=brief, resume_token=result.resume_token)
            evidence, _ = await self._run_until_reported(retry_plan, is_last_attempt=True)
        return evidence

    async def prewarm_station(self, plan: DispatchPlan) -> None:
        await self._select_executor(plan).prewarm_station(self._build_request(plan))

    def _select_executor(self, plan: DispatchPlan) -> Executor:
        if _LOCAL_BACKENDS.intersection([plan.station.backend, *plan.station.fallback]):
            return self.workspaces.local_executor
        return self.workspaces.select_executor(plan.task)

    def _build_request(self, plan: DispatchPlan) -> StationRequest:
        config, can_resume = self.resources.config, bool(plan.resume_token and plan.brief.follow_up)
        return StationRequest(
            plan.workspace,
            "write" if plan.station.role == "write" else "read",
            plan.name,
            plan.station,
            mcp={name: config.mcp[name] for name in plan.station.mcp if name in config.mcp},
            idle_timeout_seconds=config.limits.idle,
            budget_usd=self.budget.get_remaining_usd(self.recorder.session_id, plan.task_id),
            brief=redact(plan.brief.text),
            brief_digest=plan.brief.digest,
            resume_token=plan.resume_token if can_resume else None,
            follow_up=redact(plan.brief.follow_up) if can_resume else "",
        )

    async def _wait_if_on_hold(self, plan: DispatchPlan) -> None:
        if not self.broker.holds_dispatches:
            return
        question = Question(
            0, "hold", f"Dispatch {plan.name}?", plan.brief.text, plan.name, task_id=plan.task_id
        )
        answer = await self.broker.request_answer(question, self.recorder.session_id)
        if answer is None or not answer.allow:
            if plan.task_id:
                await self.recorder.mark_canceled(plan.task_id)
            suffix = f": {answer.text}" if answer and answer.text else "."
            raise CrucibleError(f"The operator declined to dispatch {plan.name}{suffix}")

    async def _run_until_reported(
        self, plan: DispatchPlan, *, is_last_attempt: bool
    ) -> tuple[Evidence, DispatchResult]:
        """Each dispatch that is lost with its worker has its own record, because it had a cost."""
        for _ in range(WorkerLostError.MAX_COUNT_PER_STEP - 1):
            try:
                return await self._run_attempt(plan, is_last_attempt=is_last_attempt)
            except WorkerLostError as error:
                text = f"{error.cause} Running {plan.name} again. The lost dispatch's cost is unknown."
                await self.recorder.publish_warning(plan.task_id, text)
        return await self._run_attempt(plan, is_last_attempt=is_last_attempt)

    def _list_orphaned_dispatch_ids(self, plan: DispatchPlan) -> tuple[int, ...]:
        if not plan.task or self._select_executor(plan) is self.workspaces.local_executor:
            return ()
        records = self.resources.store.dispatches.list_for_task(plan.task.id)
        return tuple(record.id for record in records if record.station == plan.name and not record.has_result)

    async def _run_attempt(
        self, plan: DispatchPlan, *, is_last_attempt: bool
    ) -> tuple[Evidence, DispatchResult]:
        name, task_id, artifacts = plan.name, plan.task_id, self.resources.store.artifacts
        self.budget.require_priced_route(self.recorder.session_id, task_id, {name: plan.station})
        self.budget.require_budget(f"station {name}", self.recorder.session_id, task_id)
        backend, model, start_time = resolve_backend(plan.station), plan.station.model or "", time.monotonic()
        brief_sha256 = artifacts.compute_sha256(
            task_id, artifacts.write(task_id, f"{name}-brief.md", plan.brief.text)
        )
        recorder = DispatchRecorder(self.resources, self.recorder.session_id)
        dispatch_id = await recorder.start_dispatch(task_id, name, backend, model, brief_sha256)
        channel = DispatchChannel(
            self.resources,
            self.recorder,
            self.broker,
            self.budget,
            self.workspaces.hosts,
            dispatch_id,
            name,
            plan.task,
        )

        def build_end_event(result: DispatchResult, summary: str) -> DispatchEnded:
            return DispatchEnded(
                dispatch_id,
                name,
                "failed" if result.failure else "done",
                truncate_to_line(summary, 300),
                usage=result.usage,
                seconds=time.monotonic() - start_time,
                task_id=task_id,
            )

        try:
            async with channel:
                request = replace(
                    self._build_request(plan),
                    dispatch_id=dispatch_id,
                    orphaned_dispatch_ids=self._list_orphaned_dispatch_ids(plan),
                )
                response = await self._select_executor(plan).run_dispatch(request, channel)
            evidence = await self._evaluate_response(plan, response, time.monotonic() - start_time)
            evidence = replace(evidence, worker=response.worker)
        except (asyncio.CancelledError, CrucibleError) as error:
            result = DispatchResult(backend, model=model, usage=channel.usage)
            if isinstance(error, WorkerLostError):
                await recorder.record_partial_usage(task_id, name, result)
                result = replace(result, usage=Usage())
            elif isinstance(error, NoWorkerError):  # It did not start.
                result = replace(result, usage=Usage(cost=0))
            ended = build_end_event(result, str(error))
            await recorder.finish_dispatch(
                replace(ended, state="failed" if isinstance(error, CrucibleError) else "canceled"), result
            )
            self.budget.add_recorded_cost(channel.usage.cost, dispatch_id)
            raise
        result = response.result
        is_unanswered = result.failure is not None and result.failure.kind == "unanswered"
        is_final = not is_unanswered and (is_last_attempt or evidence.outcome != "invalid")
        ended = build_end_event(result, evidence.summary)
        await recorder.finish_dispatch(
            replace(
                ended,
                state="canceled" if is_unanswered else ended.state,
                verdict=evidence if evidence.kind == "verdict" else None,
            ),
            result,
            evidence if is_final else None,
            fulfills_request=evidence.kind != "fault" and plan.station.role != "deliver",
        )
        self.budget.add_recorded_cost(result.usage.cost, dispatch_id)
        if is_unanswered:
            raise AnswerRequiredError(evidence.summary)
        return evidence, result

    async def _evaluate_response(
        self, plan: DispatchPlan, response: StationResponse, seconds: float
    ) -> Evidence:
        """Record a writer's snapshot, and return evidence for the resulting tree."""
        task, name, result = plan.task, plan.name, response.result
        if task and plan.station.role == "write":
            task = await self.workspaces.record_result(task, response.workspace)
        tree = task.tree if task else ""
        if failure := result.failure:
            summary = truncate_middle(f"{failure.cause} {failure.remedy}".strip(), _MAX_FAULT_CHARACTERS)
            return Evidence("fault", name, tree, "failed", summary, key=failure.kind)
        if result.denied_hosts:
            await self.recorder.publish_warning(
                plan.task_id, f"{name}: {describe_denied_hosts(result.denied_hosts)}"
            )
        artifact_name = f"{name}-{plan.station.artifact_type}.md"
        artifact = self.resources.store.artifacts.write(plan.task_id, artifact_name, result.text)
        detail = truncate_middle(result.text.strip(), _MAX_REPORT_CHARACTERS)
        if plan.station.role == "write" and (question := parse_question(result.text)):
            key = REPAIR_QUESTION_KEY if plan.is_repair else ""
            evidence = Evidence("question", name, tree, "passed", question, detail, key=key)
        elif plan.station.role != "judge":
            text = split_station_reply(detail)[0] if plan.station.role == "deliver" else detail
            summary = truncate_to_line(text.partition("\n\n")[0], 200)
            evidence = Evidence("report", name, tree, "passed", summary, detail, repair=plan.is_repair)
            if plan.brief.items:
                evidence = replace(evidence, assessments=parse_justifications(result.text, plan.brief.items))
        elif modified_paths := response.workspace.modified_paths:
            summary = f"{', '.join(modified_paths)} changed while it judged, so its verdict is void."
            evidence = Evidence("verdict", name, tree, "void", summary)
        else:
            evidence = parse_verdict(name, tree, result.text, plan.brief.items)
            if not plan.brief.accepts_reproducers:
                findings = tuple(replace(finding, reproducer="") for finding in evidence.findings)
                evidence = replace(evidence, findings=findings)
        return replace(evidence, artifact=artifact, seconds=seconds, denied_hosts=result.denied_hosts)
