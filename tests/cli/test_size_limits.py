"""Tests the size limits by lowering each one until a small input exceeds it."""

import tarfile

import pytest

from crucible.engine.audit import bundle
from crucible.engine.plans import plan_file, yaml_reader


@pytest.mark.parametrize(
    ("module", "limit", "expected_message"),
    [(plan_file, "MAX_PLAN_TASKS", "at most 1 tasks"), (yaml_reader, "MAX_CHARACTERS", "or 1 characters")],
)
def test_oversized_plan_is_rejected(queue_harness, monkeypatch, module, limit, expected_message):
    monkeypatch.setattr(module, limit, 1)
    result = queue_harness.invoke_cli(
        "task", "import", "-", stdin="tasks: [{id: a, goal: A.}, {id: b, goal: B.}]"
    )

    assert (result.exit_code, queue_harness.get_task_states()) == (
        2,
        {},
    ) and expected_message in result.stderr


@pytest.mark.parametrize("limit", ["MAX_BUNDLE_FILES", "MAX_UNPACKED_BYTES", "_MAX_TEXT_BYTES"])
def test_oversized_bundle_fails_audit(queue_harness, environment, monkeypatch, limit):
    with tarfile.open(environment.repo / "bundle.tar.gz", "w:gz") as tar:
        for name in ("manifest.json", "a", "b"):
            tar.add(environment.repo / "README.md", f"T-1/{name}")
    monkeypatch.setattr(bundle, limit, 1)
    result = queue_harness.invoke_cli("audit", "bundle.tar.gz")

    assert result.exit_code == 1 and "exceeds a size limit" in result.stdout
