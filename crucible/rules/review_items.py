"""Lists a change's risk signals and changed tests, and decides which of them a person must confirm."""

from dataclasses import replace

from crucible.domain.evidence import Finding
from crucible.domain.review_item import ReviewItem
from crucible.domain.task import Task
from crucible.rules.changed_tests import map_changed_tests, map_justifications
from crucible.rules.task_progress import TaskProgress

_TEST_KIND_ORDER = ("deleted", "skipped", "edited", "updated")


def find_blocking_signals(task: Task) -> tuple[Finding, ...]:
    return tuple(
        Finding("blocking", signal.message, signal.path, signal.line)
        for signal in task.risk_signals
        if signal.severity == "blocking"
    )


def list_review_items(progress: TaskProgress) -> list[ReviewItem]:
    """Return the changed tests and the review signals, with the judges' decisions on the current patch."""
    justifications = map_justifications(progress)
    tests = dict.fromkeys(*tests for tests in map_changed_tests(progress).values())
    items = [
        replace(test, justification=justifications.get(test.id, ""))
        for test in sorted(tests, key=lambda test: _TEST_KIND_ORDER.index(test.kind))
    ]
    items += [
        ReviewItem(signal.id, "signal", signal.kind, signal.message, signal.path, signal.line)
        for signal in progress.task.risk_signals
        if signal.severity == "review"
    ]
    return _add_decisions(progress, items) if items else []


def list_items_to_confirm(progress: TaskProgress) -> list[ReviewItem]:
    """Return the items that no advance approval covers: changed tests, and signals that no judge accepted.

    An operator who created the task with `changes_tests` has already allowed its tests to change.
    """
    allows_test_changes = progress.task.spec.changes_tests and progress.task.from_operator
    return [
        item
        for item in list_review_items(progress)
        if (not allows_test_changes if item.category == "test" else not item.is_accepted)
    ]


def needs_confirmation(progress: TaskProgress) -> bool:
    """Return whether the delivery gate must open, even if it is disabled or was approved before."""
    approval = progress.evidence_log.find_current("approval", progress.delivery_station)
    confirmed_ids = {item.item_id for item in approval.assessments} if approval and approval.passed else set()
    return any(item.id not in confirmed_ids for item in list_items_to_confirm(progress))


def _add_decisions(progress: TaskProgress, items: list[ReviewItem]) -> list[ReviewItem]:
    """Apply the current verdicts to `items`. One judge's rejection overrides another's acceptance."""
    assessments = [
        (verdict.name, assessment)
        for verdict in progress.list_current_evidence()
        if verdict.kind == "verdict" and progress.is_tree_judge(verdict.name)
        for assessment in verdict.assessments
    ]
    items_by_id = {item.id: item for item in items}
    for judge, assessment in sorted(assessments, key=lambda pair: not pair[1].is_accepted):
        if item := items_by_id.get(assessment.item_id):
            items_by_id[item.id] = replace(
                item, judge=judge, is_accepted=assessment.is_accepted, judge_reason=assessment.reason
            )
    return list(items_by_id.values())
