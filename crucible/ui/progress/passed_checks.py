"""Collapses each task's consecutive passing checks into one entry while several tasks run."""

from dataclasses import replace

from crucible.domain.events import DispatchStarted, Event, EvidenceRecorded, Question, TaskChanged
from crucible.domain.evidence import Evidence

_MIN_RUNNING_TASK_COUNT = 2


class PassedCheckBuffer:
    def __init__(self) -> None:
        self._checks_by_task: dict[str | None, list[Evidence]] = {}

    def try_add(self, event: Event, running_task_count: int) -> bool:
        """Buffer `event` and return True if it is a pass that needs no entry of its own."""
        if not isinstance(event, EvidenceRecorded):
            return False
        check = event.evidence
        is_collapsing = running_task_count >= _MIN_RUNNING_TASK_COUNT or event.task_id in self._checks_by_task
        if not (is_collapsing and check.kind == "check" and check.passed and not check.is_flaky):
            return False
        self._checks_by_task.setdefault(event.task_id, []).append(check)
        return True

    def pop_summary_before(self, event: Event) -> EvidenceRecorded | None:
        """Return the task's buffered checks as one event, if `event` shows that its checks have ended."""
        if not isinstance(event, TaskChanged | DispatchStarted | Question):
            return None
        if not (checks := self._checks_by_task.pop(event.task_id, None)):
            return None
        names = ", ".join(dict.fromkeys(check.name for check in checks))
        summary = replace(checks[0], name=names, seconds=sum(check.seconds for check in checks))
        return EvidenceRecorded(summary, task_id=event.task_id)
