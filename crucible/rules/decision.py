"""`decide_next_step`, the pure function that decides what happens to a task."""

from crucible.config.schema import Config
from crucible.domain.evidence import Evidence
from crucible.domain.task import OPEN_STATES, Task
from crucible.rules import reasons
from crucible.rules.attempts import decide_attempts_step
from crucible.rules.finding_decision import decide_refuted_stop, is_refuted
from crucible.rules.message_rules import add_message_dispatch
from crucible.rules.route_decision import decide_check_step, decide_dispatch_step, decide_route_step
from crucible.rules.routes import is_station_active
from crucible.rules.steps import (
    ConfirmReproducer,
    Deliver,
    Escalate,
    RequestAnswer,
    RequestApproval,
    RunChecks,
    RunStations,
    Step,
    Stop,
)
from crucible.rules.task_progress import TaskProgress
lazy from crucible.rules.review_decision import decide_review_step


def decide_next_step(task: Task, evidence: tuple[Evidence, ...], config: Config) -> Step:
    """Return the task's next step: the route's, or the one toward `task.requested_station` if it is set."""
    if task.state not in OPEN_STATES:
        if task.requested_station:
            return reasons.reject_call(f"{task.id} is {task.state}.")
        return Stop(task.state, task.status_reason)
    if task.canceled:
        if task.requested_station:
            return reasons.reject_call(f"{task.id} was canceled.", reasons.suggest_retry(task))
        return reasons.stop_until_retry(task, "waiting", "canceled", "The task was canceled.")
    if task.spec.route not in config.routes:
        message = f'The route "{task.spec.route}" is no longer in the config.'
        return reasons.stop_until_retry(task, "waiting", "route_missing", message)

    progress = TaskProgress(task, evidence, config)
    if task.review and task.requested_station:
        return reasons.reject_call(f"{task.id} only reviews existing commits.")
    if task.review:
        return decide_review_step(progress, task.review)
    if attempts_step := decide_attempts_step(progress):
        return attempts_step
    route_step = decide_route_step(progress)
    if _is_validation(route_step):  # It precedes a call, which must get its result.
        return route_step
    if task.requested_station:
        return _decide_station_call(task.requested_station, route_step, progress)
    if task.auto_advance:
        return add_message_dispatch(route_step, progress)
    if isinstance(route_step, Stop | RequestAnswer):
        return route_step
    has_only_reproducer = progress.reproducer and not (
        progress.builder and progress.has_passed(progress.builder)
    )
    if (
        task.files
        and not has_only_reproducer
        and isinstance(check_step := decide_check_step(progress), RunChecks)
    ):
        return check_step
    message = f"Automatic advance is off for this task: {reasons.describe_blocker(route_step, progress)}."
    return reasons.stop_until_retry(task, "waiting", "awaiting_call", message)


def _is_validation(step: Step) -> bool:
    if isinstance(step, RunChecks):
        return step.checks[0].purpose == "finding_validation"
    return isinstance(step, ConfirmReproducer)


def _decide_delivery_call(route_step: Step, progress: TaskProgress) -> Step:
    """Allow a request to ship only if the route's next step is a check or a part of delivery."""
    task, station = progress.task, progress.delivery_station
    delivery_steps = (RequestApproval(station), RunStations((station,)), Deliver())
    if isinstance(route_step, RunChecks) or route_step in delivery_steps:
        return route_step
    return reasons.reject_blocked_call(
        f"{task.id} cannot ship", route_step, progress, reasons.suggest_retry(task)
    )


def _decide_station_call(station: str, route_step: Step, progress: TaskProgress) -> Step:
    """Apply the route's rules to a station that was called by name."""
    task, config = progress.task, progress.config
    if station == progress.delivery_station:
        return _decide_delivery_call(route_step, progress)
    if station not in config.stations:
        message = f"{task.id} was waiting for the station {station}, which is no longer in the config."
        return reasons.reject_call(message, reasons.suggest_retry(task))
    role = progress.get_role(station)
    if role == "deliver":
        return reasons.reject_call(
            f"{task.id} is delivered by {progress.delivery_station}, not by {station}."
        )
    if unmet_requirements := [
        name
        for name in config.stations[station].requires
        if is_station_active(name, task, config) and not progress.has_passed(name)
    ]:
        names = " and ".join(unmet_requirements)
        return reasons.reject_call(f"{station} cannot run on {task.id}: it requires {names} to have passed.")
    if role == "judge":
        return _decide_judge_call(station, progress)
    if isinstance(route_step, Escalate) and role == progress.get_role(route_step.station):
        return route_step
    if role == "write" and isinstance(route_step, Stop) and not progress.has_rounds_left:
        prefix = f"{task.id} has reached limits.rounds={config.limits.rounds}"
        return reasons.reject_blocked_call(prefix, route_step, progress)
    if isinstance(route_step, RunStations):
        pending = config.stations[route_step.stations[0]]
        if (pending.role, pending.reproduces) == (role, config.stations[station].reproduces):
            return decide_dispatch_step([station], progress, route_step.repairs)
    return decide_dispatch_step([station], progress)


def _decide_judge_call(judge: str, progress: TaskProgress) -> Step:
    task = progress.task
    if (verdict := progress.find_verdict(judge)) and verdict.outcome == "failed":
        if not is_refuted(progress, verdict):
            message = f"{judge} has failed this version of {task.id}. Repair its findings first."
            return reasons.reject_call(message)
        if stop := decide_refuted_stop(progress, verdict):
            return reasons.reject_blocked_call(f"{judge} cannot run again on {task.id}", stop, progress)
    prefix = f"{judge} cannot run on {task.id}"
    if progress.is_tree_judge(judge) and progress.builder and not task.files:
        return reasons.reject_call(f"{prefix}: there is no change to judge.")
    check_step = decide_check_step(progress) if task.files else None
    if check_step is None:
        return decide_dispatch_step([judge], progress)
    if isinstance(check_step, RunChecks):
        return check_step
    return reasons.reject_blocked_call(prefix, check_step, progress)
