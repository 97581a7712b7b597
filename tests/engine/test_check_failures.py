"""A failed check is diagnosed before a repair: flaky, caused by the environment, or failing on the base."""

import asyncio
import json
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from crucible.config.task_spec import TaskSpec
from crucible.domain.evidence import Evidence, Finding
from crucible.engine.task_recorder import TaskRecorder
from crucible.utils import redaction
from crucible.utils.substrings import SubstringIndex
from tests.support.ports import reserve_port
from tests.support.scripted_project import (
    CHECK,
    FIX,
    FIXED,
    create_and_advance_task,
    get_reason_code,
    list_suggested_actions,
)

PYTHON = f"{shlex.quote(sys.executable)} -SB"
RUFF = f"{shlex.quote(str(Path(sys.executable).with_name('ruff')))} check --no-cache"
LEGACY_FILES = {"ruff.toml": 'lint.select = ["F"]\n', "legacy.py": "import os\n"}


async def list_gate_cautions(scripted_project):
    async with scripted_project.create_client() as client:
        (gate,) = client.queries.list_open_questions()
        return "\n".join(gate.facts.cautions)


def list_results(store, task_id="T-1", kind="check"):
    return [item for item in store.tasks.list_evidence(task_id) if item.kind == kind]


def build_fail_once_command(scripted_project):
    """Fail the first run on the changed tree. The concurrent run on the base must not create the marker."""
    marker = scripted_project.script_directory / "marker"
    return f"! {CHECK} || test -e {marker} || {{ touch {marker}; exit 1; }}"


async def test_passing_check_runs_once(scripted_project, environment):
    run_log = scripted_project.script_directory / "run_log"
    environment.configure(checks={"tests": f"echo x >> {run_log}"})

    assert (await scripted_project.run_new_task(route="quick")).state == "shipped"
    assert run_log.read_text() == "x\n"


async def test_flaky_check_is_rerun_and_reported(scripted_project, environment, store):
    environment.configure(checks={"tests": build_fail_once_command(scripted_project)})
    await scripted_project.run_new_task(approve=())

    assert len(scripted_project.list_briefs("build")) == 1
    assert [(item.outcome, item.is_flaky) for item in list_results(store)] == [
        ("failed", False),
        ("passed", True),
    ]
    assert "tests passed (flaky" in scripted_project.list_briefs("review")[0]
    assert "tests is flaky" in await list_gate_cautions(scripted_project)
    assert (await scripted_project.run_command("advance_task", "T-1", approve=["ship"])).state == "shipped"
    environment.run_json("audit", "HEAD")


async def test_check_is_rerun_after_repair_that_changes_nothing(scripted_project, environment):
    run_log = scripted_project.script_directory / "run_log"
    command = f"{CHECK} && echo x >> {run_log} && test $(wc -l < {run_log}) -gt 2"
    environment.configure(checks={"tests": command})

    assert (await scripted_project.run_new_task()).state == "shipped"
    assert len(scripted_project.list_briefs("build")) == 2


@pytest.fixture
def port():
    with reserve_port() as port:
        yield port


async def test_tasks_that_bind_one_port_all_ship_without_sandbox(scripted_project, environment, port):
    code = f"import socket, time; server = socket.create_server(('127.0.0.1', {port})); time.sleep(0.3)"
    environment.configure(checks={"tests": f'{PYTHON} -c "{code}"'}, sandbox={"enabled": False})
    scripted_project.script_station("build", {"sh": "echo x > $TASK.txt"})
    async with scripted_project.create_client(approve=["ship"], jobs=3) as client:
        spec = TaskSpec(goal="Add a file.", route="quick")
        tasks = await asyncio.gather(*(create_and_advance_task(client, spec) for _ in range(3)))

    assert [task.state for task in tasks] == ["shipped"] * 3
    assert len(scripted_project.list_briefs("build")) == 3


