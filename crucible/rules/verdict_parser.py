"""Parses a judge's verdict and a writer's question or justifications. Only a well-formed pass passes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from crucible.domain.evidence import Assessment, Evidence, EvidenceOutcome, Finding
from crucible.domain.review_item import ReviewItem
from crucible.utils.text import strip_control_characters, truncate_middle, truncate_to_line

MAX_REPLY_CHARACTERS = 200_000
MAX_FINDINGS = 50
MAX_REPRODUCERS = 10
_MAX_COMMAND_CHARACTERS = 4000
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_QUOTED_CHARACTERS = 300
_JSON_FENCE_PATTERN = re.compile(r"(?im)^[ \t]*```+[ \t]*json\b")
_Lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_DecimalOrNone = BeforeValidator(lambda value: value if str(value).isdecimal() else None)
_SingleLine = BeforeValidator(lambda value: truncate_to_line(str(value or ""), _MAX_QUOTED_CHARACTERS))


def _normalize_command(value: object) -> str:
    """Drop a command that cannot run or be displayed as it is, instead of invalidating the verdict."""
    command = value.strip() if isinstance(value, str) else ""
    is_valid = len(command) <= _MAX_COMMAND_CHARACTERS and "".join(re.split(r"[\t\n]", command)).isprintable()
    return command if is_valid and command.lower() not in ("none", "null", "n/a") else ""


class _FindingPayload(BaseModel):
    model_config = ConfigDict(defer_build=True)
    severity: Annotated[str, _Lowercase] = "blocking"
    message: str
    path: str | None = None
    line: Annotated[int | None, _DecimalOrNone] = None
    reproducer: Annotated[str, BeforeValidator(_normalize_command)] = ""

    def to_finding(self) -> Finding:
        message = truncate_middle(self.message, _MAX_MESSAGE_CHARACTERS)
        return Finding(
            truncate_to_line(self.severity), message, self.path, self.line, reproducer=self.reproducer
        )


class _JustificationPayload(BaseModel):
    model_config = ConfigDict(defer_build=True)
    id: Annotated[str, _Lowercase]
    reason: Annotated[str, _SingleLine] = ""


class _JustificationsPayload(BaseModel):
    model_config = ConfigDict(defer_build=True)
    justifications: list[_JustificationPayload]


class _QuestionPayload(BaseModel):
    model_config = ConfigDict(defer_build=True)
    status: Annotated[Literal["needs_input"], _Lowercase]
    question: str | None = None


class _DecisionPayload(_JustificationPayload):
    decision: Annotated[Literal["accept", "accepted", "reject", "rejected"], _Lowercase]

    def to_assessment(self) -> Assessment:
        return Assessment(self.id, self.decision.startswith("accept"), self.reason)


class _VerdictPayload(BaseModel):
    model_config = ConfigDict(defer_build=True)
    verdict: Annotated[Literal["pass", "fail"], _Lowercase]
    summary: str = ""
    findings: list[_FindingPayload] | None = None
    decisions: list[_DecisionPayload] | None = None


def parse_verdict(station: str, tree: str, reply: str, items: Sequence[ReviewItem] = ()) -> Evidence:
    """Convert `reply` to evidence. A pass that includes a blocking finding or a rejection is a failure.

    Only the `items` that the judge was given can be accepted.
    """
    try:
        payload = _VerdictPayload.model_validate_json(_extract_trailing_json(reply))
    except ValidationError:
        return Evidence("verdict", station, tree, "invalid", _describe_invalid_reply(reply))
    items_by_id = {item.id: item for item in items}
    decisions = [decision.to_assessment() for decision in payload.decisions or ()]
    findings = [
        *(
            _describe_rejection(entry, items_by_id.get(entry.item_id))
            for entry in decisions
            if not entry.is_accepted
        ),
        *(finding.to_finding() for finding in payload.findings or ()),
    ]
    findings.sort(key=lambda finding: not finding.is_blocking)
    findings = [
        finding if finding.is_blocking and index < MAX_REPRODUCERS else replace(finding, reproducer="")
        for index, finding in enumerate(findings)
    ]
    has_blocking_finding = any(finding.is_blocking for finding in findings)
    outcome: EvidenceOutcome = (
        "passed" if payload.verdict == "pass" and not has_blocking_finding else "failed"
    )
    summary = truncate_middle(payload.summary, _MAX_MESSAGE_CHARACTERS)
    return Evidence(
        "verdict",
        station,
        tree,
        outcome,
        summary,
        findings=tuple(findings[:MAX_FINDINGS]),
        assessments=tuple(dict.fromkeys(entry for entry in decisions if entry.item_id in items_by_id)),
    )


def parse_justifications(reply: str, tests: Sequence[ReviewItem]) -> tuple[Assessment, ...]:
    """Return one entry for each of `tests`. Its reason is empty if `reply` gives none."""
    try:
        entries = _JustificationsPayload.model_validate_json(_extract_trailing_json(reply)).justifications
    except ValidationError:
        entries = []
    reasons = {entry.id: entry.reason for entry in entries}
    return tuple(Assessment(test.id, False, reasons.get(test.id, "")) for test in tests)


def parse_question(reply: str) -> str | None:
    """Return the question of a writer whose `reply` ends with the status `needs_input`."""
    if "needs_input" not in reply.lower():
        return None
    try:
        question = _QuestionPayload.model_validate_json(_extract_trailing_json(reply)).question or ""
    except ValidationError:
        return None
    prose = _JSON_FENCE_PATTERN.split(reply)[0]
    text = strip_control_characters(question.strip() or prose).strip() or "How should the task continue?"
    return truncate_middle(text, _MAX_MESSAGE_CHARACTERS)


def _describe_rejection(rejection: Assessment, item: ReviewItem | None) -> Finding:
    reason = rejection.reason or "no reason was given"
    if item is None:
        return Finding("blocking", f"Rejected {truncate_to_line(rejection.item_id)}: {reason}")
    subject = item.description if item.category == "test" else item.message.rstrip(".")
    return Finding("blocking", f"Rejected ({subject}): {reason}", item.path, item.line)


def _describe_invalid_reply(reply: str) -> str:
    if not reply.strip():
        return "the reply is empty."
    excerpt = truncate_to_line(reply[-_MAX_QUOTED_CHARACTERS:], _MAX_QUOTED_CHARACTERS)
    return f'the reply does not end with a valid verdict ("{excerpt}").'


def _extract_trailing_json(reply: str) -> bytes:
    """Return everything after the last opening `json` fence, so that trailing text makes it invalid JSON."""
    tail = reply[-MAX_REPLY_CHARACTERS:]
    start = max((fence.end() for fence in _JSON_FENCE_PATTERN.finditer(tail)), default=0)
    return tail[start:].strip().rstrip("`").encode(errors="replace")
