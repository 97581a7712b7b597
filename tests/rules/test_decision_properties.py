"""Arbitrary calls, edits, verdicts and restarts: no tree ships without passing evidence on that tree."""

import random
from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from crucible.config.layers import ConfigLayer
from crucible.config.resolve import resolve_config
from crucible.config.task_spec import TaskSpec
from crucible.domain.evidence import Evidence, FileChange, Finding
from crucible.domain.task import Task, TaskChange
from crucible.engine.progress_guard import ProgressGuard
from crucible.rules.decision import decide_next_step
from crucible.rules.evidence_log import RESTART_KEY
from crucible.rules.steps import ConfirmReproducer, Deliver, Escalate, RequestApproval, RunChecks, RunStations
from crucible.rules.task_progress import TaskProgress

SETTINGS = {
    "checks": {"tests": {"command": "t"}, "lint": {"command": "ruff check"}},
    "stations": {name: {"escalation": [{"model": "large"}]} for name in ("draft", "build")},
    "limits": {"rounds": 1},
}
CONFIG = resolve_config([ConfigLayer(Path("test"), SETTINGS)])
OPERATIONS = [
    *["advance"] * 6,
    "edit",
    "revert",
    "retry",
    "design",
    "inspect",
    "reproduce",
    "build",
    "review",
    "verify",
    "ship",
]


