"""Replays of past commits, which deliver nothing."""

from crucible.engine.evaluation.records import EvaluationCase, TrialResult
from crucible.engine.evaluation.report import EvaluationReport, RouteScore
from crucible.engine.evaluation.runner import Evaluation, RouteEstimate
from crucible.engine.evaluation.trial import UnfinishedTrial

__all__ = [
    "Evaluation",
    "EvaluationCase",
    "EvaluationReport",
    "RouteEstimate",
    "RouteScore",
    "TrialResult",
    "UnfinishedTrial",
]
