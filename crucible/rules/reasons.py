"""Builds the `Stop` and `RejectCall` steps, with their messages and suggested actions."""

from collections.abc import Sequence

from crucible.actions import SuggestedAction
from crucible.domain.events import TaskState
from crucible.domain.evidence import Evidence
from crucible.domain.status_reason import ReasonCode, StatusReason
from crucible.domain.task import Task
from crucible.rules.check_failures import CheckFailure
from crucible.rules.finding_checks import FINDING_CHECK
from crucible.rules.reproducers import suggest_reproducer_waiver
from crucible.rules.required_checks import ANY_CHECK, RISK_SIGNALS_CHECK, TEST_PROOF
from crucible.rules.steps import (
    Deliver,
    Escalate,
    RejectCall,
    RequestAnswer,
    RequestApproval,
    RunStations,
    Step,
    Stop,
)
from crucible.rules.task_progress import TaskProgress
from crucible.utils.hosts import describe_denied_hosts
from crucible.utils.text import format_count, truncate_to_line

_MAX_LISTED_FINDINGS = 12
_MAX_QUOTED_REPORT_CHARACTERS = 300


def suggest_retry(task: Task) -> SuggestedAction:
    return SuggestedAction("retry", task.id)


def stop_until_retry(task: Task, state: TaskState, code: ReasonCode, message: str) -> Stop:
    return Stop(state, StatusReason(code, message, (suggest_retry(task),)))


def stop_for_empty_change(task: Task, writer: str, report: Evidence | None) -> Stop:
    message = f"{writer} changed nothing, so there is nothing to ship."
    if report and report.detail:
        message += f' Its report: "{truncate_to_line(report.detail, _MAX_QUOTED_REPORT_CHARACTERS)}"'
    if report and report.denied_hosts:
        message += f"\n{describe_denied_hosts(report.denied_hosts)}"
    return stop_until_retry(task, "stuck", "no_change", message)


def stop_for_diagnosed_failures(task: Task, failures: Sequence[CheckFailure]) -> Stop:
    """Report every failure. A waiver is suggested only if the environment causes none of them."""
    failures = sorted(failures, key=lambda failure: not failure.stop_code)  # The others "also" fail.
    message = "\n".join(dict.fromkeys(*_describe_diagnosis(failure) for failure in failures))
    codes = {failure.stop_code for failure in failures}
    if "check_cannot_start" in codes:
        return stop_until_retry(task, "waiting", "check_cannot_start", message)
    if "host_denied" in codes:
        message += "\nWithout that, a retry asks the builder to avoid the connection."
        return stop_until_retry(task, "waiting", "host_denied", message)
    if "check_environment" in codes:
        message += "\nIf the cause is elsewhere, a retry sends the failure to the builder."
        return stop_until_retry(task, "waiting", "check_environment", message)
    actions = (SuggestedAction("skip", task.id, item.result.name, "To ship anyway") for item in failures)
    return Stop("waiting", StatusReason("check_fails_on_base", message, tuple(actions)))


def stop_for_missing_evidence(task: Task) -> Stop:
    message = "The change has passed no check and no judge. Add one to crucible.json."
    skip_action = SuggestedAction("skip", task.id, ANY_CHECK, "To ship anyway")
    return Stop("waiting", StatusReason("no_evidence", message, (skip_action,)))


