"""Sends every question to the operator, and waits for its one answer."""

from crucible.domain.events import Answer, FeedEntry, Question, QuestionClosed
from crucible.engine.approvals.question_recorder import QuestionRecorder
from crucible.engine.resources import EngineOptions, ProjectResources
from crucible.errors import CrucibleError
from crucible.utils.concurrency import ChangeSignal
lazy from crucible.engine.approvals.shell_patterns import is_command_allowed


class AnswerRequiredError(CrucibleError):
    """A question is open, and the task must stop until it is answered."""


class ApprovalBroker:
    def __init__(self, resources: ProjectResources, options: EngineOptions) -> None:
        self._resources = resources
        self._store = resources.store
        self._approved_stations = options.approved_stations
        self._changed = ChangeSignal()
        self.is_interactive = options.is_interactive
        self.holds_dispatches = False  # If True, every dispatch waits for approval.

    async def request_answer(
        self, question: Question, session_id: str | None, shell_command: str | None = None
    ) -> Answer | None:
        """Return the answer to `question`, waiting for the operator unless a flag or rule preapproves it.

        Returns None in a non-interactive session. A task's question then stays open, and a later call
        returns the stored answer.
        """
        recorder = QuestionRecorder(self._resources, session_id)
        if self.find_preapproval(question, session_id, shell_command):
            return Answer(question.id)
        if question.task_id and (answer := await recorder.consume_answer(question)):
            return answer
        if not self.is_interactive and not question.task_id:
            return None
        question = await recorder.post_question(question)
        if not self.is_interactive:
            return None
        try:
            await self.wait_until_closed(question.id)
        finally:
            if self.is_interactive or not question.task_id:
                await recorder.withdraw_question(question.id)
        answer = self._store.questions.get_answer(question.id)
        if question.task_id:
            await recorder.consume_answer(question)
        return answer

    def find_preapproval(
        self, question: Question, session_id: str | None, shell_command: str | None = None
    ) -> str | None:
        """Return the name of the flag or rule that approves `question` in advance, if there is one."""
        if question.kind not in ("gate", "permission") or (question.kind == "gate" and not question.grant):
            return None
        if question.host:  # Even --yolo leaves the sandbox in place.
            return None
        if question.terminal_command:
            return None
        project = self._resources.project
        if project.flags.yolo:
            return "--yolo"
        if question.kind == "gate" and question.station in self._approved_stations:
            return f"--approve {question.station}"
        grants = self._store.questions.list_grants(session_id, question.task_id)
        rules = [*project.config.permissions.allowed_tools, *grants]
        is_allowed = is_command_allowed(rules, shell_command) if shell_command else question.grant in rules
        return f"the rule {question.grant}" if is_allowed else None

    async def wait_until_closed(self, question_id: int) -> None:
        """Wait until any process answers or withdraws the question, or the operator disconnects."""

        def handle_entry(entry: FeedEntry) -> None:
            if isinstance(entry.event, QuestionClosed):
                self._changed.notify()

        with self._store.feed.subscribe(handle_entry):
            await self._changed.wait_until(
                lambda: not (self.is_interactive and self._store.questions.is_open(question_id))
            )
        await self._store.feed.flush()

    def disconnect_operator(self) -> None:
        """Stop waiting for answers. Tasks' questions stay open, to be answered later."""
        self.is_interactive = False
        self._changed.notify()
