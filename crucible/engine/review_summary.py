"""Describes a change's risk signals and changed tests, for gates, task summaries and pull requests."""

from collections import Counter
from collections.abc import Iterator

from crucible.domain.review_item import ReviewItem
from crucible.rules.required_checks import RISK_SIGNALS_CHECK
from crucible.rules.review_items import find_blocking_signals, list_review_items
from crucible.rules.task_progress import TaskProgress
from crucible.utils.text import truncate_to_line

_MAX_DESCRIPTION_CHARACTERS = 500


def describe_review_items(progress: TaskProgress) -> list[str]:
    """Return one line for each changed test and each risk signal that does not block."""
    return [*map(_describe_item, list_review_items(progress)), *_iterate_waived_signals(progress)]


def iterate_review_cautions(progress: TaskProgress) -> Iterator[str]:
    """Yield a total for the changed tests, which a gate lists separately, and a line for each signal."""
    items = list_review_items(progress)
    if counts := Counter(item.kind for item in items if item.category == "test"):
        totals = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
        yield f"Existing tests changed ({totals}). Approving confirms that."
    signals = [item for item in items if item.category == "signal"]
    yield from map(_describe_item, sorted(signals, key=lambda item: item.is_accepted))
    yield from _iterate_waived_signals(progress)


def _describe_item(item: ReviewItem) -> str:
    sentences = [truncate_to_line(item.description, _MAX_DESCRIPTION_CHARACTERS).rstrip(".") + "."]
    if item.justification:
        sentences.append(f'Justification: "{item.justification}"')
    return " ".join([*sentences, item.decision])


def _iterate_waived_signals(progress: TaskProgress) -> Iterator[str]:
    if waiver := progress.evidence_log.find_waiver(RISK_SIGNALS_CHECK):
        for finding in find_blocking_signals(progress.task):
            text = truncate_to_line(f"{finding.path}: {finding.message}", _MAX_DESCRIPTION_CHARACTERS)
            yield f"{text} Waived by {waiver.by}."