def stop_for_unrepaired_failures(
    progress: TaskProgress, failures: Sequence[Evidence], *, has_repair_station: bool
) -> Stop:
    task = progress.task
    code: ReasonCode
    if has_repair_station:
        code, cause = (
            "rounds_exhausted",
            f"after {format_count(progress.config.limits.rounds, 'repair round')}",
        )
        if progress.evidence_log.find_last_index("escalation") >= 0:
            cause += " at the last level"
    else:
        code, cause = "no_repair_station", "and the route has no station that can repair it"
    clauses = dict.fromkeys(
        _describe_failure(failure, article="the" if failure.name != failures[0].name else "The")
        for failure in failures
    )
    line_limit = max(1, _MAX_LISTED_FINDINGS // len(failures))  # One failure must not displace another.
    details = dict.fromkeys(
        f"  {line}" for failure in failures for line in failure.findings[:line_limit] or [failure.summary]
    )
    message = "\n".join([f"{' and '.join(clauses)} {cause}:", *details])
    if denied_hosts := list(dict.fromkeys(*failure.denied_hosts for failure in failures)):
        message += f"\n{describe_denied_hosts(denied_hosts)}"
    actions = [suggest_retry(task), *suggest_reproducer_waiver(progress)]
    if any(failure.kind == "check" and failure.name.startswith(TEST_PROOF) for failure in failures):
        actions.insert(0, SuggestedAction("skip", task.id, TEST_PROOF, "If the old tests are meant to break"))
    if any((failure.kind, failure.name) == ("check", RISK_SIGNALS_CHECK) for failure in failures):
        actions.insert(
            0, SuggestedAction("skip", task.id, RISK_SIGNALS_CHECK, "If all of these are intended")
        )
    actions += (
        SuggestedAction("skip", task.id, failure.name, "If the judge's reproducer is wrong")
        for failure in failures
        if failure.kind == "check" and failure.name.startswith(f"{FINDING_CHECK}:")
    )
    return Stop("stuck", StatusReason(code, message, tuple(actions)))


def reject_call(message: str, *actions: SuggestedAction) -> RejectCall:
    return RejectCall(StatusReason("call_rejected", message, actions))


def reject_blocked_call(
    prefix: str, blocker: Step, progress: TaskProgress, *default_actions: SuggestedAction
) -> RejectCall:
    """Reject a call because the step `blocker` comes first. A `Stop` supplies its own message and actions."""
    if not isinstance(blocker, Stop):
        return reject_call(f"{prefix}: {describe_blocker(blocker, progress)}.", *default_actions)
    if blocker.reason is None:
        return reject_call(f"{prefix}: there is nothing to deliver.")
    return reject_call(f"{prefix}: {blocker.reason.message}", *blocker.reason.actions)


def describe_blocker(step: Step, progress: TaskProgress) -> str:
    """Return a clause that says what remains before delivery, given the route's next step."""
    match step:
        case RequestAnswer(question=question):
            return f"{question.name} needs an answer ({truncate_to_line(question.summary)})"
        case RunStations(stations=stations, repairs=[*_, Evidence(kind="comment" | "answer") as feedback]):
            return f"{stations[0]} has not responded to the latest {feedback.kind}"
        case RunStations(stations=stations) if stations == (progress.delivery_station,):
            return "it is ready to ship"
        case RunStations(repairs=repairs) | Escalate(failures=repairs) if repairs:
            return " and ".join(f"{item.name} failed ({truncate_to_line(item.summary)})" for item in repairs)
        case RunStations(stations=stations):
            return " and ".join(_describe_pending_station(station, progress) for station in stations)
        case RequestApproval(station=station) if station != progress.delivery_station:
            return f"{station} needs approval"
        case RequestApproval() | Deliver():
            return "it is ready to ship"
    return "it has not run"


def _describe_diagnosis(failure: CheckFailure) -> list[str]:
    result, differences = failure.result, [f"  {item}" for item in failure.environment_differences]
    subject = f"The check {result.name}"
    match failure.stop_code:
        case "check_cannot_start":
            remedies = differences or ["Fix its command or `workspace.setup`."]
            return [f"{subject} cannot start: {result.summary}", *remedies]
        case "host_denied":
            return [f"{subject} needs the network. {describe_denied_hosts(result.denied_hosts)}"]
        case "check_environment":
            symptom = "fails in Crucible's environment, with or without the change"
            return [f"{subject} {symptom}: {result.summary}", *differences]
        case "check_fails_on_base" if result.outcome == "no_tests":
            return [f"{subject} collected no tests with or without the change."]
        case "check_fails_on_base":
            notes = [item for item in failure.baseline.findings if item.path] if failure.baseline else []
            return [
                f"{subject} already fails on the base in the same way: {result.summary}",
                *(f"  {note.path} {note.message}" for note in notes),
            ]
    return [f"{subject} also fails: {result.summary}"]


def _describe_failure(failure: Evidence, article: str) -> str:
    if failure.kind == "approval":
        return f"{article} operator rejected the change"
    if failure.kind == "check":
        return f"{article} check {failure.name} still fails"
    return f"{failure.name} still fails"


def _describe_pending_station(station: str, progress: TaskProgress) -> str:
    verdict = progress.evidence_log.find_latest("verdict", station)
    if verdict is None:
        return f"{station} has not run"
    return f"{station} passed on an earlier version" if verdict.passed else f"{station} has not passed"
