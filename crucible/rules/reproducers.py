"""Decides when a reproducer, a test that is written before the fix, is confirmed, rewritten or omitted."""

from collections.abc import Iterator

from crucible.actions import SuggestedAction
from crucible.domain.evidence import Evidence
from crucible.rules.steps import ConfirmReproducer
from crucible.rules.task_progress import TaskProgress
from crucible.utils.text import truncate_to_line

MAX_REPRODUCER_ATTEMPTS = 2


def decide_confirmation_step(progress: TaskProgress) -> ConfirmReproducer | None:
    """Confirm each new report of the station. A reproducer that the builder has worked against is final."""
    log, station = progress.evidence_log, progress.reproducer_station
    if station is None or progress.find_station_waiver(station):
        return None
    result_index = log.find_last_index("reproducer")
    builder_index = log.find_last_index("report", [progress.builder or ""])
    if log.find_last_index("report", [station]) <= result_index:
        return None
    if progress.reproducer and builder_index > result_index:
        return None
    is_last_attempt = _count_rejections(progress) + 1 >= MAX_REPRODUCER_ATTEMPTS
    has_other_work = builder_index >= 0 or progress.task.in_place or log.find_last_index("edit") >= 0
    return ConfirmReproducer(station, discards_rejected_files=is_last_attempt and not has_other_work)


def find_rejection_to_repair(progress: TaskProgress) -> Evidence | None:
    log, station = progress.evidence_log, progress.reproducer_station
    result = log.find_latest("reproducer", station) if station else None
    if result is None or result.outcome != "failed" or progress.find_station_waiver(result.name):
        return None
    return result if _count_rejections(progress) < MAX_REPRODUCER_ATTEMPTS else None


def suggest_reproducer_waiver(progress: TaskProgress) -> tuple[SuggestedAction, ...]:
    if progress.reproducer is None:
        return ()
    purpose = "To let the builder change the reproducer"
    return (SuggestedAction("skip", progress.task.id, progress.reproducer.name, purpose),)


def iterate_reproducer_cautions(progress: TaskProgress) -> Iterator[str]:
    """Yield the reason why a task whose route asks for a reproducer has none."""
    task, config = progress.task, progress.config
    if progress.reproducer or task.spec.kind != "goal":
        return
    for name in (*stage for stage in config.routes.get(task.spec.route, ())):
        if not config.stations[name].reproduces or config.stations[name].disabled:
            continue
        if waiver := progress.find_station_waiver(name):
            reason = str(waiver)
        elif result := progress.evidence_log.find_latest("reproducer", name):
            reason = result.summary
        else:
            reason = "no required check runs tests"
        yield f"No reproducer proves this fix: {truncate_to_line(reason, 400).rstrip('.')}."


def _count_rejections(progress: TaskProgress) -> int:
    evidence = progress.evidence_log.evidence
    return sum((item.kind, item.outcome) == ("reproducer", "failed") for item in evidence)