@pytest.mark.parametrize(
    ("path", "content", "source"),
    [
        (".env", "SHOP_URL=private-value\n", "open('.env')"),
        ("config/local.json", "{}", "import os; open(os.path.abspath('config/local.json'))"),
        ("local_settings.py", "", "import local_settings"),
        (
            ".env",
            "SHOP_URL=private-value\n",
            "import os\ntext = open('.env').read() if os.path.exists('.env') else ''\nassert text",
        ),
    ],
)
async def test_missing_ignored_file_is_named_without_repair_or_waiver(
    scripted_project, environment, path, content, source
):
    environment.commit_files({".gitignore": f"{path}\n", "check.py": source, "config/shared.json": "{}"})
    (environment.repo / path).write_text(content)
    environment.configure(checks={"tests": f"{PYTHON} check.py", "other": "echo 'error: other'; false"})
    task = await scripted_project.run_new_task()

    assert (task.state, get_reason_code(task)) == ("waiting", "check_environment")
    assert f"ignored path {path}," in task.reason
    assert "check other also fails" in task.reason
    assert "private-value" not in task.reason
    assert list_suggested_actions(task) == [("retry", "T-1", "")]
    assert len(scripted_project.list_briefs("build")) == 1


async def test_environment_failure_gets_one_repair_on_retry_and_passes_once_fixed(
    scripted_project, environment
):
    environment.commit_files({".gitignore": ".env\n"})
    (environment.repo / ".env").write_text("SHOP_URL=x\n")
    environment.configure(checks={"tests": "grep -q SHOP_URL .env"})
    await scripted_project.run_new_task()
    await scripted_project.run_command("retry_task", "T-1")

    assert get_reason_code(await scripted_project.run_command("advance_task", "T-1")) == "check_environment"
    assert len(scripted_project.list_briefs("build")) == 2

    environment.configure(workspace={"copy": [".env"]})
    await scripted_project.run_command("retry_task", "T-1")
    assert (await scripted_project.run_command("advance_task", "T-1", approve=["ship"])).state == "shipped"


async def test_unrelated_dotenv_file_does_not_prevent_repair(scripted_project, environment):
    environment.commit_files({".gitignore": ".env\n"})
    (environment.repo / ".env").write_text("SHOP_URL=x\n")
    scripted_project.script_station("build", {"write": {"notes.txt": "edited\n"}}, FIX)

    assert (await scripted_project.run_new_task()).state == "shipped"
    assert "On the base, this check fails in the same way" in scripted_project.list_briefs("build")[1]


async def test_change_that_deletes_check_script_returns_to_build(scripted_project, environment):
    environment.commit_files({"check.sh": "true\n"})
    environment.configure(checks={"tests": "sh check.sh"})
    scripted_project.script_station("build", {**FIX, "sh": "rm check.sh"}, {"write": {"check.sh": "true\n"}})

    assert (await scripted_project.run_new_task()).state == "shipped"


async def test_base_result_is_cached_across_tasks(scripted_project, environment, store):
    run_log = scripted_project.script_directory / "run_log"
    environment.configure(checks={"tests": f"grep -q 'a - b' calc.py && echo x >> {run_log}"})
    environment.configure(limits={"rounds": 0})
    for _ in range(2):
        assert (await scripted_project.run_new_task()).state == "stuck"

    assert run_log.read_text() == "x\n"
    assert [item.cached_from for item in list_results(store, "T-2", "baseline")] == ["T-1"]
    environment.run_json("audit", "T-2")


async def test_every_check_that_fails_on_base_is_reported(scripted_project, environment):
    environment.configure(checks={"unit": "echo 'error: a'; false", "e2e": "echo 'error: b'; false"})
    task = await scripted_project.run_new_task()

    assert get_reason_code(task) == "check_fails_on_base"
    assert list_suggested_actions(task) == [("skip", "T-1", "unit"), ("skip", "T-1", "e2e")]


async def test_existing_lint_findings_do_not_block(scripted_project, environment, store):
    environment.commit_files(LEGACY_FILES)
    environment.configure(checks={"tests": CHECK, "lint": RUFF})
    scripted_project.script_station(
        "build", {"write": {"calc.py": FIXED, "legacy.py": '"""Moved."""\n\nimport os\n'}}
    )
    await scripted_project.run_new_task(approve=())

    assert len(scripted_project.list_briefs("build")) == 1
    assert "lint fails, as it does on the base" in await list_gate_cautions(scripted_project)
    assert (await scripted_project.run_command("advance_task", "T-1", approve=["ship"])).state == "shipped"
    audit_output = json.dumps(environment.run_json("audit", "HEAD"))
    assert "new-findings:lint passed" in audit_output
    assert '"lint passed' not in audit_output

    scripted_project.script_station("build", {"write": {"notes.txt": "edited\n"}})
    assert (await scripted_project.run_new_task()).state == "shipped"
    assert [(item.outcome, item.cached_from) for item in list_results(store, "T-2", "baseline")] == [
        ("failed", "T-1")
    ]


