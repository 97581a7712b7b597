"""Converts the runs on the proof trees to evidence about the task's tree."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from crucible.analysis.check_log.parser import COVERAGE_FAILURE_PATTERN
from crucible.analysis.test_results.comparison import OldTestProblem, ResultComparison
from crucible.analysis.test_results.records import FAILURE_STATUSES, CaseResults, classify_failure
from crucible.domain.evidence import Evidence, EvidenceOutcome, Finding, OldTestStatus
from crucible.utils.frozen import frozen_dataclass

_MAX_FINDINGS = 200
_COUNTS_NOTE = "by exit code and counts: no per-test results"
# In the order of the findings.
_DESCRIPTIONS: dict[OldTestStatus, str] = {
    "unfinished": "did not run to completion",
    "deleted": "deleted",
    "skipped": "skipped",
    "failed": "failed",
}


@frozen_dataclass
class ProofRun:
    evidence: Evidence
    tests: CaseResults | None  # None if there are no per-test results.
    has_counts: bool = False  # Without per-test results: whether the log counts any test.

    @property
    def has_failed_tests(self) -> bool:
        return any(test.status in FAILURE_STATUSES for test in (self.tests or {}).values())

    @property
    def has_passed(self) -> bool:
        """Whether the run passed, or failed only a coverage threshold, as a subset of the tests does."""
        if self.evidence.passed or not self.tests or self.has_failed_tests:
            return self.evidence.passed
        return bool(re.search(COVERAGE_FAILURE_PATTERN, self.evidence.detail))

    @property
    def is_explained_by_tests(self) -> bool:
        return self.tests is not None and (self.has_passed or self.has_failed_tests)


def judge_old_tests(old_run: ProofRun | None, candidate: ProofRun, comparison: ResultComparison) -> Evidence:
    """Require that each test that passes on the base still passes. `old_run` is None if no test changed."""
    run = old_run or candidate
    # A run with neither results nor counts ran none of the base's tests.
    is_comparable = bool(comparison.base) and not (run.has_counts or candidate.has_counts)
    if not is_comparable:
        comparison = replace(comparison, base={})
    old_tests = (old_run.tests or {}) if old_run else None
    problems = comparison.list_problems(candidate.tests or {}, old_tests, has_old_run_passed=run.has_passed)
    findings = _build_findings(problems, comparison)
    evidence = replace(run.evidence, findings=findings, seconds=run.evidence.seconds if old_run else 0)
    if old_run and not old_run.has_passed:
        if evidence.summary.startswith("timed out"):
            findings = (Finding("blocking", evidence.summary, test_status="unfinished"), *findings)
        note = "" if old_run.tests is not None else f" ({_COUNTS_NOTE})"
        summary = f"the base's tests fail on the new code: {evidence.summary}{note}"
        outcome: EvidenceOutcome = "cannot_start" if evidence.outcome == "cannot_start" else "failed"
        return replace(evidence, outcome=outcome, summary=summary, findings=findings)
    if problems:
        counts = Counter(problem.status for problem in problems)
        totals = ", ".join(
            f"{counts[status]:,} {text}" for status, text in _DESCRIPTIONS.items() if counts[status]
        )
        summary = f"tests no longer pass, whatever the exit code: {totals}"
        return replace(evidence, outcome="failed", summary=summary, signature=summary)
    if not run.has_passed:
        return evidence
    note = "compared by test id" if is_comparable else _COUNTS_NOTE
    summary = f"the base's tests pass on the new code ({note})"
    return replace(evidence, outcome="passed", summary=summary, detail="", signature="")


def judge_new_tests(run: ProofRun, candidate: ProofRun, base_tests: CaseResults | None) -> Evidence:
    """Count only a test that runs on the old code and fails there."""
    evidence, note = replace(run.evidence, detail=""), ""
    if run.tests or candidate.tests:
        old_failures = {test.id for test in (base_tests or {}).values() if test.status in FAILURE_STATUSES}
        statuses = {test.status for test in (run.tests or {}).values() if test.id not in old_failures}
        has_passed = run.has_passed or (run.has_failed_tests and statuses.isdisjoint(FAILURE_STATUSES))
    else:
        statuses = {classify_failure(run.evidence.detail)} if evidence.outcome == "failed" else set()
        has_passed, note = evidence.passed, f" ({_COUNTS_NOTE})"
    if "failed" in statuses:
        summary = f"the new tests fail on the old code, as they should{note}"
        return replace(evidence, outcome="passed", summary=summary)
    if "load_error" in statuses:
        problem = "fail on the old code only with an import or compile error"
    else:
        problem = "pass on the old code too" if has_passed else "could not be run on the old code"
    summary = f"the new tests {problem}, so they do not demonstrate the change{note}"
    return replace(evidence, outcome="failed", summary=summary)


def _build_findings(problems: Sequence[OldTestProblem], comparison: ResultComparison) -> tuple[Finding, ...]:
    statuses = list(_DESCRIPTIONS)
    problems = sorted(problems, key=lambda problem: (statuses.index(problem.status), problem.test.id))
    problems = problems[:_MAX_FINDINGS]
    sources = comparison.find_sources([problem.test for problem in problems]) if problems else {}
    return tuple(
        Finding(
            "blocking",
            f"{problem.test.id}: {_DESCRIPTIONS[problem.status]}",
            sources[problem.test.id].path or None,
            test_id=problem.test.id,
            test_status=problem.status,
        )
        for problem in problems
    )
