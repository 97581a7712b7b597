"""Decides when the delivery station writes the commit message, and what follows a hook's rejection."""

from crucible.actions import SuggestedAction
from crucible.domain.evidence import Evidence
from crucible.domain.status_reason import StatusReason
from crucible.rules.reasons import suggest_retry
from crucible.rules.steps import RunStations, Step, Stop
from crucible.rules.task_progress import TaskProgress

MAX_MESSAGE_REJECTIONS = 3


def find_message_rejection(progress: TaskProgress) -> Evidence | None:
    """Return the hook's rejection of the current commit message."""
    log, station = progress.evidence_log, progress.delivery_station
    latest = log.find_latest("message", station)
    if latest and not latest.passed and log.get_index(latest) > log.find_last_index("report", [station]):
        return latest
    return None


def needs_message_dispatch(progress: TaskProgress) -> bool:
    if not _is_written_by_station(progress):
        return False
    return not progress.has_passed(progress.delivery_station) or find_message_rejection(progress) is not None


def decide_rejected_message_stop(progress: TaskProgress) -> Stop | None:
    """Stop if the hook has rejected the message since the last retry, and no rewrite remains."""
    if (rejection := find_message_rejection(progress)) is None:
        return None
    log, task = progress.evidence_log, progress.task
    if _is_written_by_station(progress):
        start_index, limit = (
            max(log.last_operator_retry_index, progress.last_write_index),
            MAX_MESSAGE_REJECTIONS,
        )
    else:
        start_index, limit = max(log.last_operator_retry_index, log.get_index(rejection) - 1), 1
    if sum(item.kind == "message" and not item.passed for item in log.list_after(start_index)) < limit:
        return None
    actions = (SuggestedAction("ship", task.id, "--edit", "To write the message"), suggest_retry(task))
    message = f"{rejection.summary}: {rejection.detail}\n"
    return Stop("waiting", StatusReason("commit_message_rejected", message, actions))


def add_message_dispatch(step: Step, progress: TaskProgress) -> Step:
    """If `step` runs the route's last judges, also run a read-only delivery station."""
    if not (isinstance(step, RunStations) and progress.task.files and needs_message_dispatch(progress)):
        return step
    name = progress.delivery_station
    station, preceding_stage = progress.config.stations[name], (*progress.stages[-2:-1], ())[0]
    is_last_review = all(
        judge in preceding_stage and progress.get_role(judge) == "judge" for judge in step.stations
    )
    if not is_last_review or station.mode != "plan" or station.requires:
        return step
    if progress.evidence_log.list_consecutive_faults(name) or decide_rejected_message_stop(progress):
        return step
    return RunStations((*step.stations, name))


def _is_written_by_station(progress: TaskProgress) -> bool:
    station = progress.delivery_station
    return station in progress.route and not (
        progress.task.commit_message or progress.find_station_waiver(station)
    )