class TaskSimulation:
    """Simulates each step with random outcomes, and independently records what passed."""

    def __init__(self, rng, route):
        self.rng = rng
        self.task = Task(
            "T-1", TaskSpec(goal="g", route=route), change=TaskChange("dir", "base", "base", "base", "base")
        )
        self.evidence = ()
        self.passed = {}
        self.has_reproducer = False
        self.escalated_stations = []
        self.confirmed_findings = set()  # The names of checks that failed, before the builder's response.
        self.required_findings = set()

    def set_tree(self, tree):
        files = () if tree == "base" else (FileChange("a.py", "modified", 50),)
        self.task = replace(self.task, change=replace(self.task.change, tree=tree, files=files))

    def add_random_evidence(self, kind, name, failure_outcomes, tree=None, **fields):
        outcome = self.rng.choice(["passed"] * 4 + failure_outcomes)
        self.evidence += (Evidence(kind, name, tree or self.task.tree, outcome, **fields),)
        if kind != "report":
            self.passed[kind, name, tree or self.task.tree] = outcome == "passed"

    def execute_step(self, requested_station):
        """Only the task and its evidence persist between steps, so each step is also a restart."""
        step = decide_next_step(
            replace(self.task, requested_station=requested_station), self.evidence, CONFIG
        )
        self.guard.record_step(step, TaskProgress(self.task, self.evidence, CONFIG))
        match step:
            case RunChecks(checks):
                for check in checks:
                    self.run_check(check)
            case ConfirmReproducer(station):
                self.add_random_evidence("reproducer", station, ["failed", "no_tests"], check_name="tests")
                self.has_reproducer = self.evidence[-1].passed
            case Escalate(station, _, restarts):
                self.escalate_station(station, restarts)
            case RequestApproval(station):
                self.add_random_evidence("approval", station, ["failed"], detail="No.")
            case RunStations(stations, repairs):
                for name in stations:
                    self.run_station(name, repairs)
            case Deliver():
                lint_passed = self.passed.get(("check", "lint", self.task.tree))
                assert lint_passed or not self.passed["baseline", "lint", "base"]
                required_evidence = [
                    ("check", "tests"),
                    ("check", "lint" if lint_passed else "new-findings:lint"),
                    ("verdict", "review"),
                    ("verdict", "verify"),
                ]
                required_evidence += [("check", name) for name in self.required_findings]
                if self.has_reproducer:
                    required_evidence.append(("check", "reproducer"))
                assert self.task.files
                for kind, name in [*required_evidence, ("approval", "ship")]:
                    assert self.passed.get((kind, name, self.task.tree)), f"shipped without {name}"
        return step

    def escalate_station(self, station, restarts):
        assert station not in self.escalated_stations, "It escalated beyond its last level."
        assert any(item.repair for item in self.evidence), "It escalated before it used its rounds."
        self.escalated_stations.append(station)
        key = RESTART_KEY if restarts else ""
        self.evidence += (Evidence("escalation", station, self.task.tree, "passed", key=key),)
        if restarts:
            self.set_tree("reproducer" if self.has_reproducer else "base")
            self.confirmed_findings, self.required_findings = set(), set()

    def run_finding_check(self, check):
        """The result depends only on the command and the tree."""
        has_passed = self.passed.setdefault(
            ("check", check.name, check.alternate_tree), self.rng.random() < 0.6
        )
        outcome = "passed" if has_passed else "failed"
        self.evidence += (Evidence("check", check.name, check.alternate_tree, outcome, key=check.key),)
        if not has_passed:
            self.confirmed_findings.add(check.name)

    def run_check(self, check):
        if check.purpose in ("finding", "finding_validation"):
            self.run_finding_check(check)
            return
        self.add_random_evidence(
            "baseline" if check.purpose == "baseline" else "check",
            check.name,
            ["failed", "failed", "no_tests"] if check.purpose == "baseline" else ["failed", "no_tests"],
            check.alternate_tree,
            key=check.key,
            artifact=f"{len(self.evidence)}.log",
            rerun=check.is_rerun,
            cached_from="T-0" if check.allows_cached_result else "",
        )
        if (result := self.evidence[-1]).outcome == "failed":
            diagnosis = replace(
                result,
                signature=self.rng.choice("xy"),
                lint_finding_count=self.rng.choice([0, 3, 3]) if check.name == "lint" else 0,
                environment_differences=self.rng.choice([(), (), (".env",)]),
            )
            self.evidence = (*self.evidence[:-1], diagnosis)

    def run_station(self, name, repairs):
        role = CONFIG.stations[name].role
        for finding in (*item.findings for item in repairs):
            assert not finding.reproducer or any(item.kind == "check" for item in repairs), (
                "It repairs a refuted finding."
            )
        if self.rng.random() < 0.05:
            self.evidence += (Evidence("fault", name, self.task.tree, "failed", key="crash"),)
        elif role == "judge":
            if name != "inspect":
                assert self.passed[("check", "tests", self.task.tree)], (
                    "A judge ran on a tree that fails its checks."
                )
                assert all(
                    self.passed.get(("check", item, self.task.tree)) for item in self.required_findings
                )
            self.add_random_evidence("verdict", name, ["failed", "failed", "invalid", "void"])
            if (verdict := self.evidence[-1]).outcome == "failed" and name != "inspect":
                commands = self.rng.sample(["", "x", "y"], self.rng.randint(1, 2))
                findings = tuple(Finding("blocking", "Wrong.", reproducer=command) for command in commands)
                self.evidence = (*self.evidence[:-1], replace(verdict, findings=findings))
        else:
            if role == "write":
                self.set_tree(self.rng.choice(["base", "a", "b", "c", "d", "e"]))
                self.required_findings |= self.confirmed_findings
            self.add_random_evidence(
                "report", name, [], repair=any(item.kind != "reproducer" for item in repairs)
            )

    def run_until_stopped(self, requested_station=None):
        self.guard = ProgressGuard()  # It raises if it would stop a run that does make progress.
        for _ in range(200):
            step = self.execute_step(requested_station)
            if not isinstance(
                step, RunChecks | RequestApproval | RunStations | ConfirmReproducer | Escalate
            ) or (requested_station not in (None, "ship") and isinstance(step, RunStations)):
                return step
        raise AssertionError("The run did not stop within 200 steps.")


@settings(max_examples=400)
@given(
    st.integers(),
    st.sampled_from(["quick", "standard", "full", "fix"]),
    st.lists(st.sampled_from(OPERATIONS), max_size=30),
)
def test_unverified_tree_is_never_delivered_and_every_run_terminates(seed, route, operations):
    simulation = TaskSimulation(random.Random(seed), route)
    for operation in operations:
        if operation in ("edit", "revert"):
            simulation.set_tree(simulation.rng.choice("abcde") if operation == "edit" else "base")
        elif operation == "retry":
            simulation.evidence += (
                Evidence("retry", "retry", simulation.task.tree, "passed", by="operator"),
            )
        else:
            simulation.run_until_stopped(None if operation == "advance" else operation)


def test_simulation_reaches_delivery_through_each_rule():
    simulations = [TaskSimulation(random.Random(seed), "fix") for seed in range(300)]
    delivered = [simulation for simulation in simulations if simulation.run_until_stopped() == Deliver()]
    assert len(delivered) > 20
    for attribute in ("has_reproducer", "escalated_stations", "required_findings"):
        assert any(getattr(simulation, attribute) for simulation in delivered), attribute
