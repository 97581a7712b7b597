"""Collects the facts that the rules need to diagnose a failed check."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from crucible.domain.evidence import Evidence, Finding
from crucible.domain.task import Task
from crucible.engine.resources import ProjectResources
from crucible.errors import UsageError
from crucible.rules.required_checks import RequiredCheck, is_result_partial, is_static_check
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.redaction import redact
from crucible.utils.text import format_count
lazy from crucible.analysis.check_log.parser import LOW_COVERAGE_SUMMARY
lazy from crucible.analysis.environment_differences import CheckoutInspector
lazy from crucible.analysis.lint_findings import LintReport, find_new_findings, parse_lint_output
lazy from crucible.analysis.toolchains.base import open_manifests
lazy from crucible.analysis.toolchains.commands.chains import build_exhaustive_command, ends_with_tests

_MAX_FINDINGS = 50


@frozen_dataclass
class CheckDiagnoser:
    """Every method blocks on files or git."""

    resources: ProjectResources
    task: Task

    def annotate_failures(
        self, checks: Sequence[RequiredCheck], evidence: Sequence[Evidence], *, is_sandboxed: bool
    ) -> list[Evidence]:
        """Add the finding count and the environment differences to each failed result of `checks`."""
        inspector = CheckoutInspector(self.resources.repository.git, self.resources.config, is_sandboxed)
        checks_by_name = {check.name: check for check in checks}

        def annotate_result(result: Evidence) -> Evidence:
            check = checks_by_name.get(result.name)
            if check is None or result.passed or not (result.artifact and result.signature):
                return result
            is_complete = result.outcome == "failed" and not is_result_partial(check, result)
            if is_complete and is_static_check(check.check) and self.build_exhaustive_check(check):
                result = replace(result, lint_finding_count=len(self._read_report(check, result).findings))
            if result.lint_finding_count:
                return result
            if is_complete and LOW_COVERAGE_SUMMARY in result.summary and not is_static_check(check.check):
                with open_manifests(self.resources.repository.checkout) as manifests:
                    is_only_cause = ends_with_tests(manifests, check.check.command, check.check.cwd)
                result = replace(result, is_coverage_failure=is_only_cause)
            differences = inspector.find_differences(check.name, check.check, result.detail)
            result = replace(result, environment_differences=differences)
            if result.kind == "baseline":
                message = "is in your checkout and not in the check's. `workspace.copy` can add it."
                notes = (Finding("environment", message, path) for path in inspector.dotenv_paths)
                result = replace(result, findings=tuple(notes))
            return result

        return list(map(annotate_result, evidence))

    def find_cached_baseline(self, check: RequiredCheck) -> Evidence | None:
        """Return another task's latest result for the tree and key of `check`, with a copy of its log."""
        store = self.resources.store
        for task_id, result in reversed(store.tasks.list_evidence_with_task_ids(check.alternate_tree or "")):
            is_match = (result.name, result.key) == (check.name, check.key)
            if not is_match or result.kind not in ("check", "baseline") or result.cached_from:
                continue
            # These results describe the environment at the time, not the tree.
            if (
                result.outcome == "cannot_start"
                or result.environment_differences
                or result.denied_hosts
                or is_result_partial(check, result)
            ):
                return None
            try:
                source_path = store.artifacts.get_path(task_id, result.artifact)
            except UsageError:  # The task's artifacts were cleaned up.
                return None
            log_path = store.artifacts.create(self.task.id, f"{check.name}.log")
            shutil.copyfile(source_path, log_path)
            return replace(
                result, kind="baseline", artifact=log_path.name, cached_from=task_id, batch=(), rerun=False
            )
        return None

    def build_exhaustive_check(self, check: RequiredCheck) -> RequiredCheck | None:
        """Return `check` with a command that continues after a failure, or None if there is none."""
        with open_manifests(self.resources.repository.checkout) as manifests:
            command = build_exhaustive_command(manifests, check.check.command, check.check.cwd)
        return replace(check, check=check.check.model_copy(update={"command": command})) if command else None

    def compare_findings(self, check: RequiredCheck, results: Sequence[Evidence]) -> Evidence:
        """Pass if the first of `results`, the change's, has no finding that the second, the base's, lacks."""
        report, base_report = (self._read_report(check, result) for result in results)
        new_count, findings = find_new_findings(report, base_report, self.task.files)
        if any(is_result_partial(check, result) for result in results):
            new_count, findings = 1, [Finding("blocking", "The check timed out before all its parts ran.")]
        elif not report.findings:  # The log has changed since it was counted.
            new_count, findings = 1, [Finding("blocking", "The check's log has no readable finding.")]
        new_findings = format_count(new_count, "new finding") if new_count else "no new finding"
        return Evidence(
            "check",
            check.name,
            self.task.tree,
            "failed" if new_count else "passed",
            f"{new_findings}; the base has {format_count(len(base_report.findings), 'finding')}",
            detail=f"$ {check.check.command}\nThe base's findings do not block." if new_count else "",
            findings=tuple(findings[:_MAX_FINDINGS]),
            key=check.key,
        )

    def _read_report(self, check: RequiredCheck, result: Evidence) -> LintReport:
        # The two logs may come from processes that knew different secrets.
        output = redact(self.resources.store.artifacts.read(self.task.id, result.artifact))
        paths = self.resources.repository.git.read_fields("ls-tree", "-r", "-z", "--name-only", result.tree)
        return parse_lint_output(output, paths, check.check.cwd)


def interpret_base_config_result(result: Evidence) -> Evidence:
    if result.passed:
        return replace(result, summary="the change passes with the base's config too")
    return replace(result, summary=f"the change fails with the base's config: {result.summary}")
