"""The rules for commit messages, review comments and builders' questions."""

from dataclasses import replace

import pytest

from crucible.rules.evidence_log import EvidenceLog
from crucible.rules.feedback import (
    MAX_EXEMPT_FORGE_REVIEWS,
    MODEL_AUTHOR,
    can_exempt_forge_review,
    can_model_answer,
    uses_repair_round,
)
from crucible.rules.steps import Deliver, RequestAnswer, RequestApproval, RunStations
from crucible.rules.task_progress import TaskProgress
from crucible.rules.verdict_parser import parse_question
from tests.rules.decisions import TASK, build_config, build_evidence, decide_step

BUILT, REVIEWED = build_evidence("report", "build"), build_evidence("verdict", "review")
WRITTEN, REJECTED = build_evidence("report", "ship"), build_evidence("message", "ship", "failed")
APPROVED = build_evidence("approval", "ship", commit_message="Fix it")
RETRIED = build_evidence("retry", "retry", by="operator")
COMMENT = build_evidence("comment", "review", "failed", detail="Rename it.")
ANSWER = build_evidence("answer", "build")


def test_read_only_ship_station_runs_with_judges_and_before_gate():
    assert decide_step(BUILT) == RunStations(("review", "ship"))
    assert decide_step(BUILT, REVIEWED) == RunStations(("ship",))
    assert decide_step(BUILT, WRITTEN, REVIEWED) == RequestApproval("ship")
    assert decide_step(BUILT, task=replace(TASK, commit_message="Mine")) == RunStations(("review",))


def test_ship_station_in_act_mode_runs_only_after_approval():
    stations = {"ship": {"options": {"mode": "act"}}}
    approved = replace(APPROVED, commit_message="")
    assert decide_step(BUILT, stations=stations) == RunStations(("review",))
    assert decide_step(BUILT, REVIEWED, stations=stations) == RequestApproval("ship")
    assert decide_step(BUILT, REVIEWED, approved, stations=stations) == RunStations(("ship",))
    assert decide_step(BUILT, REVIEWED, approved, WRITTEN, stations=stations) == Deliver()


@pytest.mark.parametrize(
    "later_evidence", [(REJECTED, WRITTEN), (build_evidence("message", "ship"),), (COMMENT, BUILT)]
)
def test_approval_does_not_cover_later_message_or_review(later_evidence):
    assert decide_step(BUILT, REVIEWED, WRITTEN, APPROVED) == Deliver()
    assert decide_step(BUILT, REVIEWED, WRITTEN, APPROVED, *later_evidence) == RequestApproval("ship")


def test_rejected_message_is_rewritten_a_bounded_number_of_times():
    assert decide_step(BUILT, REVIEWED, *[WRITTEN, REJECTED] * 2) == RunStations(("ship",))
    exhausted = (BUILT, REVIEWED, *[WRITTEN, REJECTED] * 3)
    assert decide_step(*exhausted).reason.code == "commit_message_rejected"
    assert decide_step(*exhausted, RETRIED) == RunStations(("ship",))


def test_rejected_message_that_no_station_writes_waits_for_operator():
    task = replace(TASK, commit_message="Mine")
    assert decide_step(BUILT, REVIEWED, REJECTED, task=task).reason.code == "commit_message_rejected"
    assert decide_step(BUILT, REVIEWED, REJECTED, RETRIED, task=task) == RequestApproval("ship")


@pytest.mark.parametrize("review", [COMMENT, build_evidence("approval", "ship", "failed", detail="No.")])
def test_review_reaches_builder_without_remaining_rounds(review):
    assert decide_step(BUILT, REVIEWED, review, limits={"rounds": 0}) == RunStations(("build",), (review,))
    assert not uses_repair_round(TaskProgress(TASK, (BUILT, review), build_config()), [review])


@pytest.mark.parametrize(("key", "expected"), [("", False), ("repair", True)])
def test_resumed_dispatch_uses_round_only_if_question_interrupted_repair(key, expected):
    evidence = (BUILT, build_evidence("question", "build", key=key), ANSWER)
    assert uses_repair_round(TaskProgress(TASK, evidence, build_config()), [ANSWER]) == expected


def test_question_suspends_route_and_keeps_pending_comments():
    question = build_evidence("question", "build")
    assert decide_step(BUILT, COMMENT, question) == RequestAnswer(question)
    assert decide_step(question, task=replace(TASK, auto_advance=False)) == RequestAnswer(question)
    assert decide_step(BUILT, COMMENT, question, ANSWER) == RunStations(("build",), (COMMENT, ANSWER))


def test_model_answers_are_bounded_until_operator_answers():
    model_answer = replace(ANSWER, by=MODEL_AUTHOR)
    assert can_model_answer(EvidenceLog((model_answer,) * 2, "tree"))
    assert not can_model_answer(EvidenceLog((model_answer,) * 3, "tree"))
    assert can_model_answer(EvidenceLog((*(model_answer,) * 3, replace(ANSWER, by="ada")), "tree"))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Stopped.\n```json\n{"status": "needs_input", "question": "KiB?"}\n```\n', "KiB?"),
        ('Which unit?\n```json\n{"status": "needs_input"}\n```', "Which unit?"),
        ('```json\n{"status": "done", "question": "needs_input?"}\n```', None),
        ('```json\n{"status": "needs_input", "question": "An example."}\n```\nI added that format.', None),
        ("Done.", None),
    ],
)
def test_only_trailing_needs_input_block_is_question(reply, expected):
    assert parse_question(reply) == expected


def test_forge_comments_use_no_round_up_to_limit():
    comment, failure = (build_evidence("objection", "comment", "failed", by=name) for name in ("ada", ""))
    assert decide_step(BUILT, comment, limits={"rounds": 0}) == RunStations(("build",), (comment,))
    assert decide_step(BUILT, failure, limits={"rounds": 0}).state == "stuck"
    progress = TaskProgress(TASK, (BUILT,), build_config())
    assert [uses_repair_round(progress, [item]) for item in (comment, failure)] == [False, True]

    reviews = tuple(replace(comment, tree=str(index)) for index in range(MAX_EXEMPT_FORGE_REVIEWS))
    histories = (reviews[1:] * 2, reviews, (*reviews, RETRIED))
    assert [can_exempt_forge_review(EvidenceLog(items, "tree")) for items in histories] == [True, False, True]