@pytest.mark.parametrize("is_base_covered", [True, False])
async def test_coverage_threshold_blocks_only_if_base_meets_it(
    scripted_project, environment, is_base_covered
):
    uncovered_code = "def unused():\n    return 0\n"
    test_source = (
        "import calc, unittest\nclass T(unittest.TestCase):\n    def test_add(self): calc.add(0, 0)\n"
    )
    environment.commit_files({"test_calc.py": test_source + ("" if is_base_covered else uncovered_code)})
    coverage = f"{shlex.quote(sys.executable)} -m coverage"
    command = f"{coverage} run -m unittest && {coverage} report --fail-under=100"
    environment.configure(checks={"tests": command}, limits={"rounds": 0})
    scripted_project.script_station("build", {"write": {"calc.py": FIXED + uncovered_code}})
    task = await scripted_project.run_new_task(route="quick")

    if is_base_covered:
        assert get_reason_code(task) == "rounds_exhausted"
        assert "1 passed, coverage is below its threshold" in task.reason
    else:
        assert task.state == "shipped", task.reason
        audit_output = json.dumps(environment.run_json("audit", "HEAD"))
        assert "new-findings:tests passed" in audit_output and "test-proof:tests passed" in audit_output


@pytest.mark.parametrize(("command", "state"), [("echo No script", "shipped"), ("cat calc.py", "stuck")])
async def test_allowed_base_failure_must_have_same_output(scripted_project, environment, command, state):
    lint = {"command": f"{command}; exit 1", "kind": "static", "allow_base_failure": True}
    environment.configure(checks={"tests": CHECK, "lint": lint}, limits={"rounds": 0})
    scripted_project.script_station("build", FIX)
    task = await scripted_project.run_new_task(route="quick")
    assert task.state == state, task.reason


async def test_new_lint_finding_returns_to_build_with_other_failures(scripted_project, environment):
    environment.commit_files(LEGACY_FILES)
    environment.configure(checks={"tests": CHECK, "lint": RUFF})
    scripted_project.script_station("build", {"write": {"calc.py": "import os\n"}}, FIX)

    assert (await scripted_project.run_new_task()).state == "shipped"
    repair_brief = scripted_project.list_briefs("build")[1]
    assert "calc.py:1: F401" in repair_brief
    assert "### tests failed" in repair_brief
    assert "legacy.py" not in repair_brief


async def test_loosened_lint_config_is_checked_with_base_config(scripted_project, environment):
    environment.commit_files({"ruff.toml": LEGACY_FILES["ruff.toml"]})
    environment.configure(checks={"lint": RUFF})
    files = {"calc.py": f"import os\n{FIXED}", "ruff.toml": 'lint.select = ["E9"]\n'}
    scripted_project.script_station("build", {"write": files})
    await scripted_project.run_new_task(approve=(), route="quick")

    assert "lint fails with the base's config" in await list_gate_cautions(scripted_project)


async def test_lint_check_that_task_lists_must_pass(scripted_project, environment):
    environment.commit_files(LEGACY_FILES)
    environment.configure(checks={"lint": RUFF})

    assert (
        get_reason_code(await scripted_project.run_new_task(checks={"lint": RUFF})) == "check_fails_on_base"
    )


async def test_linter_without_readable_findings_blocks_without_repair(scripted_project, environment):
    environment.configure(checks={"lint": f"{RUFF} --select NOPE"})

    assert get_reason_code(await scripted_project.run_new_task()) == "check_fails_on_base"
    assert len(scripted_project.list_briefs("build")) == 1


