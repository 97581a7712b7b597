"""Tasks with their own base or agent, and tasks that follow or revert another one."""

import json

import pytest

from crucible.config.schema import Config
from crucible.config.task_spec import TaskSpec
from crucible.engine.task_overrides import apply_task_overrides
from crucible.errors import RefusedError, UsageError
from tests.support.scripted_project import (
    BROKEN,
    FIXED,
    STATIONS,
    create_and_advance_task,
    get_reason_code,
)

ADD_RATES = {"write": {"rates.py": "ONE = 1\n"}}


def count_dispatches(scripted_project, task_id):
    return sum(len(scripted_project.list_briefs(station, task_id)) for station in STATIONS)


async def test_base_is_used_and_inherited_without_switching_checkout(scripted_project, environment):
    environment.run_git("branch", "release")
    main_tip = environment.commit_files({"unreleased.txt": "x"})
    environment.write_files({"calc.py": "# An uncommitted edit.\n"})

    async with scripted_project.create_client(approve=["ship"]) as client:
        spec = TaskSpec(goal="Fix add.", base="release", model="large-1", route="quick")
        task = await create_and_advance_task(client, spec)
        models = {record.station: record.model for record in client.queries.list_dispatches(task.id)}
        follow_up = await client.create_task(TaskSpec(goal="More.", follows="1"))
        revert = await client.create_task(TaskSpec(revert="t-1"))

    assert (task.state, task.change.uncommitted_paths) == ("shipped", ())
    assert (models["build"], models["review"]) == ("large-1", "")
    assert environment.run_git("diff", "--name-only", "main^", "release") == "calc.py"
    assert environment.run_git("rev-parse", "HEAD") == main_tip
    assert environment.run_git("status", "--porcelain") == "M calc.py"
    assert (follow_up.branch, follow_up.spec.follows, follow_up.spec.depends_on) == (
        "release",
        "T-1",
        ("T-1",),
    )
    assert (revert.branch, revert.title) == ("release", 'Revert "Fix add."')


async def test_invalid_references_create_no_task(scripted_project, environment):
    environment.run_git("branch", "release")
    environment.run_git("update-ref", "refs/remotes/origin/next", "HEAD")
    client = scripted_project.create_client()
    await client.create_task(TaskSpec(goal="Fix add."))
    for fields, expected_message in [
        ({"base": "next"}, "git branch next origin/next"),
        ({"base": "release~0"}, "no local branch"),
        ({"base": "release", "include_uncommitted": True}, "not checked out"),
        ({"follows": "T-9"}, "no task T-9"),
        ({"backend": "model"}, "cannot edit files"),
    ]:
        with pytest.raises(UsageError, match=expected_message):
            await client.create_task(TaskSpec(goal="More.", **fields))
    with pytest.raises(RefusedError, match="queued, not shipped"):
        await client.create_task(TaskSpec(revert="T-1"))
    assert len(client.queries.list_task_rows()) == 1
    client.close()


def test_backend_override_drops_settings_of_configured_backend():
    writer = {
        "backend": "claude",
        "model": "opus",
        "command": ["/opt/claude"],
        "options": {"effort": "max"},
        "fallback": ["gemini"],
        "env": {"ANTHROPIC_API_KEY": "key", "CI": "1"},
    }
    config = Config.model_validate({"stations": {"build": writer, "review": {**writer, "role": "judge"}}})

    stations = apply_task_overrides(config, TaskSpec(goal="Fix.", backend="codex")).stations
    assert stations["build"].model_dump(exclude_defaults=True) == {"backend": "codex", "env": {"CI": "1"}}
    assert stations["review"] == config.stations["review"]
    station = apply_task_overrides(config, TaskSpec(goal="Fix.", model="haiku")).stations["build"]
    assert (station.backend, station.model, station.command) == ("claude", "haiku", ("/opt/claude",))


@pytest.mark.parametrize("flags", [{}, {"worktree": False}], ids=["worktree", "in_place"])
async def test_clean_revert_is_checked_and_gated_without_dispatch(scripted_project, environment, flags):
    environment.commit_files({"calc.py": FIXED})
    scripted_project.script_station("build", ADD_RATES)
    shipped = await scripted_project.run_new_task(route="quick")
    environment.commit_files({"later.py": "x"})

    async with scripted_project.create_client(**flags) as client:
        revert = await create_and_advance_task(client, TaskSpec(revert="T-1"))
        assert get_reason_code(revert) == "approval_required"
        assert [item.name for item in client.queries.get_progress("T-2").list_current_evidence()] == ["tests"]
        with pytest.raises(RefusedError, match="T-2 already reverts T-1"):
            await client.create_task(TaskSpec(revert="T-1"))
        assert (await client.ship_task("T-2")).state == "shipped"
        assert (await create_and_advance_task(client, TaskSpec(revert="T-1"))).state == "done"

    assert count_dispatches(scripted_project, "T-2") == 0
    assert environment.run_git("ls-files", "rates.py", "later.py") == "later.py"
    message = environment.run_git("log", "-1", "--format=%B")
    assert message.startswith(f'Revert "Fix add (T-1)"\n\nThis reverts commit {shipped.delivery.commit}.')


async def test_revert_that_fails_check_calls_builder_only_after_retry(scripted_project):
    await scripted_project.run_new_task(route="quick")
    async with scripted_project.create_client() as client:
        revert = await create_and_advance_task(client, TaskSpec(revert="T-1"))
        assert (revert.state, count_dispatches(scripted_project, "T-2")) == ("stuck", 0)

        scripted_project.script_station("build", {"write": {"calc.py": BROKEN.replace("-", "- -")}})
        await client.retry_task("T-2")
        assert get_reason_code(await client.advance_task("T-2")) == "approval_required"


async def test_conflicting_revert_is_resolved_by_builder_and_judged(scripted_project, environment):
    environment.commit_files({"calc.py": FIXED})
    scripted_project.script_station("build", ADD_RATES)
    await scripted_project.run_new_task(route="quick")
    environment.commit_files({"rates.py": "ONE = 1\nTWO = 2\n"}, "Add a rate")
    scripted_project.script_station("build", {"write": {"rates.py": "TWO = 2\n"}})

    revert = await scripted_project.run_new_task(goal=None, revert="T-1", route="full")

    assert (revert.state, (environment.repo / "rates.py").read_text()) == ("shipped", "TWO = 2\n")
    [brief] = scripted_project.list_briefs("build", "T-2")
    assert "rates.py: conflicts" in brief and "Add a rate" in brief
    assert len(scripted_project.list_briefs("review", "T-2")) == 1
    assert scripted_project.list_briefs("design") == []


def test_commands_and_plan_keys_link_tasks(scripted_project, environment):
    environment.run_git("branch", "release")
    plan = """
      - {id: fix, goal: Fix add., base: release, backend: command, route: quick}
      - {id: undo, revert: fix}
      - {id: more, goal: More., follows: undo}
    """
    imported = environment.run_crucible("task", "import", "-", "--trust", "--json", stdin=plan)
    assert json.loads(imported.stdout)["waves"] == [["fix"], ["undo"], ["more"]]

    task_id = environment.run_json("task", "follow-up", "more", "Even more.", "--model", "small-1")["id"]
    details = environment.run_json("task", "show", task_id)
    assert (details["branch"], details["spec"]["follows"], details["spec"]["model"]) == (
        "release",
        "more",
        "small-1",
    )
    refused = environment.run_crucible("task", "revert", "fix")
    assert refused.returncode == 1 and "queued, not shipped" in refused.stderr
