"""Builds the inputs of `decide_next_step`."""

from dataclasses import replace
from pathlib import Path

from crucible.config.layers import ConfigLayer
from crucible.config.resolve import resolve_config
from crucible.config.task_spec import TaskSpec
from crucible.domain.evidence import Evidence, FileChange
from crucible.domain.task import Task, TaskChange
from crucible.rules.decision import decide_next_step

CHANGE = TaskChange("dir", "base", "base", "snapshot", "tree", (FileChange("a.py", "modified", 1),))
TASK = Task("T-1", TaskSpec(goal="Fix it.", route="quick"), change=CHANGE)


def build_evidence(kind, name, outcome="passed", **fields):
    return Evidence(kind, name, "tree", outcome, **fields)


def build_config(**settings):
    return resolve_config([ConfigLayer(Path("test"), settings)])


def decide_step(*evidence, task=TASK, **settings):
    return decide_next_step(task, tuple(map(replace, evidence)), build_config(**settings))
