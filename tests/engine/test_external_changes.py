"""Changes that the operator makes to the project while a task is stopped."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from crucible.config.task_spec import TaskSpec
from crucible.domain.events import Answer
from crucible.errors import CrucibleError
from tests.support.scripted_project import (
    CHECK,
    FIX,
    create_and_advance_task,
    get_reason_code,
    list_suggested_actions,
    wait_until,
)


async def test_retry_merges_fix_from_base_branch(scripted_project, environment):
    environment.configure(checks={"tests": CHECK, "notes": "grep -q two notes.txt"})
    assert get_reason_code(await scripted_project.run_new_task()) == "check_fails_on_base"

    environment.commit_files({"notes.txt": "two\n"}, "Fix the notes")
    await scripted_project.run_command("retry_task", "T-1")

    assert (await scripted_project.run_command("advance_task", "T-1", approve=["ship"])).state == "shipped"
    assert len(scripted_project.list_briefs("build")) == 2


async def test_retry_after_empty_change_uses_updated_base(scripted_project, environment):
    scripted_project.script_station("build", {"say": "There is no spec."}, {**FIX, "sh": "test -f spec.txt"})
    assert (await scripted_project.run_new_task()).state == "stuck"

    environment.commit_files({"spec.txt": "Add.\n"})
    await scripted_project.run_command("retry_task", "T-1")

    assert (await scripted_project.run_command("advance_task", "T-1", approve=["ship"])).state == "shipped"


async def test_retry_in_same_process_runs_newly_configured_setup(scripted_project, environment):
    environment.configure(checks={"tests": "./tool"})
    async with scripted_project.create_client(approve=["ship"]) as client:
        task = await create_and_advance_task(client, TaskSpec(goal="Fix add."))
        assert get_reason_code(task) == "check_cannot_start"
        assert "workspace.setup" in task.reason

        environment.configure(workspace={"setup": "echo true > tool; chmod +x tool"})
        await client.retry_task("T-1")
        task = await client.advance_task("T-1")

    assert task.state == "shipped", task.reason
    assert environment.run_git("ls-files").split() == ["calc.py", "notes.txt"]


@pytest.mark.parametrize(
    "config_files",
    [
        {"crucible.json": json.dumps({"checks": {"tests": "grep -q one notes.txt"}})},
        {"Makefile": "test:\n\tgrep -q one notes.txt\n"},
    ],
    ids=["configured", "detected"],
)
async def test_task_is_not_delivered_from_branch_without_its_checks(
    scripted_project, environment, config_files
):
    environment.configure(checks={})
    environment.run_git("branch", "old")
    environment.commit_files(config_files)
    environment.load_project().record_trust()
    await scripted_project.run_new_task(approve=())
    tip = environment.commit_files({"notes.txt": "two\n"}, "Break the check")
    environment.run_git("switch", "-q", "old")

    task = await scripted_project.run_command("ship_task", "T-1")

    assert (task.state, environment.run_git("rev-parse", "main")) == ("waiting", tip)
    assert "Switch back" in task.reason


async def test_worktree_works_after_repository_is_renamed(scripted_project, environment):
    environment.configure(checks={"tests": f"git status && {CHECK}"})
    await scripted_project.run_new_task(approve=())
    environment.repo = environment.repo.rename(environment.root / "renamed")
    environment.commit_files({"notes.txt": "two\n"})

    task = await scripted_project.run_command("ship_task", "T-1")

    assert task.state == "shipped", task.reason
    assert not Path(task.change.directory).exists()


async def test_task_based_on_discarded_proposal_is_not_delivered(scripted_project, environment):
    environment.configure(delivery={"mode": "branch"})
    await scripted_project.run_new_task()
    scripted_project.script_station("build", {"write": {"more.txt": "more\n"}})
    await scripted_project.run_new_task(approve=(), depends_on=["T-1"])
    await scripted_project.run_command("discard_task", "T-1")

    task = await scripted_project.run_command("ship_task", "T-2")

    assert task.state == "waiting"
    assert ("restore", "T-1", "") in list_suggested_actions(task)
    await scripted_project.run_command("restore_task", "T-1")
    assert (await scripted_project.run_command("ship_task", "T-2")).state == "proposed"


async def test_task_starts_from_applied_uncommitted_dependency(scripted_project, environment):
    await scripted_project.run_new_task(include_uncommitted=True)
    scripted_project.script_station("build", {"write": {"more.txt": "more\n"}})

    task = await scripted_project.run_new_task(depends_on=["T-1"])

    assert task.state == "shipped", task.reason
    assert (scripted_project.list_commit_subjects(), (environment.repo / "more.txt").exists()) == (
        ["Start"],
        True,
    )


async def test_unusable_delivery_mode_is_not_stored(scripted_project):
    await scripted_project.run_new_task(approve=())
    with pytest.raises(CrucibleError, match="remote"):
        await scripted_project.run_command("ship_task", "T-1", "pr")

    assert (await scripted_project.run_command("ship_task", "T-1")).state == "shipped"


async def test_running_client_can_retry_task_of_dead_process(scripted_project, store):
    async with scripted_project.create_client() as client:
        task = await client.create_task(TaskSpec(goal="Fix add."))
        await store.write(store.tasks.save, replace(task, state="running"))

        assert (await client.retry_task("T-1")).state == "queued"


@pytest.mark.parametrize(
    ("command", "state"),
    [("ship_task", "shipped"), ("discard_task", "discarded"), ("submit_answer", "shipped")],
)
async def test_caller_waiting_at_gate_survives_invalid_commands_and_gets_final_state(
    scripted_project, command, state
):
    async with scripted_project.create_client(interactive=True) as client:
        caller = asyncio.create_task(create_and_advance_task(client, TaskSpec(goal="Fix add.")))
        [gate] = await wait_until(
            lambda: not client.running_task_ids and client.queries.list_open_questions("T-1")
        )
        for invalid_command in (
            client.skip_step("T-1", "unknown", "Why not."),
            client.ship_task("T-1", "pr"),
        ):
            with pytest.raises(CrucibleError):
                await invalid_command

        if command == "submit_answer":
            await client.submit_answer(Answer(gate.id))
        else:
            await getattr(client, command)("T-1")

        assert (await caller).state == state
