"""Runs every detector on a diff, and gives each finding a stable id."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from crucible.analysis.risk.assertions import find_tests_without_assertions
from crucible.analysis.risk.changes import (
    ChangedFile,
    RiskFinding,
    iterate_source_changes,
    read_changed_files,
)
from crucible.analysis.risk.check_configs import find_check_config_changes
from crucible.analysis.risk.copied_secrets import CopiedSecret, find_copied_secrets
from crucible.analysis.risk.evasion import find_test_evasion
from crucible.analysis.risk.lock_files import find_stale_lock_files
from crucible.analysis.risk.pipelines import find_pipeline_changes
from crucible.analysis.risk.secrets import find_secrets
from crucible.analysis.risk.special_cases import MAX_CANDIDATE_COUNT, find_test_literals, list_special_cases
from crucible.analysis.risk.stubs import find_stubs
from crucible.analysis.risk.suppressions import find_suppressions, find_unparsed_suppressions
from crucible.analysis.risk.unintended_files import find_oversized_binary, find_scratch_files
from crucible.analysis.syntax import NodeDepthError
from crucible.domain.evidence import FileChange
from crucible.domain.risk_signal import RiskSignal
from crucible.git.command import Git
from crucible.utils.text import sanitize_path, truncate_to_line
lazy from crucible.analysis.risk.inline_tests import find_lost_assertions

MAX_SIGNALS_PER_KIND = 20
_ID_DIGIT_COUNT = 6


def find_risk_signals(
    git: Git,
    base_tree: str,
    tree: str,
    files: Sequence[FileChange],
    copied_secrets: Sequence[CopiedSecret] = (),
    other_findings: Sequence[RiskFinding] = (),
) -> tuple[RiskSignal, ...]:
    """Return the signals that the changed `files` raise, blocking signals first. Reads only git objects.

    Whatever a size or count limit excludes is reported by a signal of kind `signal_limit`.
    """
    if not files:
        return ()
    changed_files = read_changed_files(git, base_tree, tree, files)
    findings = [
        *other_findings,
        *find_stale_lock_files(git, base_tree, tree, changed_files),
        *find_scratch_files(git, tree, changed_files),
        *find_check_config_changes(git, base_tree, tree, files),
        *[*_inspect_file(file) for file in changed_files],
        *find_secrets(changed_files),
        *find_copied_secrets(git, base_tree, tree, changed_files, copied_secrets),
        *_inspect_source_files(git, tree, changed_files),
    ]
    if any(re.search(rb">>>|assert\w{0,20}!", file.old_content) for file in changed_files):
        findings += find_lost_assertions(changed_files)
    findings.sort(key=lambda finding: (finding.severity != "blocking", finding.path, finding.line or 0))
    return tuple(_build_signals(_limit_findings(findings)))


def _inspect_file(file: ChangedFile) -> Iterator[RiskFinding]:
    yield from find_oversized_binary(file)
    yield from find_pipeline_changes(file)
    yield from find_unparsed_suppressions(file)
    if not file.is_read or file.is_unparsable:
        yield _build_size_finding(file)


def _build_size_finding(file: ChangedFile) -> RiskFinding:
    message = f"The file ({file.size or 0:,} bytes) is too large or too deeply nested to inspect fully."
    return RiskFinding("signal_limit", file.path, message)


def _inspect_source_files(git: Git, tree: str, files: Sequence[ChangedFile]) -> Iterator[RiskFinding]:
    special_cases = []
    for change in iterate_source_changes(files):
        try:
            yield from find_suppressions(change)
            yield from find_test_evasion(change)
            yield from find_stubs(change)
            yield from find_tests_without_assertions(change)
            special_cases += list_special_cases(change)
        except NodeDepthError:
            yield _build_size_finding(change.file)
    yield from find_test_literals(git, tree, special_cases[:MAX_CANDIDATE_COUNT])
    if len(special_cases) > MAX_CANDIDATE_COUNT:
        message = f"Only the first {MAX_CANDIDATE_COUNT} new special cases were compared with tests."
        yield RiskFinding(
            "signal_limit", special_cases[MAX_CANDIDATE_COUNT].finding.path, message, "test_literal"
        )


def _limit_findings(findings: Sequence[RiskFinding]) -> Iterator[RiskFinding]:
    """Yield at most `MAX_SIGNALS_PER_KIND` findings of each kind, and one that counts the others."""
    total_counts = Counter(finding.kind for finding in findings)
    counts: Counter[str] = Counter()
    summaries = []
    for finding in findings:
        counts[finding.kind] += 1
        if counts[finding.kind] <= MAX_SIGNALS_PER_KIND:
            yield finding
        elif counts[finding.kind] == MAX_SIGNALS_PER_KIND + 1:
            omitted_count = total_counts[finding.kind] - MAX_SIGNALS_PER_KIND
            message = (
                f"{omitted_count:,} more signals of kind {finding.kind} are not listed, from this file on."
            )
            summaries.append(
                RiskFinding("signal_limit", finding.path, message, f"{finding.kind} {omitted_count}")
            )
    yield from summaries


def _build_signals(findings: Iterable[RiskFinding]) -> Iterator[RiskSignal]:
    used_ids = set()
    for finding in findings:
        digest = repr((finding.path, finding.key, finding.scope))
        while True:  # Equal facts in one function get successive hashes.
            digest = hashlib.sha256(digest.encode()).hexdigest()
            if (signal_id := f"{finding.kind}-{digest[:_ID_DIGIT_COUNT]}") not in used_ids:
                break
        used_ids.add(signal_id)
        message = truncate_to_line(finding.message, 300)
        yield RiskSignal(
            signal_id, finding.kind, finding.severity, message, sanitize_path(finding.path), finding.line
        )
