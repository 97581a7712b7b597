"""The base class of the recorders, which make every write to a task."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate

from crucible.domain.events import (
    Answer,
    Event,
    EvidenceRecorded,
    Question,
    QuestionClosed,
    TaskChanged,
    TaskState,
)
from crucible.domain.evidence import Evidence
from crucible.domain.status_reason import StatusReason
from crucible.domain.task import Task
from crucible.engine.resources import ProjectResources
lazy from crucible.rules.feedback import find_pending_question


class Recorder:
    """Holds the writes that transactions are composed of. Each stores its event with its data."""

    def __init__(self, resources: ProjectResources, session_id: str | None) -> None:
        self._resources = resources
        self._store = resources.store
        self._tasks = resources.store.tasks
        self.session_id = session_id

    def _append_event(self, event: Event) -> None:
        self._store.events.append(event, self.session_id)

    def _add_evidence(self, task_id: str, evidence: Evidence) -> None:
        digest = self._store.artifacts.compute_sha256(task_id, evidence.artifact) if evidence.artifact else ""
        self._tasks.add_evidence(task_id, evidence)
        self._append_event(EvidenceRecorded(evidence, digest, task_id=task_id))

    def _set_state(
        self, task: Task, state: TaskState, reason: StatusReason | None = None, stations: tuple[str, ...] = ()
    ) -> Task:
        """Save `task`, with any other fields that the caller has replaced, in `state`."""
        task = self._tasks.save(replace(task, state=state, status_reason=reason))
        progress = self._resources.load_progress(task.id)
        round_count = progress.evidence_log.round_count
        self._append_event(
            TaskChanged(
                task.title,
                state,
                task.reason,
                progress.stages,
                stations,
                round_count,
                reason,
                task_id=task.id,
            )
        )
        return task

    def _open_question(self, question: Question) -> Question:
        """Store `question`. A task has at most one gate, so a new gate withdraws its other questions."""
        if question.kind == "gate" and question.task_id:
            self._withdraw_questions(question.task_id)
        question = self._store.questions.open(question)
        self._append_event(question)
        return question

    def _close_question(self, question_id: int, answer: Answer | None) -> Question | None:
        question = self._store.questions.close(question_id, answer)
        if question:
            self._append_event(QuestionClosed(question_id, answer, task_id=question.task_id))
        return question

    def _answer_pending_question(self, task_id: str, text: str, author: str) -> None:
        """If a writer has an unanswered question, record the answer that it resumes with."""
        progress = self._resources.load_progress(task_id)
        question, answer = find_pending_question(progress) or (None, None)
        if question and not answer:
            task = progress.task
            self._add_evidence(
                task.id, Evidence("answer", question.name, task.tree, "passed", detail=text, by=author)
            )
            if not task.auto_advance:
                self._tasks.save(replace(task, requested_station=question.name))

    def _withdraw_questions(self, task_id: str, *, keep_gates: bool = False) -> None:
        for question in self._store.questions.list_open(task_id):
            if not (keep_gates and question.kind == "gate"):
                self._close_question(question.id, None)


def transaction[R: Recorder, **P, T](
    method: Callable[Concatenate[R, P], T],
) -> Callable[Concatenate[R, P], Coroutine[Any, Any, T]]:
    """Turn `method` into a coroutine that runs it as one transaction, off the event loop."""

    @wraps(method)
    async def run_transaction(self: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._store.write(method, self, *args, **kwargs)

    return run_transaction
