"""Builds what the operator sees at a gate."""

from collections.abc import Iterator
from dataclasses import replace

from crucible.actions import SuggestedAction
from crucible.domain.events import GateDetails, Question
from crucible.domain.status_reason import StatusReason
from crucible.engine.delivery.target import TargetResolver
from crucible.engine.resources import ProjectResources
from crucible.rules.changed_tests import map_changed_tests
from crucible.rules.feedback import find_last_review
from crucible.rules.reproducers import iterate_reproducer_cautions
from crucible.rules.review_items import list_items_to_confirm, list_review_items
from crucible.rules.task_progress import TaskProgress
from crucible.rules.untested_lines import describe_untested_lines
from crucible.utils.concurrency import run_in_thread
lazy from crucible.engine.approvals.changed_test_diffs import build_test_diffs
lazy from crucible.engine.delivery.commit_message import find_commit_message, read_pull_request_description
lazy from crucible.engine.review_summary import iterate_review_cautions
lazy from crucible.rules.check_cautions import iterate_check_cautions

CHECKOUT_CHANGED = "your checkout"  # The name of the evidence that a station may have edited the checkout.


def get_gate_grant(station: str) -> str:
    return f"gate:{station}"


async def build_gate_details(
    resources: ProjectResources, progress: TaskProgress, station: str
) -> GateDetails:
    task, evidence = progress.task, progress.list_current_evidence()
    if station != progress.delivery_station:
        return GateDetails(task.tree, f"Dispatch {station}", task.files, evidence)
    target = await run_in_thread(TargetResolver(resources).resolve_target, task)
    tests = tuple(item for item in list_review_items(progress) if item.category == "test")
    proofs = map_changed_tests(progress)  # Their findings are shown as `changed_tests`.
    return GateDetails(
        task.tree,
        str(target),
        task.files,
        tuple(replace(item, required=False, findings=()) if item in proofs else item for item in evidence),
        tuple(_iterate_cautions(progress)),
        tests,
        await run_in_thread(build_test_diffs, resources.repository, task, tests) if tests else (),
        tuple(item.id for item in list_items_to_confirm(progress)),
        "" if target.mode == "apply" else find_commit_message(resources.store, progress),
        read_pull_request_description(resources.store, progress) if target.forge else "",
        task.comparison,
    )


async def build_gate_question(resources: ProjectResources, progress: TaskProgress, station: str) -> Question:
    task, details = progress.task, await build_gate_details(resources, progress, station)
    # A gate without a grant cannot be approved by a flag or a rule.
    grant = "" if details.confirmation_ids else get_gate_grant(station)
    return Question(0, "gate", task.title, station=station, grant=grant, facts=details, task_id=task.id)


def build_waiting_reason(question: Question, delivery_station: str = "") -> StatusReason:
    task_id = question.task_id or ""
    if question.facts and question.station == delivery_station:
        message = "The change is ready and needs your approval."
        if confirmation_ids := question.facts.confirmation_ids:
            has_tests = any(test.id in confirmation_ids for test in question.facts.changed_tests)
            cause = "changes existing tests" if has_tests else "has a risk signal that no judge accepted"
            message += f" It {cause}, which only you can confirm."
        return StatusReason("approval_required", message, (SuggestedAction("ship", task_id),))
    if question.kind in ("manual", "question"):
        action = SuggestedAction("answer", task_id, "TEXT", "To answer")
        speaker = f"{question.station} asks: " if question.is_from_station else ""
        return StatusReason("answer_required", f"{speaker}{question.title.rstrip('.')}\n", (action,))
    message = f"{question.station} needs your approval" if question.kind == "gate" else question.title
    return StatusReason("approval_required", f"{message}\n", (SuggestedAction("answer", task_id, "yes"),))


def _iterate_cautions(progress: TaskProgress) -> Iterator[str]:
    task = progress.task
    if not any(check.purpose == "command" for check in progress.checks):
        yield "No check ran: none is configured or detected for this change."
    if not progress.list_tree_judges():
        yield "No station judged this change."
    yield from iterate_reproducer_cautions(progress)
    yield from iterate_check_cautions(progress)
    yield from iterate_review_cautions(progress)
    yield from describe_untested_lines(progress.list_current_evidence())
    review = find_last_review(progress.evidence_log)
    if review and review.tree == task.tree and (index := progress.last_write_index) >= 0:
        report = progress.evidence_log.evidence[index]
        if index > progress.evidence_log.get_index(review):
            yield f'{report.name} changed nothing after your review. Its reply: "{report.summary}"'
    if task.in_place:
        yield "The task ran in place, so the change includes any edits that you made since it started."
    yield from dict.fromkeys(
        item.summary for item in progress.evidence_log.evidence if item.name == CHECKOUT_CHANGED
    )
