"""Selects the checks that a task's tree must pass, cheapest first."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from crucible.config.checks import Check
from crucible.config.schema import Config
from crucible.domain.evidence import Evidence
from crucible.domain.task import Task, require_change
from crucible.rules.scope import has_scope, list_forbidden_paths
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.globs import filter_matching_paths

SCOPE_CHECK = "scope"
CONFLICT_MARKERS_CHECK = "conflict-markers"
RISK_SIGNALS_CHECK = "risk-signals"
MERGE_EVIDENCE_NAME = "merge"
TEST_PROOF = "test-proof"
NEW_TESTS = "new-tests"
REPRODUCER_CHECK = "reproducer"
NEW_FINDINGS = "new-findings"
BASE_CONFIG = "base-config"
ANY_CHECK = "checks"  # Waiving this lets a change ship that has no check and no judge.

type CheckPurpose = Literal[
    "rule",
    "command",
    "old_tests",
    "new_tests",
    "baseline",
    "new_findings",  # Compares the logs of a static check that fails with and without the change.
    "base_config",
    "reproducer",
    "finding_validation",  # The first run of a finding's reproducer, on the tree that was judged.
    "finding",  # A reproducer that failed there, and must now pass.
]


@frozen_dataclass
class RequiredCheck:
    name: str
    check: Check
    purpose: CheckPurpose = "command"
    is_blocking: bool = True
    alternate_tree: str | None = None  # The tree to run on, if it is not the task's.
    is_rerun: bool = False  # It has failed, so it now runs while no other check does.
    allows_cached_result: bool = False  # For a baseline: another task's result is acceptable.
    compared_results: tuple[Evidence, ...] = ()  # For `new_findings`: the change's and the base's.

    @property
    def key(self) -> str:
        """A digest of the command and its environment. A stored result applies only to the same key."""
        parts: list[object] = [self.check.command, self.check.env]
        if self.check.cwd != ".":  # Defaults are omitted, so that stored keys stay valid.
            parts.append({"cwd": self.check.cwd})
        if self.check.junit_xml:
            parts.append({"junit_xml": self.check.junit_xml})
        if self.check.pool:
            parts.append({"pool": self.check.pool})
        parts += ([result.tree, result.artifact] for result in self.compared_results)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @property
    def is_proof(self) -> bool:
        """Whether the result depends on the patch, like a verdict, and so stays valid after a clean merge."""
        return self.purpose in ("old_tests", "new_tests", "reproducer")

    def as_baseline(self, base_tree: str) -> RequiredCheck:
        return replace(self, purpose="baseline", alternate_tree=base_tree)


def list_check_phases(
    task: Task, evidence: tuple[Evidence, ...], config: Config, reproducer: Evidence | None
) -> list[list[RequiredCheck]]:
    """Return the checks in phases. A phase runs concurrently, after the previous phase has passed."""
    if task.change is None:
        return []
    rule_checks = []
    if has_scope(task, config):
        patterns = json.dumps([task.spec.allowed_paths, list_forbidden_paths(task, config)])
        rule_checks.append(RequiredCheck(SCOPE_CHECK, Check(command=patterns), "rule"))
    if any(item.kind == "objection" and item.name == MERGE_EVIDENCE_NAME for item in evidence):
        rule_checks.append(RequiredCheck(CONFLICT_MARKERS_CHECK, Check(), "rule"))
    if signal_ids := [signal.id for signal in task.risk_signals if signal.severity == "blocking"]:
        rule_checks.append(RequiredCheck(RISK_SIGNALS_CHECK, Check(command=" ".join(signal_ids)), "rule"))
    checks = select_command_checks(task, config)
    return [
        rule_checks,
        [RequiredCheck(name, check, is_blocking=check.required) for name, check in checks.items()],
        _list_reproducer_checks(task, config, reproducer),
        _list_proof_checks(task, evidence, checks, reproducer),
        [
            RequiredCheck(f"{BASE_CONFIG}:{name}", check, "base_config", False, task.change.base_config_tree)
            for name, check in checks.items()
            if task.change.base_config_tree and check.required
        ],
    ]


def _list_reproducer_checks(task: Task, config: Config, reproducer: Evidence | None) -> list[RequiredCheck]:
    check = _merge_checks(task, config).get(reproducer.check_name) if reproducer else None
    return [RequiredCheck(REPRODUCER_CHECK, check, "reproducer")] if check else []


def _list_proof_checks(
    task: Task, evidence: tuple[Evidence, ...], checks: Mapping[str, Check], reproducer: Evidence | None
) -> list[RequiredCheck]:
    """Return the test proofs. A test runner's results are compared even if no test file changed."""
    change, proofs = require_change(task), []
    names_with_results = {item.name for item in evidence if item.kind == "check" and item.test_results}
    # Product code can exit before the runner reports anything.
    names_with_results |= {name for name, check in checks.items() if _invokes_test_runner(check)}
    results = {item.name: item for item in evidence if (item.kind, item.tree) == ("check", task.tree)}
    # A waived check has a failed result, or none after a merge.
    names_with_results &= {name for name, item in results.items() if item.passed or item.is_coverage_failure}
    test_checks = _select_proof_checks(task, checks)
    for name, check in test_checks.items():
        if change.old_tests_tree or name in names_with_results:
            is_blocking = not (change.old_tests_tree and task.spec.changes_tests)
            proofs.append(
                RequiredCheck(f"{TEST_PROOF}:{name}", check, "old_tests", is_blocking, change.old_tests_tree)
            )
    if change.new_tests_tree and not (reproducer and reproducer.tree == change.new_tests_tree):
        proofs += [
            RequiredCheck(f"{NEW_TESTS}:{name}", check, "new_tests", False, change.new_tests_tree)
            for name, check in test_checks.items()
        ]
    return proofs


