"""Derives from a snapshot what the rules need: its files, proof trees, risk signals and stale docs."""

from dataclasses import replace

from crucible.analysis.proof.trees import build_proof_trees, is_test_path
from crucible.analysis.risk.changes import RiskFinding
from crucible.analysis.risk.check_configs import build_base_config_tree
from crucible.analysis.risk.detect import find_risk_signals
from crucible.analysis.stale_docs import find_stale_docs
from crucible.domain.task import TaskChange
from crucible.engine.moved_subprojects import detect_added_checks, find_removed_checks
from crucible.engine.resources import ProjectResources


def analyze_change(resources: ProjectResources, change: TaskChange) -> TaskChange:
    git, trees = resources.repository.git, (change.base_tree, change.tree)
    files = resources.repository.list_changes(*trees)
    proof = build_proof_trees(git, *trees, files)
    removed_checks = find_removed_checks(resources, change, files)
    removals = [
        RiskFinding(
            "removed_check", check.cwd, f"The check {name} no longer runs: its directory is gone.", name
        )
        for name, check in removed_checks.items()
    ]
    return replace(
        change,
        removed_check_names=tuple(removed_checks),
        added_checks=detect_added_checks(resources, change, files, has_removed_checks=bool(removed_checks)),
        files=files,
        stale_docs=find_stale_docs(git, *trees, files, resources.config.docs.routes),
        old_tests_tree=proof.old_tests,
        new_tests_tree=proof.new_tests,
        base_config_tree=build_base_config_tree(git, *trees, files),
        risk_signals=find_risk_signals(git, *trees, files, resources.load_copied_secrets(), removals),
        edited_test_paths=tuple(
            file.path for file in files if file.status != "added" and is_test_path(file.path)
        ),
    )