async def test_lint_finding_that_only_merged_changes_have_does_not_ship(scripted_project, environment):
    environment.commit_files({"legacy.py": "import os\n"})
    command = (
        "echo 'legacy.py:1: unused'; "
        "if test -e T-2.txt -a -e T-3.txt; then echo 'calc.py:1: duplicate'; fi; false"
    )
    environment.configure(checks={"lint": {"command": command, "kind": "static"}}, limits={"rounds": 0})
    scripted_project.script_station("build", {"sh": "echo x > $TASK.txt"})
    for _ in range(3):
        await scripted_project.run_new_task(approve=(), route="quick")
    async with scripted_project.create_client(approve=["ship"], jobs=3) as client:
        tasks = await asyncio.gather(*(client.advance_task(f"T-{number}") for number in (1, 2, 3)))

    assert sorted(task.state for task in tasks) == ["shipped", "shipped", "stuck"]


async def test_check_name_that_equals_a_secret_is_not_redacted(
    scripted_project, environment, store, monkeypatch
):
    monkeypatch.setattr(redaction, "_registered_secrets", SubstringIndex(["integration"]))
    environment.configure(checks={"integration": f"echo integration; {CHECK}"})
    scripted_project.script_station("build", {**FIX, "say": "Ran integration."})

    assert (await scripted_project.run_new_task(goal="Fix the integration test.")).state == "shipped"
    assert [item.name for item in list_results(store)] == ["integration"]
    assert list_results(store, kind="report")[0].detail == "Ran [redacted]."
    assert not any("Ran integration" in event.data for event in store.events.list_for_task("T-1"))
    environment.run_json("audit", "T-1")


async def test_step_without_progress_stops_task(scripted_project, monkeypatch, store):
    add_evidence = TaskRecorder.add_evidence

    async def add_misnamed_evidence(recorder, task_id, evidence):
        await add_evidence(recorder, task_id, [replace(item, name="other") for item in evidence])

    monkeypatch.setattr(TaskRecorder, "add_evidence", add_misnamed_evidence)
    task = await scripted_project.run_new_task(route="quick")

    assert (task.state, get_reason_code(task)) == ("stuck", "no_progress")
    assert len(list_results(store)) == 3


def test_path_and_severity_of_verdict_finding_are_redacted(monkeypatch):
    monkeypatch.setattr(redaction, "_registered_secrets", SubstringIndex(["integration"]))
    finding = Finding("integration", "Wrong.", "integration.py", 3)
    verdict = Evidence("verdict", "integration", "tree", "failed", findings=(finding,))
    (stored_verdict,) = redaction.redact_free_text({"evidence": [asdict(verdict)]})["evidence"]

    assert stored_verdict["name"] == "integration"
    assert stored_verdict["findings"] == [asdict(Finding("[redacted]", "Wrong.", "[redacted].py", 3))]


async def test_existing_findings_block_if_chain_is_inseparable(scripted_project, environment):
    environment.commit_files(LEGACY_FILES)
    environment.configure(checks={"lint": {"command": f"set -e; {RUFF}; false", "kind": "static"}})

    assert get_reason_code(await scripted_project.run_new_task(route="quick")) == "check_fails_on_base"


async def test_recipe_lines_after_existing_failure_are_checked(scripted_project, environment):
    environment.commit_files(LEGACY_FILES | {"Makefile": f"lint:\n\t{RUFF}\n\t! grep -q TODO calc.py\n"})
    environment.configure(checks={"lint": "make lint"})
    scripted_project.script_station("build", {"write": {"calc.py": f"{FIXED}# TODO\n"}}, FIX)

    assert (await scripted_project.run_new_task(route="quick")).state == "shipped"
    assert "failed: ! grep -q TODO calc.py" in scripted_project.list_briefs("build")[1]


async def test_proof_of_flaky_check_is_not_flaky(scripted_project, environment, store):
    environment.commit_files({"test_calc.py": "def test_nothing(): pass\n"})
    command = f"{build_fail_once_command(scripted_project)}; python -m pytest"
    environment.configure(
        checks={"tests": {"command": command, "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}}
    )
    await scripted_project.run_new_task(approve=())

    flaky_by_name = {item.name: item.is_flaky for item in list_results(store)}
    assert (flaky_by_name["tests"], flaky_by_name["test-proof:tests"]) == (True, False)
