"""The route `fix`: a test is confirmed to fail before the builder starts, and must pass unchanged."""

import pytest

from tests.support.scripted_project import (
    FIX,
    FIXED,
    PYTEST_CHECK,
    build_question_step,
    get_reason_code,
    list_suggested_actions,
)

REPRODUCER = "import calc\n\ndef test_sum():\n    assert calc.add(2, 3) == 5\n"
WRITE_REPRODUCER = {"write": {"test_sum.py": REPRODUCER}}


@pytest.fixture(autouse=True)
def configure_project(scripted_project, environment):
    environment.commit_files({"test_calc.py": "import calc\ndef test_zero(): assert calc.add(1, 0) == 1\n"})
    environment.configure(checks={"tests": PYTEST_CHECK})
    scripted_project.script_station("verify", disabled=True)


def list_results(store, kind, name):
    return [item for item in store.tasks.list_evidence("T-1") if (item.kind, item.name) == (kind, name)]


async def test_confirmed_reproducer_must_pass_unchanged(scripted_project, environment, store):
    import_error = {"write": {"test_sum.py": "def test_sum():\n    from calc import total\n"}}
    scripted_project.script_station("reproduce", import_error, WRITE_REPRODUCER)
    scripted_project.script_station(
        "build",
        {"write": {"test_sum.py": REPRODUCER.replace("5", "-1")}},
        {"write": {"test_sum.py": f"{REPRODUCER}\ndef test_sum(): pass\n"}},
        {"write": {"test_sum.py": REPRODUCER, "calc.py": FIXED}},
    )
    environment.configure(limits={"rounds": 2})
    task = await scripted_project.run_new_task(route="fix")

    assert task.state == "shipped"
    assert (environment.repo / "test_sum.py").read_text() == REPRODUCER
    rejected, confirmed = list_results(store, "reproducer", "reproduce")
    assert "import" in rejected.summary and rejected.summary in scripted_project.list_briefs("reproduce")[1]
    assert [finding.test_id for finding in confirmed.findings] == ["test_sum.py::test_sum"]
    assert [item.summary for item in list_results(store, "check", "reproducer")] == [
        "the reproducer in test_sum.py was changed",
        "test_sum.py::test_sum does not pass with the original test files",
        "test_sum.py::test_sum failed on the base and now passes",
    ]
    assert "- test_sum.py::test_sum" in scripted_project.list_briefs("build")[0]
    assert len(scripted_project.list_briefs("review")) == 1
    assert environment.run_crucible("audit", "T-1").returncode == 0


async def test_disputed_reproducer_changes_only_after_operator_waives_it(scripted_project, store):
    scripted_project.script_station("reproduce", {"write": {"test_sum.py": REPRODUCER.replace("5", "6")}})
    correction = {"write": {"test_sum.py": REPRODUCER, "calc.py": FIXED}}
    scripted_project.script_station("build", build_question_step("2 + 3 is not 6. Correct it?"), correction)
    task = await scripted_project.run_new_task(route="fix")
    assert get_reason_code(task) == "answer_required"
    assert ("skip", "T-1", "reproduce") in list_suggested_actions(task)

    await scripted_project.run_command("skip_step", "T-1", "reproduce", "It is wrong.")
    await scripted_project.run_command("advance_task", "T-1")

    assert "It is wrong." in scripted_project.list_briefs("build")[1]
    (gate,) = store.questions.list_open("T-1")
    assert "No reproducer proves this fix: reproduce waived by" in "\n".join(gate.facts.cautions)


@pytest.mark.parametrize(
    ("step", "dispatch_count", "reason"),
    [
        ({"say": "It needs a printer."}, 1, "It needs a printer."),
        ({"write": {"test_sum.py": "def test_sum(): pass\n"}}, 2, "no new test fails on the base"),
    ],
)
async def test_gate_reports_missing_reproducer(scripted_project, store, step, dispatch_count, reason):
    scripted_project.script_station("reproduce", step)
    scripted_project.script_station("build", FIX)
    task = await scripted_project.run_new_task(route="fix", approve=())

    (gate,) = store.questions.list_open("T-1")
    assert any(text.startswith("No reproducer") and reason in text for text in gate.facts.cautions)
    assert [file.path for file in task.files] == ["calc.py"]
    assert len(scripted_project.list_briefs("reproduce")) == dispatch_count
