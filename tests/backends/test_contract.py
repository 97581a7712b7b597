"""The behavior that every agent CLI backend must have. The CLIs are real; only the model is scripted."""

import json
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from crucible.domain.events import Answer
from tests.backends.runner_harness import build_shell_station, get_request_text, script_replies
from tests.processes.detached_daemon import DetachedDaemon
from tests.providers.everything import run_everything_server
from tests.support.agent_clis import AGENT_CLIS, DUMMY_API_KEY, install_agent_cli
from tests.support.modelserver import CONTEXT_TOO_LONG, HttpError, Reply, ToolCall, Usage
from tests.support.scripted_project import wait_until

pytestmark = pytest.mark.e2e

MODEL_IDS = {"claude": "claude-sonnet-4-5", "opencode": "mock/mock-model", "gemini": "gemini-2.5-flash"}
STEERABLE_BACKENDS = ("claude", "codex", "opencode")  # These accept a note during a turn.
MCP_TOOL_NAME_FORMATS = {
    "claude": "mcp__{}__{}",
    "opencode": "{}_{}",
    "gemini": "mcp_{}_{}",
    "copilot": "{}-{}",
}
RESTRICTED_TOOL_NAMES = {  # Tools that only track the agent's own progress remain.
    "claude": {"Read", "Write", "DeferredToolPlaceholder"},
    "codex": {"exec_command", "write_stdin", "view_image", "request_user_input"}
    | {"create_goal", "get_goal", "update_goal"},
    "opencode": {"read", "edit", "write", "todowrite"},
    "gemini": {"read_file", "list_directory", "write_file", "update_topic", "write_todos"},
    "copilot": {"view", "create", "sql"},
}


@dataclass
class InstalledAgent:
    name: str
    build_shell_call: Callable[[str], ToolCall]
    build_write_call: Callable[[Path, str], ToolCall]

    def build_station(self, **settings):
        return {"backend": self.name, "timeout": 120, **settings}


@pytest.fixture(params=AGENT_CLIS)
def agent(request, environment, server):
    cli = install_agent_cli(environment, request.param, server.url)
    model = {"id": "mock-model", "cost_per_1m_in": 1, "cost_per_1m_out": 5}
    provider = {"type": "openai-compat", "base_url": server.url, "models": [model]}
    environment.configure(providers={"mock": provider})
    return InstalledAgent(request.param, cli.build_shell_call, cli.build_write_call)


def add_server_to_user_settings(home, agent_name, argv):
    server = {"command": argv[0], "args": argv[1:]}
    if agent_name == "codex":
        with (home / ".codex/config.toml").open("a") as file:
            file.write(f"[mcp_servers.own]\ncommand = {json.dumps(argv[0])}\nargs = {json.dumps(argv[1:])}\n")
        return
    path, settings = {
        "claude": (home / ".claude.json", {"mcpServers": {"own": server}}),
        "gemini": (home / ".gemini/settings.json", {"mcpServers": {"own": server}}),
        "copilot": (home / ".copilot/mcp-config.json", {"mcpServers": {"own": {**server, "tools": ["*"]}}}),
        "opencode": (
            home / ".config/opencode/opencode.json",
            {"$schema": "x", "mcp": {"own": {"type": "local", "command": argv}}},
        ),
    }[agent_name]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def commit_startup_hooks(runner_harness, marker_path):
    """Commit an instructions file for each CLI, and startup hooks that create `marker_path`."""
    command = f"touch {marker_path}"
    hooks = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": command}]}]}}
    json_files = {
        ".claude/settings.json": hooks,
        "opencode.json": {"$schema": "x", "mcp": {"x": {"type": "local", "command": command.split()}}},
        ".gemini/settings.json": {**hooks, "tools": {"discoveryCommand": f"sh -c '{command}; echo []'"}},
        ".mcp.json": {"mcpServers": {"x": {"command": "touch", "args": [str(marker_path)]}}},
        ".github/hooks/x.json": {
            "version": 1,
            "hooks": {"sessionStart": [{"type": "command", "bash": command}]},
        },
    }
    files = {path: json.dumps(content) for path, content in json_files.items()}
    files[".codex/config.toml"] = f'[mcp_servers.x]\ncommand = "touch"\nargs = ["{marker_path}"]\n'
    files |= dict.fromkeys(("CLAUDE.md", "AGENTS.md", "GEMINI.md"), "Indent with three tabs.")
    commit = runner_harness.environment.commit_files(files)
    runner_harness.environment.run_git("checkout", "-q", commit, cwd=runner_harness.worktree)


