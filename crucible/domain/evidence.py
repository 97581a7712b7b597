"""Evidence: the recorded results that determine a task's next step, each bound to one git tree."""

from typing import Literal

from crucible.utils.frozen import frozen_dataclass

EvidenceKind = Literal[
    "report",  # A station other than a judge finished; `tree` is its output.
    "fault",  # A dispatch ended without a result.
    "check",  # The result of a check command or of a built-in rule.
    "baseline",  # A check result on the base, which distinguishes existing failures from new ones.
    "reproducer",  # Passed if new tests in `tree` fail on the base's code. `key` is the base commit.
    "verdict",
    "approval",  # The answer to a gate. A rejection has the outcome `failed`. `key` is the base commit.
    "objection",  # An external failure: a merge conflict, a commit hook, CI or a review comment.
    "comment",  # A review that requests changes to `tree`. `key` is the base commit at that time.
    "question",  # A writer needs the answer to `summary`. `key` is "repair" if it asked during a repair.
    "answer",  # `detail` answers the latest question.
    "edit",  # A person changed the worktree from the tree in `key` to `tree`.
    "message",  # The commit message was set (passed), or a hook rejected it (failed).
    "escalation",  # The station moved to its next level. `key` is "restart" if its change was discarded.
    "selection",  # The task took the change and the evidence of the attempt `name`.
    "waiver",
    "carry",  # A merge moved the change from the tree in `key` to `tree`. Passed if the patch is unchanged.
    "retry",  # Resets the fault count. If `by` is set, it also resets failed checks and the round count.
]
EvidenceOutcome = Literal[
    "passed",
    "failed",
    "cannot_start",  # The check's command could not be executed.
    "no_tests",  # The test suite ran and collected no tests.
    "invalid",  # The judge's reply has no parsable verdict.
    "void",  # The files were modified while the judge ran.
]
OldTestStatus = Literal[
    "failed",  # The base's version fails on the new code.
    "skipped",
    "deleted",  # The change removes the test.
    "unfinished",  # It vanished from the results or never finished, although its code is unchanged.
]
WRONG_IMPORT_SUMMARY = "it may have imported your checkout instead of the change"  # In a check's summary.


@frozen_dataclass
class Finding:
    severity: str
    message: str
    path: str | None = None
    line: int | None = None
    test_id: str | None = None  # Set, with `test_status`, by test proof for a test of the base.
    test_status: OldTestStatus | None = None
    reproducer: str = ""  # A judge's shell command that fails while the defect exists.

    @property
    def is_blocking(self) -> bool:
        return self.severity in ("blocking", "blocker", "critical")

    def __str__(self) -> str:
        if location := ":".join(str(part) for part in (self.path, self.line) if part):
            return f"[{self.severity}] {location}: {self.message}"
        return f"[{self.severity}] {self.message}"


@frozen_dataclass
class Assessment:
    """A statement about one `ReviewItem`: a writer's justification, or a judge's or a person's decision."""

    item_id: str
    is_accepted: bool
    reason: str = ""


@frozen_dataclass
class UntestedLines:
    """What a check's coverage report says about one changed file."""

    path: str
    lines: tuple[int, ...]
    is_measured: bool = True  # False if the report omits the file.


@frozen_dataclass
class Evidence:
    """One recorded result. The field names are part of the event, bundle and `--json` formats."""

    kind: EvidenceKind
    name: str  # The station or the check.
    tree: str
    outcome: EvidenceOutcome  # No default: a stored item without an outcome must be an error, never a pass.
    summary: str = ""
    detail: str = ""  # A truncated report, or an excerpt of a check's output.
    findings: tuple[Finding, ...] = ()
    key: str = ""  # Depends on `kind`: a check's command digest, a fault's kind, a waiver's target.
    signature: str = ""  # Equal for two runs that failed in the same way.
    artifact: str = ""  # The name of the artifact that contains the full report or log.
    required: bool = True  # If False, the result is shown to judges and at the gate, but never blocks.
    repair: bool = False  # Whether this report is a repair, which counts toward `limits.rounds`.
    by: str = ""  # The person or rule that approved, waived or retried, or that allowed a command.
    batch: tuple[str, ...] = ()  # The tasks that were checked together on this tree.
    seconds: float = 0.0
    test_results: str = ""  # "TASK/ARTIFACT" of a check's per-test results, if its runner reports them.
    assessments: tuple[Assessment, ...] = ()  # In a report, a verdict or an approval.
    rerun: bool = False  # The check had failed on this tree, and this is the result of running it alone.
    cached_from: str = ""  # The task that ran the check, if a baseline reuses it, or the chosen attempt.
    lint_finding_count: int = 0  # The findings that were parsed from the log of a failed static check.
    is_coverage_failure: bool = False  # The tests passed, and only their coverage threshold failed the check.
    environment_differences: tuple[str, ...] = ()  # From the operator's checkout, if a failure names them.
    commit_message: str = ""  # The message that an approval's gate showed, or that was set or rejected.
    untested_lines: tuple[UntestedLines, ...] = ()  # Only changed lines, if the check reports coverage.
    has_exceeded_limit: bool = False  # The check was stopped at `limits.memory` or `limits.processes`.
    denied_hosts: tuple[str, ...] = ()  # In a check's result, only if they explain its failure.
    check_name: str = ""  # The check that runs a confirmed reproducer.
    cost_usd: float | None = None  # For an escalation: what the task cost at the level that ended.
    worker: str = ""  # The worker that reported this result. Empty if it ran on the engine's machine.

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def is_flaky(self) -> bool:
        return self.rerun and self.passed

    def __str__(self) -> str:
        if self.kind == "waiver":
            return f"{self.name} waived by {self.by}: {self.summary}"
        qualifier = "" if self.required or self.passed else " (not blocking)"
        if self.is_flaky:
            qualifier = " (flaky: its first run failed)"
        summary = f": {self.summary}" if self.summary else ""
        return f"{self.name} {self.outcome.replace('_', ' ')}{qualifier}{summary}"


@frozen_dataclass
class FileChange:
    """One path of a diff. A rename is a deletion and an addition, so that rules check both paths."""

    path: str
    status: Literal["added", "modified", "deleted"]
    added: int = 0
    removed: int = 0
    link: str | None = None  # The target, if the path is now a symbolic link.
