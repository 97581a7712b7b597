"""Findings whose `reproducer` command the engine runs."""

import asyncio
import json

import pytest

from crucible.config.task_spec import TaskSpec
from crucible.domain.events import Answer
from tests.support.scripted_project import CHECK, FIX, FIXED, PASS, create_and_advance_task, wait_until

FAILING_COMMAND = CHECK.replace("(2, 3) == 5", "(-2, 3) == 1")
PARTIAL_FIX = {"write": {"calc.py": "def add(a, b):\n    return abs(a) + b\n"}}


def build_verdict_step(**commands):
    findings = [{"message": message, "reproducer": command} for message, command in commands.items()]
    return {"say": f"```json\n{json.dumps({'verdict': 'fail', 'findings': findings})}\n```"}


@pytest.mark.parametrize("has_sandbox", [True, False])
async def test_confirmed_reproducer_must_pass_before_next_review(scripted_project, environment, has_sandbox):
    environment.configure(sandbox={"enabled": has_sandbox})
    scripted_project.script_station("build", PARTIAL_FIX, {"sh": "echo '# Unrelated.' >> calc.py"}, FIX)
    verdict = build_verdict_step(Negatives=FAILING_COMMAND, Imaginary="echo edited > calc.py")
    scripted_project.script_station("review", verdict, PASS)
    task = await scripted_project.run_new_task(route="quick", flags={"yolo": not has_sandbox})

    assert task.state == "shipped" and (environment.repo / "calc.py").read_text() == FIXED
    _, first_repair, second_repair = scripted_project.list_briefs("build")
    assert "Negatives" in first_repair and "Imaginary" not in first_repair
    assert FAILING_COMMAND in first_repair and FAILING_COMMAND in second_repair
    assert len(scripted_project.list_briefs("review")) == 2
    assert environment.run_crucible("audit", "T-1").returncode == 0


async def test_refuted_finding_starts_no_repair(scripted_project):
    scripted_project.script_station("review", build_verdict_step(Negatives=FAILING_COMMAND), PASS)

    assert (await scripted_project.run_new_task(route="quick")).state == "shipped"
    assert len(scripted_project.list_briefs("build")) == 1
    assert FAILING_COMMAND in scripted_project.list_briefs("review")[1].partition("## Refuted findings")[2]


async def test_unapproved_command_never_runs_without_sandbox(scripted_project, environment):
    environment.configure(sandbox={"enabled": False})
    marker_path = environment.root / "marker"
    scripted_project.script_station("review", build_verdict_step(Negatives=f"touch {marker_path}"), PASS)

    assert (await scripted_project.run_new_task(route="quick")).state == "shipped"
    assert not marker_path.exists()
    assert "Negatives" in scripted_project.list_briefs("build")[1]


@pytest.mark.parametrize("is_allowed", [True, False])
async def test_operator_decides_on_command_without_sandbox(scripted_project, environment, store, is_allowed):
    environment.configure(sandbox={"enabled": False})
    marker_path = environment.root / "marker"
    scripted_project.script_station("review", build_verdict_step(Negatives=f"touch {marker_path}"), PASS)
    async with scripted_project.create_client(interactive=True, approve=["ship"]) as client:
        run = asyncio.create_task(create_and_advance_task(client, TaskSpec(goal="Fix add.", route="quick")))
        (question,) = await wait_until(lambda: store.questions.list_open("T-1"))
        assert question.detail == f"touch {marker_path}" and not marker_path.exists()
        await client.submit_answer(Answer(question.id, allow=is_allowed))
        assert (await run).state == "shipped"

    assert marker_path.exists() == is_allowed
    assert len(scripted_project.list_briefs("build")) == (1 if is_allowed else 2)
