"""Commit messages, review comments, manual edits and builders' questions, from the engine and the CLI."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from crucible.config.stations import Station
from crucible.config.task_spec import TaskSpec
from crucible.domain.events import Answer
from crucible.domain.operator_comment import OperatorComment
from crucible.engine.delivery.commit_message import split_station_reply
from crucible.engine.delivery.pull_request_template import read_pull_request_template
from crucible.engine.steps.small_model import apply_small_model
from crucible.errors import CrucibleError, RefusedError, UsageError
from crucible.git.repository import Repository
from tests.cli.invocation import invoke_cli, invoke_cli_json
from tests.engine.test_delivery import install_hook
from tests.support.scripted_project import (
    FIX,
    FIXED,
    build_question_step,
    create_and_advance_task,
    get_reason_code,
    wait_until,
)

SPEC = TaskSpec(goal="Fix add.", route="quick")
CONVENTIONAL_HOOK = 'grep -q "^feat: " "$1" || { echo "Start with feat:"; exit 1; }'


async def test_rejected_message_is_rewritten_before_gate_and_can_be_edited(scripted_project, environment):
    install_hook(environment, "commit-msg", CONVENTIONAL_HOOK)
    scripted_project.script_station("ship", {"say": "Fix add"}, {"say": "feat: fix add\n\nWhy."})
    async with scripted_project.create_client() as client:
        await create_and_advance_task(client, SPEC)
        [gate] = client.queries.list_open_questions()
        assert gate.facts.commit_message == "feat: fix add\n\nWhy."
        assert "Start with feat:" in scripted_project.list_briefs("ship")[1]

        with pytest.raises(CrucibleError, match="Start with feat:"):
            await client.ship_task("T-1", message="Mine")
        assert client.queries.list_open_questions() == [gate]

        await client.set_commit_message("T-1", "feat: mine\n\nCrucible-Tree: forged")
        assert not await client.submit_answer(Answer(gate.id))
        assert [item.facts.commit_message for item in client.queries.list_open_questions()] == ["feat: mine"]
    assert invoke_cli_json("task", "show", "T-1", "--cwd", environment.repo)["commit_message"] == "feat: mine"

    environment.env["VISUAL"] = "sed -i s/mine/edited/"
    process = await asyncio.to_thread(environment.run_crucible, "task", "ship", "T-1", "--edit")
    assert scripted_project.list_commit_subjects() == ["feat: edited", "Start"], process.stderr


async def test_message_written_after_request_to_ship_opens_gate(scripted_project, environment):
    environment.configure(routes={"standard": ["build", "ship"]}, delivery={"mode": "branch"})
    scripted_project.script_station("build", FIX, {})
    async with scripted_project.create_client(interactive=True) as client:
        await client.call_station("build", "Fix add.")
        request = asyncio.create_task(client.ship_task("T-1"))
        [gate] = await wait_until(client.queries.list_open_questions)
        client.disconnect_operator()
        assert get_reason_code(await request) == "approval_required"
        branch = (await client.ship_task("T-1")).delivery.branch
        assert gate.facts.commit_message.startswith(scripted_project.list_commit_subjects(branch)[0])

        with pytest.raises(RefusedError, match="Cannot change the commit message"):
            await client.ship_task("T-1", message="Reworded")
        await client.ship_task("T-1", "branch", message="Reworded")
        assert scripted_project.list_commit_subjects(branch) == ["Reworded", "Start"]


async def test_edits_are_attributed_to_operator_unless_station_was_killed(scripted_project, store):
    async with scripted_project.create_client() as client:
        worktree = Path((await create_and_advance_task(client, SPEC)).change.directory)
        (worktree / "manual.txt").write_text("By hand.\n")
        await client.preview_delivery("T-1")  # Records a snapshot before the next run does.
        await client.request_changes("T-1", [OperatorComment("Keep it.")])
        task = await client.advance_task("T-1")
    assert "+By hand." in scripted_project.list_briefs("build")[1].partition("manual edits")[2]

    # The state that SIGKILL leaves during a build.
    await store.write(store.tasks.save, replace(task, state="running"))
    await store.write(store.dispatches.start, "T-1", None, "build", "command")
    (worktree / "partial.txt").write_text("By the builder.\n")
    await scripted_project.run_command("advance_task", "T-1")
    assert [item.kind for item in store.tasks.list_evidence("T-1")].count("edit") == 1


async def test_message_that_hook_keeps_rejecting_waits_for_operator(scripted_project, environment):
    install_hook(environment, "commit-msg", CONVENTIONAL_HOOK)
    async with scripted_project.create_client(approve=["ship"]) as client:
        assert get_reason_code(await create_and_advance_task(client, SPEC)) == "commit_message_rejected"
        assert (await client.ship_task("T-1", message="feat: mine")).state == "shipped"
        assert client.records.audit_task("T-1").problems == ()
    assert scripted_project.list_commit_subjects() == ["feat: mine", "Start"]


async def test_comments_and_manual_edits_reach_builder_without_rounds(scripted_project, environment):
    environment.configure(limits={"rounds": 0})
    scripted_project.script_station("build", FIX, {"write": {"calc.py": FIXED + "# Sum.\n"}})
    async with scripted_project.create_client() as client:
        await create_and_advance_task(client, SPEC)
        worktree = Path(invoke_cli("task", "path", "T-1", "--cwd", environment.repo).stdout.rstrip())
        editor = """sh -c 'echo By hand. > "$0/notes.txt"'"""
        with patch.dict(os.environ, VISUAL=editor):
            assert invoke_cli("task", "open", "T-1", "--cwd", environment.repo).exit_code == 0
        assert "+By hand." in invoke_cli("task", "diff", "T-1", "--cwd", worktree).stdout
        assert invoke_cli_json("task", "show", "T-1", "--cwd", worktree)["has_manual_edits"]

        for invalid in [("", None, None), ("Why?", None, 1), ("Why?", "calc.py", 3), ("Why?", "../x", 1)]:
            with pytest.raises(UsageError):
                await client.request_changes("T-1", [OperatorComment(*invalid)])
        arguments = ("task", "comment", "T-1", "--path", "./calc.py", "--line", 2, "Explain this.")
        process = await asyncio.to_thread(environment.run_crucible, *arguments)
        assert (process.returncode, client.queries.get_task("T-1").state) == (0, "queued"), process.stderr
        await client.request_changes("T-1", [OperatorComment("Keep it short.")])
        environment.commit_files({"other.txt": "Upstream.\n"})
        await client.retry_task("T-1")  # Merges the new commit.
        task = await client.advance_task("T-1")

        assert (get_reason_code(task), client.queries.get_task_details("T-1")["rounds"]) == (
            "approval_required",
            0,
        )
        brief = scripted_project.list_briefs("build")[1]
        assert "`calc.py:2`:\n\n```\n    return a + b\n```\n\n> Explain this." in brief
        assert "> Keep it short." in brief and "+By hand." in brief.partition("manual edits")[2]
        assert "Explain this." in scripted_project.list_briefs("review")[1]
        diff_lines = (await client.queries.get_task_diff("T-1", since_review=True)).splitlines()
        assert [line for line in diff_lines if line[0] in "+-"] == [
            "--- a/calc.py",
            "+++ b/calc.py",
            "+# Sum.",
        ]


async def test_question_waits_across_restart_and_resumes_with_answer(scripted_project):
    scripted_project.script_station(
        "build", {**build_question_step("Accept floats?"), "write": {"a": ""}}, FIX
    )
    task = await scripted_project.run_new_task(route="quick")
    assert (task.state, get_reason_code(task)) == ("waiting", "answer_required")
    assert scripted_project.list_briefs("review") == []

    async with scripted_project.create_client(approve=["ship"]) as client:
        with pytest.raises(RefusedError, match="Accept floats"):
            await client.ship_task("T-1")
        assert (await client.advance_task("T-1")).state == "waiting"
        [question] = client.queries.list_open_questions()
        await client.submit_answer(Answer(question.id, text="Only integers."))
        task = await client.advance_task("T-1")
        assert (task.state, client.queries.get_task_details("T-1")["rounds"]) == ("shipped", 0)
    first_brief, second_brief = scripted_project.list_briefs("build")
    assert "needs_input" in first_brief and "Only integers." in second_brief
    assert [file.path for file in task.files] == ["a", "calc.py"]


async def test_model_cannot_restart_stuck_task_or_answer_gate(scripted_project):
    scripted_project.script_station("build", {}, FIX)
    async with scripted_project.create_client() as client:
        assert (await create_and_advance_task(client, SPEC)).state == "stuck"
        comments = [OperatorComment("Try again.")]
        for call in (
            lambda: client.call_station("build", "Try again.", "T-1"),
            lambda: client.continue_task("T-1"),
            lambda: client.request_changes("T-1", comments, is_from_model=True),
        ):
            with pytest.raises(RefusedError, match="Only the operator"):
                await call()
            assert client.queries.get_task("T-1").state == "stuck"

        await client.request_changes("T-1", comments)
        assert get_reason_code(await client.advance_task("T-1")) == "approval_required"
        with pytest.raises(RefusedError, match="unanswered question"):
            await client.answer_station_question("T-1", "yes")


@pytest.mark.parametrize(
    "reply",
    [
        "Fix add\n\nWhy.",
        "```text\nFix add\n\nWhy.\n```",
        "Here is the commit message: Fix add\n\nWhy.",
        "Sure! Here's a suitable commit message for it:\n\n```\nFix add\n\nWhy.\n```\n\nAnything else?",
        "**Commit message**\n\nFix add\n\nWhy.",
    ],
)
def test_preamble_and_fence_are_removed_from_message(reply):
    assert split_station_reply(reply) == ("Fix add\n\nWhy.", "")


@pytest.mark.parametrize(
    "message", ["Commit message parser: accept tabs", "Show the commit message: all of it"]
)
def test_subject_about_commit_messages_is_preserved(message):
    assert split_station_reply(message) == (message, "")


@pytest.mark.parametrize(
    "path",
    [
        "PULL_REQUEST_TEMPLATE.md",
        ".github/pull_request_template.md",
        ".gitlab/merge_request_templates/Default.md",
    ],
)
def test_pull_request_template_is_found(environment, path):
    repository = Repository(environment.repo, environment.root / "data")
    environment.commit_files({"docs/guide.md": "Guide."})
    assert read_pull_request_template(repository, "HEAD") == ""
    environment.commit_files({path: "---\nname: Default\n---\n## Why\n"})
    assert read_pull_request_template(repository, "HEAD") == "## Why"


def test_small_model_is_default_only_for_unconfigured_delivery_station():
    def resolve_station(**settings):
        return apply_small_model(Station.model_validate({"role": "deliver", "backend": "claude", **settings}))

    assert resolve_station().model == "haiku"
    assert resolve_station(model="opus").model == "opus"
    assert resolve_station(role="judge").model is None
    assert resolve_station(backend="codex").options.effort == "low"
