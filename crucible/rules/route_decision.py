"""Decides the next step along a task's route. A function that returns None has found nothing to do."""

from collections.abc import Sequence

from crucible.domain.evidence import Evidence
from crucible.domain.status_reason import StatusReason
from crucible.rules import reasons
from crucible.rules.attempts import stop_finished_attempt
from crucible.rules.changed_tests import is_blocking_failure, list_unjustified_proofs
from crucible.rules.check_failures import classify_failure, decide_diagnostic_step
from crucible.rules.escalation import decide_escalation_step
from crucible.rules.feedback import find_pending_question, is_exempt_from_rounds, list_pending_change_requests
from crucible.rules.finding_decision import decide_refuted_stop, decide_validation_step, list_verdict_repairs
from crucible.rules.message_rules import decide_rejected_message_stop, needs_message_dispatch
from crucible.rules.reproducers import decide_confirmation_step, find_rejection_to_repair
from crucible.rules.required_checks import ANY_CHECK, MERGE_EVIDENCE_NAME, RequiredCheck
from crucible.rules.review_items import needs_confirmation
from crucible.rules.steps import (
    Deliver,
    RequestAnswer,
    RequestApproval,
    RunAction,
    RunChecks,
    RunStations,
    Step,
    Stop,
)
from crucible.rules.task_progress import ACTION_NAME, TaskProgress

MAX_CRASHES = 3
MAX_VOID_VERDICTS = 2


def decide_route_step(progress: TaskProgress) -> Step:
    """A writer's question suspends the route. The writer then resumes, with the answer."""
    step = _decide_unsuspended_step(progress)
    if (pending := find_pending_question(progress)) is None:
        return step
    question, answer = pending
    if answer is None:
        return RequestAnswer(question)
    repairs = step.repairs if isinstance(step, RunStations) and step.stations == (question.name,) else ()
    return decide_dispatch_step([question.name], progress, (*repairs, answer))


def _decide_unsuspended_step(progress: TaskProgress) -> Step:
    task = progress.task
    if task.spec.kind != "goal" and (step := _decide_action_step(progress)):
        return step
    if step := decide_confirmation_step(progress) or _decide_objection_step(progress):
        return step
    for stage in progress.stages:
        if progress.get_role(stage[0]) != "deliver" and (step := _decide_stage_step(stage, progress)):
            return step
    if not task.files:
        return Stop("done", StatusReason("nothing_to_deliver", "There is nothing to deliver."))
    # A judge outside the route is optional, but once it has run, its failure counts.
    if failed_verdicts := [
        item
        for item in progress.list_current_evidence()
        if item.kind == "verdict" and item.outcome == "failed" and not progress.find_station_waiver(item.name)
    ]:
        return decide_failed_verdicts_step(progress.builder, failed_verdicts, progress)
    return decide_check_step(progress) or _decide_delivery_step(progress)


def decide_check_step(progress: TaskProgress) -> Step | None:
    """Run or repair the first phase of checks that has not passed."""
    if step := _decide_objection_step(progress):
        return step
    log = progress.evidence_log
    for phase in progress.check_phases:
        results = [
            (check, log.find_check_result(check)) for check in phase if not log.find_waiver(check.name)
        ]
        if pending_checks := tuple(check for check, result in results if result is None):
            # A comparison of findings is in its command's phase, and runs once every command has run.
            commands = tuple(check for check in pending_checks if check.purpose != "new_findings")
            return RunChecks(commands or pending_checks)
        failures = [
            (check, result)
            for check, result in results
            if result and is_blocking_failure(progress.task, check, result)
        ]
        if failures:
            return _decide_failed_checks_step(failures, progress)
    return _decide_justification_step(progress)


def decide_dispatch_step(
    stations: Sequence[str], progress: TaskProgress, repairs: tuple[Evidence, ...] = ()
) -> Step:
    """Run `stations`, unless one of them keeps failing or has an unapproved gate."""
    for station in stations:
        if stop := _find_station_failure(station, progress):
            return stop
    for station in stations:
        if progress.has_dispatch_gate(station) and not progress.is_approved(station):
            return RequestApproval(station)
    return RunStations(tuple(stations), repairs)


