"""The transactions that open, answer and withdraw questions."""

from dataclasses import replace

from crucible.domain.events import Answer, Question
from crucible.domain.evidence import Assessment, Evidence
from crucible.domain.status_reason import StatusReason
from crucible.engine.task_recorder import get_operator_name
from crucible.engine.transactions import Recorder, transaction

_EMPTY_ANSWER = "No answer was given. Decide yourself, and state your decision in your reply."


class QuestionRecorder(Recorder):
    async def post_question(self, question: Question, waiting_reason: StatusReason | None = None) -> Question:
        """Open `question`, or show it again if it is open. With `waiting_reason`, the task also stops."""
        posted, is_new = await self._post_question(question, waiting_reason)
        if not is_new:
            self._store.feed.emit(posted, self.session_id)
        return posted

    @transaction
    def consume_answer(self, question: Question) -> Answer | None:
        return self._store.questions.consume_answer(question)

    @transaction
    def withdraw_question(self, question_id: int) -> None:
        self._close_question(question_id, None)

    @transaction
    def withdraw_task_questions(self, task_id: str) -> None:
        self._withdraw_questions(task_id)

    @transaction
    def record_answer(self, answer: Answer, author: str = "") -> bool:
        """Return False, and change nothing, if the question is already closed."""
        question = self._close_question(answer.id, answer)
        if question is None:
            return False
        if answer.allow and answer.remember and question.grant:
            self._store.questions.add_grant(question.grant, self.session_id or question.task_id)
        if question.host:
            self._store.questions.add_host_decision(question.host, is_allowed=answer.allow)
        if question.kind == "gate":
            self._add_gate_evidence(question, answer, get_operator_name())
        if question.is_from_station:
            text = "\n".join([*answer.choices, answer.text]).strip() or _EMPTY_ANSWER
            self._answer_pending_question(question.task_id or "", text, author or get_operator_name())
        if question.task_id and (task := self._tasks.get(question.task_id)).state == "waiting":
            self._tasks.save(replace(task, state="queued", status_reason=None))
        return True

    @transaction
    def record_preapproval(self, gate: Question, approver: str) -> None:
        self._withdraw_questions(gate.task_id or "")
        self._add_gate_evidence(gate, Answer(gate.id), approver)

    @transaction
    def _post_question(
        self, question: Question, waiting_reason: StatusReason | None
    ) -> tuple[Question, bool]:
        if question.task_id:
            if waiting_reason:
                self._set_state(
                    self._tasks.get(question.task_id), "waiting", waiting_reason, (question.station,)
                )
            for existing in self._store.questions.list_open(question.task_id):
                if replace(existing, id=question.id) == question:
                    return existing, False
        return self._open_question(question), True

    def _add_gate_evidence(self, gate: Question, answer: Answer, approver: str) -> None:
        """Bind the answer to the tree that the gate showed, even if the task's tree has changed since."""
        if gate.task_id is None or gate.facts is None:
            return
        reason, task = answer.text.strip(), self._tasks.get(gate.task_id)
        if not answer.allow:
            is_repairable = bool(reason and task.files)
            notes = (*task.notes, reason) if reason else task.notes
            self._tasks.save(
                replace(
                    task, requested_station=None, auto_advance=True, canceled=not is_repairable, notes=notes
                )
            )
        self._add_evidence(
            gate.task_id,
            Evidence(
                "approval",
                gate.station,
                gate.facts.tree,
                "passed" if answer.allow else "failed",
                summary=reason,
                detail=reason,
                key=task.change.base if task.change else "",
                by=approver,
                commit_message=gate.facts.commit_message,
                assessments=tuple(
                    Assessment(item_id, answer.allow) for item_id in gate.facts.confirmation_ids
                ),
            ),
        )
