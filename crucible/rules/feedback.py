"""The exchanges between a writer and a person: review comments, questions and their answers."""

from collections.abc import Sequence

from crucible.domain.evidence import Evidence
from crucible.rules.evidence_log import EvidenceLog
from crucible.rules.task_progress import TaskProgress

MODEL_AUTHOR = "the supervisor"  # The `by` of evidence that a model supplied on the operator's behalf.
MAX_CONSECUTIVE_MODEL_ANSWERS = 3
MAX_EXEMPT_FORGE_REVIEWS = 10
REPAIR_QUESTION_KEY = "repair"


def is_change_request(item: Evidence) -> bool:
    """Return whether `item` is a review: comments, or a gate's rejection with a reason."""
    return item.kind == "comment" or (item.kind == "approval" and not item.passed and bool(item.detail))


def is_exempt_from_rounds(item: Evidence) -> bool:
    """Return whether `item` is a review, or a person's comment on the task's pull request."""
    return is_change_request(item) or (item.kind == "objection" and bool(item.by))


def can_exempt_forge_review(log: EvidenceLog) -> bool:
    """Bound the loop with a bot that has an ordinary account, and comments on every pushed version."""
    recent_evidence = log.list_after(log.last_operator_retry_index)
    trees = {item.tree for item in recent_evidence if item.kind == "objection" and item.by}
    return len(trees) < MAX_EXEMPT_FORGE_REVIEWS


def find_last_review(log: EvidenceLog) -> Evidence | None:
    return next(filter(is_change_request, reversed(log.evidence)), None)


def list_pending_change_requests(progress: TaskProgress) -> list[Evidence]:
    """Return the reviews that no writer has responded to."""
    write_index = progress.last_write_index
    return [
        item
        for item in filter(is_change_request, progress.evidence_log.list_after(write_index))
        if write_index >= 0
        or item.kind == "comment"  # An earlier rejection refuses a dispatch, not a change.
    ]


def find_pending_question(progress: TaskProgress) -> tuple[Evidence, Evidence | None] | None:
    """Return the question of a writer that has not finished since, and its answer if it has one."""
    log = progress.evidence_log
    index = log.find_last_index("question")
    if index <= progress.last_write_index:
        return None
    question = log.evidence[index]
    station = progress.config.stations.get(question.name)
    if station is None or station.disabled or progress.find_station_waiver(question.name):
        return None
    return question, next((item for item in log.list_after(index) if item.kind == "answer"), None)


def can_model_answer(log: EvidenceLog) -> bool:
    """Bound the loop of two models, which uses no repair round."""
    authors = [item.by for item in log.evidence if item.kind == "answer"]
    return authors[-MAX_CONSECUTIVE_MODEL_ANSWERS:] != [MODEL_AUTHOR] * MAX_CONSECUTIVE_MODEL_ANSWERS


def uses_repair_round(progress: TaskProgress, repairs: Sequence[Evidence]) -> bool:
    """Return whether a dispatch for `repairs` counts toward `limits.rounds`. A person's review never does."""
    if any(map(is_exempt_from_rounds, repairs)):
        return False
    if pending := find_pending_question(progress):
        return pending[0].key == REPAIR_QUESTION_KEY
    return any(item.kind != "reproducer" for item in repairs)  # Its attempts have their own limit.
