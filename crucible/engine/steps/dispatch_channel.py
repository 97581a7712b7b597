"""The engine's end of a running dispatch: its activity, questions, notes and budget."""

import asyncio
from contextlib import ExitStack
from typing import Self

from crucible.backends.requests import ToolPermission
from crucible.domain.events import Activity, Answer, DispatchProgress, FeedEntry, Question
from crucible.domain.task import Task
from crucible.domain.usage import Usage
from crucible.engine.approvals.broker import ApprovalBroker
from crucible.engine.approvals.hosts import HostPermissions
from crucible.engine.approvals.shell_patterns import build_shell_rule
from crucible.engine.budget import BudgetTracker
from crucible.engine.execution_channel import EventChannel
from crucible.engine.resources import ProjectResources
from crucible.engine.task_recorder import TaskRecorder
from crucible.execution.messages import (
    BudgetChanged,
    ExecutorMessage,
    ManualStepRequest,
    OperatorNote,
    PermissionRequest,
    RequestAnswered,
    RequestWithdrawn,
)
from crucible.utils.concurrency import wait_uninterruptibly
from crucible.utils.text import truncate_to_line


class DispatchChannel(EventChannel):
    def __init__(
        self,
        resources: ProjectResources,
        recorder: TaskRecorder,
        broker: ApprovalBroker,
        budget: BudgetTracker,
        hosts: HostPermissions,
        dispatch_id: int,
        station_name: str,
        task: Task | None,
    ) -> None:
        super().__init__(resources.store, recorder, hosts, task.id if task else None)
        self._resources = resources
        self._broker = broker
        self._budget = budget
        self._dispatch_id = dispatch_id
        self._station_name = station_name
        self._sent_note_count = len(task.notes) if task else 0
        self._sent_limit_usd: float | None = None
        self._open_requests: dict[int, asyncio.Task[None]] = {}
        self._subscriptions = ExitStack()
        self.usage = Usage()  # The latest report, which is all that is known of a canceled dispatch.

    async def __aenter__(self) -> Self:
        self._subscriptions.enter_context(self._store.feed.subscribe(self._handle_entry))
        self._budget.listeners.append(self._send_budget)
        self._subscriptions.callback(self._budget.listeners.remove, self._send_budget)
        self._send_new_notes()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._subscriptions.close()
        requests = self._open_requests.values()
        for request in requests:
            request.cancel()
        outcomes = await wait_uninterruptibly(asyncio.gather(*requests, return_exceptions=True))
        await super().__aexit__()
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise errors[0]

    def send(self, message: ExecutorMessage) -> None:
        match message:
            case Activity():
                self._report_activity(message)
            case PermissionRequest(request_id) | ManualStepRequest(request_id):
                self._open_requests[request_id] = asyncio.create_task(self._answer_request(message))
            case RequestWithdrawn(request_id):
                self._open_requests[request_id].cancel()
            case _:
                super().send(message)

    def _report_activity(self, activity: Activity) -> None:
        if activity.usage:
            if activity.usage.cost and activity.usage.cost != self.usage.cost:  # Other processes read it.
                self._start_write(
                    self._store.write(
                        self._store.usage.save_running_cost, self._dispatch_id, activity.usage.cost
                    )
                )
            self.usage = activity.usage
            self._budget.update_running_cost(self._dispatch_id, self._task_id, activity.usage.cost or 0)
        progress = DispatchProgress(self._dispatch_id, activity, task_id=self._task_id)
        self._store.feed.emit(progress, self._recorder.session_id)

    async def _answer_request(self, request: PermissionRequest | ManualStepRequest) -> None:
        answer = None
        try:
            if isinstance(request, PermissionRequest):
                answer = await self._request_permission(request.permission)
            else:
                answer = await self._request_manual_step(request)
        finally:  # Even after an error, so that the station does not wait forever.
            self._outbox.put_nowait(RequestAnswered(request.request_id, answer))

    async def _request_permission(self, permission: ToolPermission) -> Answer | None:
        if permission.host:
            return Answer(
                0, await self._hosts.request_access(permission.host, self._station_name, self._task_id)
            )
        command, session_id = permission.command, self._recorder.session_id
        operation = f"run: {truncate_to_line(command, 200)}" if command else f"use {permission.tool}"
        question = Question(
            0,
            "permission",
            f"{self._station_name} wants to {operation}",
            command or permission.detail,
            self._station_name,
            grant=build_shell_rule(command) if command else permission.tool,
            task_id=self._task_id,
        )
        is_allowed_tool = permission.tool in self._resources.config.permissions.allowed_tools
        if is_allowed_tool or self._broker.find_preapproval(question, session_id, command):
            return Answer(0)
        self._report_activity(Activity("waiting", "your permission"))
        return await self._broker.request_answer(question, session_id, command)

    async def _request_manual_step(self, request: ManualStepRequest) -> Answer | None:
        title = f"Do the step {self._station_name} yourself"
        if self._task_id:
            title += f", in {request.directory}"
        question = Question(0, "manual", title, request.brief, self._station_name, task_id=self._task_id)
        return await self._broker.request_answer(question, self._recorder.session_id)

    def _handle_entry(self, entry: FeedEntry) -> None:
        if entry.sequence and entry.event.task_id == self._task_id:
            self._send_new_notes()

    def _send_new_notes(self) -> None:
        notes = self._store.tasks.get(self._task_id).notes if self._task_id else ()
        for note in notes[self._sent_note_count :]:
            self._outbox.put_nowait(OperatorNote(note))
        self._sent_note_count = len(notes)

    def _send_budget(self) -> None:
        limit_usd = self._budget.get_remaining_usd(
            self._recorder.session_id, self._task_id, self._dispatch_id
        )
        if limit_usd is not None and limit_usd != self._sent_limit_usd:
            self._sent_limit_usd = limit_usd
            self._outbox.put_nowait(BudgetChanged(limit_usd))