def decide_failed_verdicts_step(
    author: str | None, verdicts: Sequence[Evidence], progress: TaskProgress
) -> Step:
    """Run the reproducers, then repair the findings that remain. If none does, ask the judges again."""
    if step := decide_validation_step(progress, verdicts):
        return step
    if repairs := list_verdict_repairs(progress, verdicts):
        return _decide_repair_step(author, repairs, progress)
    for verdict in verdicts:
        if stop := decide_refuted_stop(progress, verdict):
            return stop
    return decide_dispatch_step([verdict.name for verdict in verdicts], progress)


def _decide_justification_step(progress: TaskProgress) -> Step | None:
    if (proofs := list_unjustified_proofs(progress)) and (author := _find_tree_author(progress)):
        return decide_dispatch_step([author], progress, proofs)
    return None


def _decide_action_step(progress: TaskProgress) -> Step | None:
    """Decide for a task that is a command, a question or a call. Only changed files go through the route."""
    task, log = progress.task, progress.evidence_log
    if log.find_latest("report", ACTION_NAME):
        # A revert that conflicts with a modification of a file that it deletes has no diff yet.
        return None if task.files or log.find_latest("objection", MERGE_EVIDENCE_NAME) else Stop("done", None)
    if faults := log.list_consecutive_faults(ACTION_NAME):
        return reasons.stop_until_retry(task, "stuck", "action_failed", faults[-1].summary)
    return RunAction()


def _decide_stage_step(stage: tuple[str, ...], progress: TaskProgress) -> Step | None:
    pending_stations = [name for name in stage if not progress.has_passed(name)]
    verdicts = (
        progress.find_verdict(name) for name in pending_stations if progress.get_role(name) == "judge"
    )
    if failed_verdicts := [verdict for verdict in verdicts if verdict and verdict.outcome == "failed"]:
        return decide_failed_verdicts_step(
            progress.find_author(failed_verdicts[0].name), failed_verdicts, progress
        )
    if pending_stations:
        return decide_dispatch_step(pending_stations, progress)
    if stage[0] == progress.reproducer_station:
        rejection = find_rejection_to_repair(progress)
        return decide_dispatch_step(stage, progress, (rejection,)) if rejection else None
    if progress.get_role(stage[0]) != "write":
        return None
    if progress.task.files:
        return decide_check_step(progress)
    if stage[0] != progress.list_stations_with_role("write")[-1]:
        return None
    return _decide_empty_change_step(stage, progress)


def _decide_empty_change_step(stage: tuple[str, ...], progress: TaskProgress) -> Step:
    """Decide when the route's last writer has run and the diff is empty."""
    task, log = progress.task, progress.evidence_log
    if log.find_last_index("carry") > progress.last_write_index:
        return Stop("done", StatusReason("already_on_base", f"{task.branch} has this change already."))
    report = log.find_latest("report", stage[0])
    if report and log.get_index(report) < log.last_operator_retry_index:
        return decide_dispatch_step(stage, progress)
    return reasons.stop_for_empty_change(task, stage[0], report)


def _decide_failed_checks_step(
    results: Sequence[tuple[RequiredCheck, Evidence]], progress: TaskProgress
) -> Step:
    """Diagnose the failures, and pay for a repair only of those that it can fix."""
    if step := decide_diagnostic_step(results, progress):
        return step
    failures = [classify_failure(check, result, progress) for check, result in results]
    stop_codes = {failure.stop_code for failure in failures}
    if None not in stop_codes or stop_codes & {"check_cannot_start", "check_environment", "host_denied"}:
        return reasons.stop_for_diagnosed_failures(progress.task, failures)
    if progress.has_rounds_left:
        failures = [failure for failure in failures if failure.stop_code is None]
    repairs = [failure.build_repair_evidence() for failure in failures]
    return _decide_repair_step(_find_tree_author(progress), repairs, progress)


