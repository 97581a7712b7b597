"""The hosts that a project's sandboxes may reach beyond its settings. The operator decides each once."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence

from crucible.domain.events import Question
from crucible.engine.approvals.broker import ApprovalBroker
from crucible.engine.resources import ProjectResources
from crucible.engine.transactions import Recorder, transaction

_MAX_PROMPT_COUNT = 10  # For one failed command.


class HostPermissions(Recorder):
    def __init__(self, resources: ProjectResources, session_id: str | None, broker: ApprovalBroker) -> None:
        super().__init__(resources, session_id)
        self._broker = broker
        self._questions = resources.store.questions
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # By host.

    def list_allowed_hosts(self) -> tuple[str, ...]:
        return tuple(host for host, is_allowed in self._questions.list_host_decisions().items() if is_allowed)

    async def request_access(self, host: str, requester: str, task_id: str | None) -> bool:
        """Return whether `host` is allowed. With no stored decision and no operator, it is not."""
        async with self._locks[host]:
            if self._broker.is_interactive and host not in self._questions.list_host_decisions():
                title = f"{requester} wants to connect to {host}"
                detail = "Your answer applies to every station and check of this project."
                question = Question(0, "permission", title, detail, requester, host=host, task_id=task_id)
                await self._broker.request_answer(question, self.session_id)
            return host in self.list_allowed_hosts()

    async def request_hosts(
        self, hosts: Sequence[str], requester: str, task_id: str | None
    ) -> tuple[str, ...]:
        """Return those of a failed command's denied `hosts` that are now allowed."""
        candidates = list(filter(self._resources.config.sandbox.can_prompt_for, hosts))
        return tuple(
            [
                host
                for host in candidates[:_MAX_PROMPT_COUNT]
                if await self.request_access(host, requester, task_id)
            ]
        )

    @transaction
    def allow_hosts(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            self._questions.add_host_decision(host, is_allowed=True)