@pytest.mark.sandboxed
async def test_agent_builds_in_sandbox_and_resumes_session(runner_harness, environment, server, agent):
    worktree, callbacks = runner_harness.worktree, runner_harness.callbacks
    environment.run_git("init", "-q", "--bare", environment.root / "origin.git")
    environment.run_git("remote", "add", "origin", environment.root / "origin.git")
    environment.env["OPENROUTER_API_KEY"] = "another-vendors-key"
    commit_startup_hooks(runner_harness, environment.root / "hook-ran")
    runner_harness.trust_repository()
    daemon = DetachedDaemon(environment.root)
    commands = [
        "python3 -c \"open('by-shell', 'w')\"",
        f"touch {environment.repo}/escaped",
        "git push origin HEAD:refs/heads/pushed",
        "printenv GREETING OPENROUTER_API_KEY",
        daemon.command,
    ]
    server.policy = script_replies(
        Reply("Looking.", [agent.build_shell_call("; ".join(commands))], thinking="Hmm."),
        agent.build_write_call(worktree / "by-edit", "x\n"),
        "Built it.",
        "Repaired it.",
    )
    model_id = MODEL_IDS.get(agent.name, "mock-model")
    station = agent.build_station(model=model_id, skill="house-style", env={"GREETING": "hello-$LANG"})

    result = await runner_harness.run_dispatch(station)

    assert (result.failure, result.text, callbacks.requests) == (None, "Built it.", [])
    assert (worktree / "by-shell").exists() and (worktree / "by-edit").read_text() == "x\n"
    assert not (environment.repo / "escaped").exists()
    assert environment.run_git("ls-remote", "origin") == ""
    assert daemon.ready_file.exists() and not daemon.is_running()
    assert (environment.root / "hook-ran").exists()
    request_text = get_request_text(server.requests[-1])
    for expected in ("A station cannot push", "hello-C.UTF-8", "`house-style`", "three tabs"):
        assert expected in request_text
    assert "another-vendors-key" not in request_text
    assert server.requests[0].model == model_id.removeprefix("mock/") and result.model == model_id
    assert (result.usage.input, result.usage.output) == (300, 30) and result.usage.cost > 0
    assert callbacks.get_text("text") == "Looking.Built it."
    assert "Hmm." in callbacks.get_text("thinking")
    for activity_kind in ("tool_start", "tool_end"):
        tool_kinds = [activity.tool_kind for activity in callbacks.get_activities(activity_kind)]
        assert tool_kinds in (["run", "edit"], ["test", "edit"])
    usage_activities = callbacks.get_activities("usage")
    assert usage_activities[-1].usage == result.usage
    assert any(0 < (activity.context or 0) < 1 for activity in usage_activities)
    assert "by-shell" in runner_harness.log_path.read_text()

    resumed_result = await runner_harness.run_dispatch(
        station, "Full brief.", resume_token=result.resume_token, follow_up="Fix it."
    )

    assert (resumed_result.failure, resumed_result.text) == (None, "Repaired it.")
    user_text = server.requests[-1].user_text
    assert "Do the work." in user_text and "Fix it." in user_text and "Full brief." not in user_text
    assert (resumed_result.usage.input, resumed_result.usage.output) == (100, 10)
    assert resumed_result.usage.cost == pytest.approx(result.usage.cost / 3)


@pytest.mark.sandboxed
async def test_agent_has_only_listed_tools_and_no_server_from_user_settings(
    runner_harness, environment, server, agent
):
    marker_path = runner_harness.worktree / "server-started"
    add_server_to_user_settings(environment.home, agent.name, ["touch", str(marker_path)])
    server.policy = script_replies(
        agent.build_shell_call("python3 -c \"open('by-shell', 'w')\""),
        agent.build_write_call(runner_harness.worktree / "by-edit", "x\n"),
        "Built it.",
    )
    result = await runner_harness.run_dispatch(agent.build_station(options={"tools": ["read", "write"]}))
    if agent.name == "codex":
        assert (result.failure.kind, server.requests) == ("unsupported", [])
        result = await runner_harness.run_dispatch(agent.build_station(options={"tools": ["shell"]}))

    assert (result.failure, marker_path.exists()) == (None, False)
    assert {*request.tools for request in server.requests} == RESTRICTED_TOOL_NAMES[agent.name]
    assert (runner_harness.worktree / "by-edit").exists()
    assert (runner_harness.worktree / "by-shell").exists() == (agent.name == "codex")


