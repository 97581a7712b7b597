"""Stops a task whose steps repeat without changing what the rules decide."""

from crucible.errors import CrucibleError
from crucible.rules.finding_decision import MAX_REFUTED_VERDICTS
from crucible.rules.route_decision import MAX_CRASHES, MAX_VOID_VERDICTS
from crucible.rules.steps import Deliver, RunChecks, RunStations, Step
from crucible.rules.task_progress import TaskProgress

MAX_CHECK_EXECUTIONS = 3  # Checks repeat if the operator edits the worktree while the task runs.
MAX_STEP_EXECUTIONS = MAX_CRASHES * MAX_VOID_VERDICTS * MAX_REFUTED_VERDICTS + 1


class NoProgressError(CrucibleError):
    """A step was decided again although it had been executed."""


class ProgressGuard:
    """Counts each step's executions since the latest write, retry or change of the base."""

    def __init__(self) -> None:
        self._state: tuple[object, ...] = ()
        self._steps: list[Step] = []

    def record_step(self, step: Step, progress: TaskProgress) -> None:
        """Call this before executing `step`. Raises `NoProgressError` if it has reached its limit."""
        if isinstance(step, Deliver):  # Delivery attempts have their own limit.
            return
        change, retry_index = progress.task.change, progress.evidence_log.find_last_index("retry")
        state = (change and change.base_tree, progress.last_write_index, retry_index)
        if state != self._state:
            self._state, self._steps = state, []
        limit = MAX_CHECK_EXECUTIONS if isinstance(step, RunChecks) else MAX_STEP_EXECUTIONS
        if self._steps.count(step) >= limit:
            raise NoProgressError(
                f"{_describe_step(step)} ran {limit} times, and the task made no progress.",
                "For the recorded results, run: crucible task show " + progress.task.id,
            )
        self._steps.append(step)


def _describe_step(step: Step) -> str:
    match step:
        case RunChecks(checks=checks):
            return f"The check {' and '.join(check.name for check in checks)}"
        case RunStations(stations=stations):
            return f"The station {' and '.join(stations)}"
    return f"The step {type(step).__name__}"
