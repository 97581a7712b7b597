"""Implements a backend's callbacks with messages on an `ExecutionChannel`."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from crucible.backends.requests import ToolPermission
from crucible.domain.events import Activity, Answer
from crucible.execution.messages import (
    BudgetChanged,
    ExecutionChannel,
    ManualStepRequest,
    OperatorNote,
    PermissionRequest,
    RequestAnswered,
    RequestWithdrawn,
)


class ChannelCallbacks:
    """`receive_messages` must run for as long as the dispatch does."""

    def __init__(
        self,
        channel: ExecutionChannel,
        directory: str,
        budget_usd: float | None,
        read_diff: Callable[[], Awaitable[str]],
    ) -> None:
        self._channel = channel
        self._directory = directory
        self._budget_usd = budget_usd
        self._read_diff = read_diff
        self._cost_usd = 0.0
        self._request_ids = itertools.count(1)
        self._pending_answers: dict[int, asyncio.Future[Answer | None]] = {}
        self._notes: asyncio.Queue[str] = asyncio.Queue()

    async def receive_messages(self) -> None:
        while True:
            match await self._channel.receive():
                case RequestAnswered(request_id, answer):
                    if (future := self._pending_answers.get(request_id)) and not future.done():
                        future.set_result(answer)
                case OperatorNote(text):
                    self._notes.put_nowait(text)
                case BudgetChanged(limit_usd):
                    self._budget_usd = limit_usd

    def report_activity(self, activity: Activity) -> None:
        if activity.usage:
            self._cost_usd = activity.usage.cost or 0
        self._channel.send(activity)

    def is_budget_exhausted(self) -> bool:
        return self._budget_usd is not None and self._cost_usd >= self._budget_usd

    async def request_permission(self, permission: ToolPermission) -> Answer | None:
        return await self._send_request(PermissionRequest(next(self._request_ids), permission))

    async def request_manual_step(self, brief: str) -> Answer | None:
        return await self._send_request(ManualStepRequest(next(self._request_ids), brief, self._directory))

    async def receive_note(self) -> str:
        return await self._notes.get()

    async def get_diff(self) -> str:
        return await self._read_diff()

    async def _send_request(self, request: PermissionRequest | ManualStepRequest) -> Answer | None:
        future = self._pending_answers[request.request_id] = asyncio.Future[Answer | None]()
        self._channel.send(request)
        try:
            return await future
        except asyncio.CancelledError:
            self._channel.send(RequestWithdrawn(request.request_id))
            raise
        finally:
            del self._pending_answers[request.request_id]