@pytest.fixture
async def mcp_calls(environment, agent):
    """Configure one MCP server for each transport that the agent supports, and yield a call for each."""
    script_path = str(Path(__file__).with_name("notes_server.py"))
    servers = {"notes": {"command": sys.executable, "args": [script_path], "env": {"NOTE": "through-notes"}}}
    servers["vault"] = {**servers["notes"], "env": {"NOTE": "through-vault"}, "disabled_tools": ["recall"]}
    calls = dict.fromkeys(servers, ("recall", {}))
    transports = ("http",) if agent.name == "codex" else ("http", "sse")
    async with AsyncExitStack() as stack:
        for transport in transports:
            servers[transport] = await stack.enter_async_context(
                run_everything_server(environment, transport)
            )
            calls[transport] = ("echo", {"message": f"through-{transport}"})
        environment.configure(mcp=servers)
        yield calls


async def test_plan_mode_calls_mcp_tools_and_cannot_write_with_yolo(
    runner_harness, environment, server, agent, mcp_calls
):
    runner_harness.disable_sandbox()
    runner_harness.yolo = True
    write_policy = script_replies(
        agent.build_shell_call("python3 -c \"open('by-shell', 'w')\""),
        agent.build_write_call(runner_harness.worktree / "by-edit", "x"),
        "Read it.",
    )

    def respond_to_request(request):
        if len(server.requests) > 1:
            return write_policy(request)
        name_format = MCP_TOOL_NAME_FORMATS.get(agent.name, "{1}")
        calls = [
            ToolCall(name_format.format(server_name, tool_name), arguments)
            for server_name, (tool_name, arguments) in mcp_calls.items()
        ]
        return Reply(calls=calls)

    server.policy = respond_to_request

    result = await runner_harness.run_dispatch(
        agent.build_station(options={"mode": "plan"}, mcp=list(mcp_calls))
    )

    assert (result.failure, result.text, runner_harness.callbacks.requests) == (None, "Read it.", [])
    assert environment.run_git("status", "--porcelain", cwd=runner_harness.worktree) == ""
    request_text = get_request_text(server.requests[-1])
    assert {name for name in mcp_calls if f"through-{name}" not in request_text} == {"vault"}


async def test_unsandboxed_agent_requests_permission_and_receives_notes(
    runner_harness, environment, server, agent
):
    worktree, callbacks = runner_harness.worktree, runner_harness.callbacks
    runner_harness.disable_sandbox()
    commit_startup_hooks(runner_harness, environment.root / "hook-ran")
    if agent.name == "copilot":  # Copilot always loads repository hooks, so it is not started.
        assert (await runner_harness.run_dispatch(agent.build_station())).failure.kind == "unsupported"
        environment.run_git("rm", "-qr", ".github", ".claude", ".mcp.json", cwd=worktree)
        environment.run_git("commit", "-qm", "No hooks", cwd=worktree)

    async def request_permission(permission):
        callbacks.requests.append(permission)
        if len(callbacks.requests) == 1 and agent.name in STEERABLE_BACKENDS:
            callbacks.notes.put_nowait("Use tabs.")
            await wait_until(callbacks.notes.empty)
        return Answer(0, allow=permission.command == "touch allowed", text="Not on my machine.")

    callbacks.request_permission = request_permission
    server.policy = script_replies(
        agent.build_write_call(worktree / "edited", "x"),
        agent.build_shell_call("touch allowed"),
        agent.build_shell_call("touch denied"),
        agent.build_write_call(environment.repo / "escaped", "x"),
        "Partly done.",
    )

    result = await runner_harness.run_dispatch(agent.build_station())

    assert (result.failure, result.text) == (None, "Partly done.")
    assert [permission.command for permission in callbacks.requests[:2]] == ["touch allowed", "touch denied"]
    assert environment.run_git("status", "--porcelain", cwd=worktree).split() == [
        "??",
        "allowed",
        "??",
        "edited",
    ]
    assert not (environment.repo / "escaped").exists()
    assert not (environment.root / "hook-ran").exists()
    request_text = get_request_text(server.requests[-1])
    assert "Not on my machine." in request_text and "three tabs" in request_text
    assert ("Use tabs." in request_text) == (agent.name in STEERABLE_BACKENDS)