def _find_tree_author(progress: TaskProgress) -> str | None:
    """Return the writer that produced the current tree, since a later writer repairs its own edits."""
    log = progress.evidence_log
    reports = (item for item in log.list_after(log.last_restart_index) if item.kind == "report")
    name = next((report.name for report in reports if report.tree == progress.task.tree), "")
    station = progress.config.stations.get(name)
    return name if station and station.is_code_writer and not station.disabled else progress.builder


def _decide_objection_step(progress: TaskProgress) -> Step | None:
    """Give each objection one repair. A person's review needs no remaining round."""
    log, last_write_index = progress.evidence_log, progress.last_write_index
    objection_names = {item.name for item in log.evidence if item.kind == "objection"}
    recent_evidence = log.list_after(max(last_write_index, log.find_last_index("waiver", objection_names)))
    failures = [item for item in recent_evidence if item.kind == "objection"]
    reviews = list_pending_change_requests(progress)
    if progress.builder and (reviews or any(map(is_exempt_from_rounds, failures))):
        return decide_dispatch_step([progress.builder], progress, (*failures, *reviews))
    failures += [item for item in reviews if item in recent_evidence]
    return _decide_repair_step(progress.builder, failures, progress) if failures else None


def _decide_repair_step(author: str | None, failures: Sequence[Evidence], progress: TaskProgress) -> Step:
    if author and (progress.has_rounds_left or progress.evidence_log.is_at_new_level(author)):
        return decide_dispatch_step([author], progress, tuple(failures))
    if author and (escalation := decide_escalation_step(author, failures, progress)):
        return escalation
    return reasons.stop_for_unrepaired_failures(progress, failures, has_repair_station=bool(author))


def _find_station_failure(station: str, progress: TaskProgress) -> Stop | None:
    """Return a stop if the station's faults or unusable verdicts rule out another dispatch."""
    task, log = progress.task, progress.evidence_log
    faults = log.list_consecutive_faults(station)
    if faults and (faults[-1].key != "crash" or len(faults) >= MAX_CRASHES):
        repetition = f" {len(faults)} times in a row" if len(faults) > 1 else ""
        message = f"{station} failed{repetition}: {faults[-1].summary}"
        is_over_budget = faults[-1].key == "budget"
        return reasons.stop_until_retry(
            task, "waiting", "budget_exhausted" if is_over_budget else "station_failed", message
        )
    verdicts = [
        item
        for item in log.list_after(max(log.last_operator_retry_index, progress.last_write_index))
        if (item.kind, item.name, item.tree) == ("verdict", station, task.tree)
    ]
    outcomes = [verdict.outcome for verdict in verdicts]
    if outcomes[-1:] == ["invalid"] or outcomes[-MAX_VOID_VERDICTS:] == ["void"] * MAX_VOID_VERDICTS:
        message = f"{station} gave no usable verdict: {verdicts[-1].summary}"
        return reasons.stop_until_retry(task, "stuck", "verdict_invalid", message)
    return None


def _decide_delivery_step(progress: TaskProgress) -> Step:
    if progress.task.parent_id:
        return stop_finished_attempt(progress.task)
    if not has_passing_evidence(progress) and not progress.evidence_log.find_waiver(ANY_CHECK):
        return reasons.stop_for_missing_evidence(progress.task)
    if stop := decide_rejected_message_stop(progress):
        return stop
    station = progress.delivery_station
    if needs_message_dispatch(progress):
        return decide_dispatch_step([station], progress)
    if (progress.has_delivery_gate and not progress.is_approved(station)) or needs_confirmation(progress):
        return RequestApproval(station)
    return Deliver()


def has_passing_evidence(progress: TaskProgress) -> bool:
    """Return whether a command check or a judge of the tree has passed the change."""
    names = {check.name for check in progress.checks if check.purpose in ("command", "new_findings")}
    if (change := progress.task.change) and not change.removed_check_names:
        names -= change.added_checks.keys()  # The change defines these, and no risk signal reports that.
    names.update(progress.list_tree_judges())
    return any(item.name in names and item.passed for item in progress.list_current_evidence())