def select_command_checks(task: Task, config: Config) -> dict[str, Check]:
    """Return the project's and the task's checks that apply to the changed paths."""
    paths = [file.path for file in task.files]
    return {
        name: check
        for name, check in _merge_checks(task, config).items()
        if not check.paths or filter_matching_paths(check.paths, paths)
    }


def select_checks_with_base_run(task: Task, config: Config) -> set[str]:
    """Return the names of the checks whose proof is certain to compare them with a run on the base."""
    checks = _select_proof_checks(task, select_command_checks(task, config))
    return {name for name, check in checks.items() if _invokes_test_runner(check)}


def select_reproducer_checks(task: Task, config: Config) -> dict[str, Check]:
    """Return the checks that can run a reproducer: all test checks, if none applies to the changed paths."""
    applicable_checks = _select_required_test_checks(select_command_checks(task, config))
    return applicable_checks or _select_required_test_checks(_merge_checks(task, config))


def _select_proof_checks(task: Task, checks: Mapping[str, Check]) -> dict[str, Check]:
    """A check that the change adds cannot run on the base."""
    added_checks = task.change.added_checks if task.change else {}
    return {
        name: check
        for name, check in _select_required_test_checks(checks).items()
        if name not in added_checks
    }


def _select_required_test_checks(checks: Mapping[str, Check]) -> dict[str, Check]:
    return {name: checks[name] for name in select_test_checks(checks) if checks[name].required}


def _merge_checks(task: Task, config: Config) -> dict[str, Check]:
    """A task can add a check but not replace one."""
    task_checks = {
        f"{name} (task)" if name in config.checks else name: check for name, check in task.spec.checks.items()
    }
    if (change := task.change) is None:
        return config.checks | task_checks
    # An in-place change could delete the files from which its checks were detected.
    checks = change.added_checks | change.pinned_checks | config.checks
    return {
        name: check for name, check in checks.items() if name not in change.removed_check_names
    } | task_checks


_STATIC_TOOL_PATTERN = re.compile(
    r"(?:\w+=\S* )*(?:(?:uv|poetry|pdm) run (?:--(?:extra|group|with) \S+ |--\S+ )*|uvx |npx |pnpm exec )?"
    r"(?:\S*python[\d.]* -m )?(?:\S*/)?"
    r"(?:ruff|flake8|pylint|black|isort|mypy|pyright|ty|eslint|biome|oxlint|prettier|tsc|golangci-lint|gofmt"
    r"|staticcheck|shellcheck|lint-imports|go (?:vet|build)|cargo (?:clippy|fmt|check|build)"
    r"|(?:make|(?:npm|pnpm|yarn|bun)(?: run)?) (?:lint|format|fmt|type-?check|check[-:]types|types:check)$"
    r")(?: |$)"
)
_TEST_RUNNER_PATTERN = re.compile(
    r"\b(?:(?:pytest|unittest|tox|nox|jest|mocha|vitest|ctest)(?![-/])|node .*--test|run_?tests\.py"
    r"|(?:manage\.py|django(?:-admin)?|npm|pnpm|yarn|bun|go|cargo|make|just)(?: run)? test)\b"
)


def is_static_check(check: Check) -> bool:
    """Return whether `check.kind` is `static` or, if it is not set, the command runs only known linters."""
    if check.kind is not None:
        return check.kind == "static"
    commands = re.split(r"[;&|\n]+", check.command.strip())
    return all(_STATIC_TOOL_PATTERN.match(command.strip()) for command in commands)


def _invokes_test_runner(check: Check) -> bool:
    return check.kind == "test" or bool(_TEST_RUNNER_PATTERN.search(check.command))


def allows_existing_findings(check: RequiredCheck, task: Task) -> bool:
    """Return whether the base's findings are tolerated. A check that the task itself lists must pass."""
    return is_static_check(check.check) and not is_listed_by_task(check, task)


def is_listed_by_task(check: RequiredCheck, task: Task) -> bool:
    return any(task_check.command == check.check.command for task_check in task.spec.checks.values())


def is_tolerable_failure(check: RequiredCheck, result: Evidence | None) -> bool:
    """Return whether `result` is a kind of failure that need not block if the base has it too."""
    if result is None or result.passed:
        return False
    return check.check.allow_base_failure or not is_opaque_failure(result)


def is_opaque_failure(result: Evidence) -> bool:
    """Return whether only the signature of the failed `result` can be compared with the base's."""
    return not (result.lint_finding_count or result.is_coverage_failure)


def is_result_partial(check: RequiredCheck, result: Evidence) -> bool:
    """Return whether a timeout or a resource limit stopped the check, so that its output is partial."""
    return not result.passed and (result.has_exceeded_limit or result.seconds >= check.check.timeout)


def select_test_checks(checks: Mapping[str, Check]) -> list[str]:
    """Return the names of the checks that may run tests."""
    return [name for name, check in checks.items() if not is_static_check(check)]