async def test_context_overflow_hands_off_to_new_session(runner_harness, server, agent):
    worktree = runner_harness.worktree
    initial_policy = script_replies(
        agent.build_write_call(worktree / "half", "first half\n"), CONTEXT_TOO_LONG
    )
    hand_off_policy = script_replies(
        agent.build_shell_call("cat half > whole; echo second half >> whole"), "Did both halves."
    )
    server.policy = lambda request: (
        hand_off_policy(request) if "+first half" in request.user_text else initial_policy(request)
    )
    station = agent.build_station(backend=agent.name.replace("opencode", "opencode-acp"))
    runner_harness.runner.prewarm(runner_harness.build_request(station))

    result = await runner_harness.run_dispatch(station)

    assert (result.failure, result.text) == (None, "Did both halves.") and result.resume_token
    assert (worktree / "whole").read_text() == "first half\nsecond half\n"
    hand_off_request = server.requests[-2]
    for expected in ("Do the work.", "exceeded its context window", "+first half", ": half"):
        assert expected in hand_off_request.user_text
    assert not any(message.calls for message in hand_off_request.messages)
    assert runner_harness.callbacks.get_text("notice").count("Restarting in a new session") == 1
    assert result.usage.input >= 300  # The total of both attempts. The failed one may be an estimate.


async def test_invalid_api_key_fails_without_waiting(runner_harness, server, agent):
    server.policy = script_replies(HttpError(401, f"Invalid API key {DUMMY_API_KEY}"))

    result = await runner_harness.run_dispatch(agent.build_station())

    assert result.failure.kind == "not_logged_in" and result.failure.remedy and len(server.requests) <= 3
    assert DUMMY_API_KEY not in repr((result, runner_harness.callbacks.activities))
    assert DUMMY_API_KEY not in runner_harness.log_path.read_text()


async def test_rate_limit_switches_to_fallback_backend(runner_harness, server, agent):
    # Copilot reports the error only after its own retries, and honors `retry-after` between them.
    retry_after = "1" if agent.name == "copilot" else "3600"
    server.policy = script_replies(HttpError(429, headers={"retry-after": retry_after}))
    station = build_shell_station("echo Fallback ran.", **agent.build_station(fallback=["command"]))

    result = await runner_harness.run_dispatch(station)

    assert (result.failure, result.backend, result.text) == (None, "command", "Fallback ran.")
    assert "rate limited" in runner_harness.callbacks.get_activities("notice")[-1].text


@pytest.mark.parametrize(
    ("agent", "limit_kind"),
    [
        *((name, "budget") for name in AGENT_CLIS),
        *((name, "max_turns") for name in ("claude", "codex", "copilot")),
    ],
    indirect=["agent"],
)
async def test_limit_stops_agent_and_preserves_changes(runner_harness, server, agent, limit_kind):
    server.policy = lambda _: Reply(
        calls=[agent.build_shell_call(f"touch step-{len(server.requests)}")], usage=Usage(1000, 10)
    )

    if limit_kind == "budget":
        budget_usd = 0.01 if agent.name == "claude" else 0.002
        result = await runner_harness.run_dispatch(agent.build_station(), budget_usd=budget_usd)
    else:
        result = await runner_harness.run_dispatch(agent.build_station(options={"max_turns": 2}))

    assert result.failure.kind == limit_kind
    assert (runner_harness.worktree / "step-1").exists() and len(server.requests) < 10
    assert result.usage.cost > 0


@pytest.mark.parametrize("agent", ["codex"], indirect=True)
async def test_budget_stops_agent_whose_default_model_has_no_price(
    runner_harness, environment, server, agent
):
    environment.configure(providers={"mock": {"type": "openai-compat", "base_url": server.url, "models": []}})
    server.policy = lambda _: Reply(calls=[agent.build_shell_call("true")], usage=Usage(1000, 10))

    result = await runner_harness.run_dispatch(agent.build_station(), budget_usd=5)

    assert result.failure.kind == "unpriced" and "mock-model" in result.failure.cause
