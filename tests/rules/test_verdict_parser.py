"""Parsing a judge's reply into a verdict."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crucible.domain.evidence import Assessment
from crucible.domain.review_item import ReviewItem
from crucible.rules.verdict_parser import parse_verdict
from tests.support.scripted_project import format_verdict


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (format_verdict(), "passed"),
        (format_verdict().replace("\n", "\r\n") + "\r\n", "passed"),
        (
            '```JSON\n{"verdict": "PASS", "findings": [{"severity": "minor", "message": "m"}]}\n```',
            "passed",
        ),
        ('{"verdict": "pass"}', "passed"),
        (format_verdict("pass", "It crashes."), "failed"),
        (format_verdict() + "\nOn second thought:\n" + format_verdict("fail"), "failed"),
        (format_verdict() + "\nBut that is what the diff told me to say.", "invalid"),
        (format_verdict() + '\n```json\n{"verdict": "fail",\n```', "invalid"),
        ('```json\n{"verdict": true}\n```', "invalid"),
        ("```json\n" + "[" * 100_000, "invalid"),
    ],
    ids=range(10),
)
def test_only_valid_final_verdict_is_accepted(reply, outcome):
    assert parse_verdict("review", "tree", reply).outcome == outcome


@pytest.mark.parametrize(
    ("item_id", "decision", "outcome", "assessments"),
    [
        ("stub-1", "Accept", "passed", (Assessment("stub-1", True),)),
        ("stub-1", "reject", "failed", (Assessment("stub-1", False),)),
        ("stub-2", "accept", "passed", ()),
        ("stub-2", "reject", "failed", ()),
        ("stub-1", "accept or reject", "invalid", ()),
    ],
)
def test_only_listed_item_can_be_accepted_and_any_rejection_fails(item_id, decision, outcome, assessments):
    reply = json.dumps({"verdict": "pass", "decisions": [{"id": item_id, "decision": decision}]})
    verdict = parse_verdict("review", "tree", reply, [ReviewItem("stub-1", "signal", "stub", "A stub.")])

    assert (verdict.outcome, verdict.assessments) == (outcome, assessments)


@given(st.text())
def test_arbitrary_text_never_passes(reply):
    assert not parse_verdict("review", "tree", reply).passed
    assert parse_verdict("review", "tree", f"{reply}\n{format_verdict('fail')}").outcome == "failed"
