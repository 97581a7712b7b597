"""End-to-end tasks that run on real agent CLIs."""

import asyncio
import signal
import subprocess
import threading

import pytest

from crucible.config.task_spec import TaskSpec
from tests.backends.runner_harness import script_replies
from tests.processes.detached_daemon import DetachedDaemon
from tests.support.agent_clis import install_agent_cli
from tests.support.isolated_environment import CRUCIBLE
from tests.support.modelserver import CONTEXT_TOO_LONG, HttpError, Reply, Usage
from tests.support.scripted_project import FIX, FIXED, create_and_advance_task, format_verdict, wait_until


def assign_backends(scripted_project, **backends):
    scripted_project.stations |= {station: {"backend": backend} for station, backend in backends.items()}
    scripted_project.environment.configure(stations=scripted_project.stations)


@pytest.mark.sandboxed
async def test_codex_builds_claude_reviews_and_opencode_verifies(scripted_project, environment, server):
    codex, claude, opencode = (
        install_agent_cli(environment, name, server.url) for name in ("codex", "claude", "opencode")
    )
    assign_backends(scripted_project, build="codex", review="claude", verify="opencode")
    policies_by_api = {
        "responses": script_replies(codex.build_shell_call("sed -i 's/a - b/a + b/' calc.py"), "Fixed add."),
        "anthropic": script_replies(claude.build_shell_call("cat calc.py"), format_verdict()),
        "chat": script_replies(
            opencode.build_shell_call("python3 -Bc 'import calc; print(calc.add(40, 2))'"), format_verdict()
        ),
    }
    server.policy = lambda request: policies_by_api[request.api](request)

    task = await scripted_project.run_new_task()

    assert task.state == "shipped", task.reason
    assert (environment.repo / "calc.py").read_text() == FIXED
    tool_outputs_by_api = {
        request.api: request.tool_results[0].text for request in server.requests if request.tool_results
    }
    assert "a + b" in tool_outputs_by_api["anthropic"] and "42" in tool_outputs_by_api["chat"]


@pytest.mark.parametrize("is_sandboxed", [True, False])
async def test_killing_crucible_terminates_all_agent_descendants(
    scripted_project, environment, server, is_sandboxed
):
    claude, daemon = install_agent_cli(environment, "claude", server.url), DetachedDaemon(environment.root)
    environment.configure(sandbox={"enabled": is_sandboxed})
    assign_backends(scripted_project, build="claude")
    server.policy = script_replies(claude.build_shell_call(f"{daemon.command}; sleep 300"))
    environment.run_crucible("task", "add", "Fix add.")

    with subprocess.Popen(
        [*CRUCIBLE, "work", "--yolo"], cwd=environment.repo, stdin=subprocess.DEVNULL
    ) as process:
        await wait_until(lambda: daemon.ready_file.exists() or process.poll() is not None)
        process.kill()

    assert process.returncode == -signal.SIGKILL
    await wait_until(lambda: not daemon.is_running())


@pytest.mark.sandboxed
async def test_task_ships_after_context_overflow_in_build(scripted_project, environment, server):
    claude = install_agent_cli(environment, "claude", server.url)
    assign_backends(scripted_project, build="claude")
    initial_policy = script_replies(
        claude.build_shell_call("sed -i 's/a - b/a + b/' calc.py"), CONTEXT_TOO_LONG
    )
    hand_off_policy = script_replies(claude.build_shell_call("echo two >> notes.txt"), "Fixed add.")
    server.policy = lambda request: (
        hand_off_policy if "+    return a + b" in request.user_text else initial_policy
    )(request)

    task = await scripted_project.run_new_task()

    assert task.state == "shipped", task.reason
    assert [(environment.repo / name).read_text() for name in ("calc.py", "notes.txt")] == [
        FIXED,
        "one\ntwo\n",
    ]


async def test_exhausted_credit_stops_task_without_retry(scripted_project, environment, server):
    install_agent_cli(environment, "claude", server.url)
    assign_backends(scripted_project, build="claude")
    server.policy = script_replies(
        HttpError(400, "Your credit balance is too low to access the Anthropic API.")
    )

    task = await scripted_project.run_new_task()

    assert task.state in ("waiting", "stuck") and "no credit" in task.reason
    assert len(server.requests) == 1


async def test_rate_limit_notice_is_not_treated_as_successful_build(scripted_project):
    scripted_project.script_station("build", {**FIX, "say": "Claude AI usage limit reached|4102488000"})

    task = await scripted_project.run_new_task()

    assert task.state in ("waiting", "stuck") and "rate limited until" in task.reason
    assert scripted_project.list_commit_subjects() == ["Start"]


@pytest.mark.parametrize("is_sandboxed", [True, False])
@pytest.mark.sandboxed
async def test_write_to_checkout_is_blocked_or_reported(scripted_project, environment, store, is_sandboxed):
    environment.configure(
        sandbox={"enabled": is_sandboxed, "writable": [str(scripted_project.script_directory)]}
    )
    environment.write_files({"notes.txt": "the operator's edit\n"})
    scripted_project.script_station(
        "build", {**FIX, "sh": f"echo unexpected > {environment.repo}/unexpected.txt || true"}
    )

    task = await scripted_project.run_new_task()

    assert (environment.repo / "notes.txt").read_text() == "the operator's edit\n"
    assert (environment.repo / "unexpected.txt").exists() == (not is_sandboxed)
    assert ("unexpected.txt" in environment.run_crucible("task", "log", task.id).stdout) == (not is_sandboxed)


@pytest.mark.sandboxed
async def test_task_budget_stops_running_agent_and_preserves_changes(scripted_project, environment, server):
    claude = install_agent_cli(environment, "claude", server.url)
    assign_backends(scripted_project, build="claude")
    environment.configure(limits={"task_usd": 0.5})
    server.policy = lambda _: Reply(
        calls=[claude.build_shell_call(f"echo x > step-{len(server.requests)}")], usage=Usage(50_000, 10)
    )

    async with scripted_project.create_client() as client:
        task = await create_and_advance_task(client, TaskSpec(goal="Fix add."))

    assert task.state in ("waiting", "stuck") and "budget" in task.reason.lower()
    assert len(server.requests) < 10
    assert "step-1" in environment.run_crucible("task", "diff", task.id).stdout


@pytest.mark.sandboxed
async def test_concurrent_agents_share_session_budget(scripted_project, environment, server):
    claude, request_barrier = install_agent_cli(environment, "claude", server.url), threading.Barrier(2)
    assign_backends(scripted_project, build="claude")
    wait_call = claude.build_shell_call(
        f"until [ -e {scripted_project.script_directory}/counted ]; do sleep 0.02; done"
    )

    def respond_to_request(request):
        if request.tool_results:
            return Reply("Never sent.", delay=600)
        request_barrier.wait(120)
        return Reply(calls=[wait_call], usage=Usage(150_000, 10))  # More than half of the budget.

    server.policy = respond_to_request

    async with scripted_project.create_client(budget=1) as client:
        pending_results = asyncio.gather(
            *(create_and_advance_task(client, TaskSpec(goal=goal)) for goal in "AB")
        )
        await wait_until(lambda: client.is_budget_exhausted)
        (scripted_project.script_directory / "counted").touch()
        tasks = await pending_results

    assert [task.status_reason.code for task in tasks] == ["budget_exhausted"] * 2
