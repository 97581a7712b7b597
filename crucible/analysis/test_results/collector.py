"""Collects the per-test results of one run of a check, from whichever sources its runners have."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from crucible.analysis.test_results.go_test import build_go_env
from crucible.analysis.test_results.junit_xml import (
    detect_report_patterns,
    read_junit_report,
    read_report_mtimes,
)
from crucible.analysis.test_results.log_results import list_log_runs
from crucible.analysis.test_results.records import CaseResult, CaseResults, CaseStatus
from crucible.analysis.test_results.reporter_files import (
    build_reporter_env,
    list_report_files,
    read_report_file,
)
lazy from crucible.analysis.test_results.cargo_shim import install_cargo_shim

MAX_TEST_COUNT = 200_000
_MAX_NAME_CHARACTERS = 300
# For a test that ran more than once, as in a matrix of interpreters. A later status takes precedence.
_PRECEDENCE_AFTER_FAILURE: Sequence[CaseStatus] = ("skipped", "passed", "load_error", "failed", "unfinished")
_PRECEDENCE_AFTER_SUCCESS: Sequence[CaseStatus] = ("skipped", "load_error", "failed", "passed", "unfinished")


class ResultCollector:
    """Create it before the check runs, so that it can ignore the reports that already exist."""

    def __init__(self, root: Path, cwd: str, report_directory: Path, junit_xml: str | None) -> None:
        self._root = root
        self._directory = root / cwd
        self._report_directory = report_directory
        self._is_configured = junit_xml is not None
        self._junit_patterns = [junit_xml] if junit_xml else detect_report_patterns(self._directory)
        self._old_mtimes = read_report_mtimes(self._directory, self._junit_patterns)
        self.is_go_project = not junit_xml and self._has_any_file("go.mod", "go.work")

    def build_env(
        self, inherited_env: Mapping[str, str], check_env: dict[str, str], selected_paths: Sequence[str]
    ) -> dict[str, str]:
        """Return `check_env` with the variables that enable reporting, unless `junit_xml` is set."""
        if self._is_configured:
            return check_env
        env, selected_files = {**inherited_env, **check_env}, [self._root / path for path in selected_paths]
        go_env = build_go_env(env) if self.is_go_project else {}
        reporter_env = build_reporter_env(env, self._report_directory, selected_files)
        if self._has_any_file("Cargo.toml"):
            reporter_env |= install_cargo_shim(env, self._report_directory / "bin")
        return go_env | check_env | reporter_env

    def collect_results(self, log: Path, exit_code: int | None) -> CaseResults | None:
        """Return None if no known runner started. Raises ValueError if the results are unreadable."""
        mtimes = read_report_mtimes(self._directory, self._junit_patterns)
        new_reports = (path for path, mtime in mtimes.items() if mtime != self._old_mtimes.get(path))
        runs = [read_junit_report(path, self._directory, self._root) for path in new_reports]
        if not self._is_configured:
            runs += [read_report_file(path, self._root) for path in list_report_files(self._report_directory)]
            runs += list_log_runs(log)
        precedence = _PRECEDENCE_AFTER_SUCCESS if exit_code == 0 else _PRECEDENCE_AFTER_FAILURE
        return _merge_runs(runs, precedence) if runs else None

    def _has_any_file(self, *names: str) -> bool:
        return any(
            (directory / name).exists() for directory in (self._root, self._directory) for name in names
        )


def _merge_runs(runs: Iterable[Iterator[CaseResult]], precedence: Sequence[CaseStatus]) -> CaseResults:
    merged_results: CaseResults = {}
    for run in runs:
        run_results: CaseResults = {}
        for result in map(_shorten_name, run):
            run_results[result.id] = result
            if len(run_results) > MAX_TEST_COUNT:
                break
        for test_id, result in run_results.items():
            previous = merged_results.get(test_id, result)
            merged_results[test_id] = max(previous, result, key=lambda item: precedence.index(item.status))
        if len(merged_results) > MAX_TEST_COUNT:
            raise ValueError(f"there are more than {MAX_TEST_COUNT:,} tests")
    return merged_results


def _shorten_name(result: CaseResult) -> CaseResult:
    if len(result.name) <= _MAX_NAME_CHARACTERS:
        return result
    digest = hashlib.sha256(result.name.encode(errors="replace")).hexdigest()[:12]
    return result._replace(name=f"{result.name[:_MAX_NAME_CHARACTERS]}[{digest}]")
