"""Action tasks: `run`, `ask`, `http`, `prompt` and `mcp`."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from crucible.domain.events import Answer
from crucible.engine.steps.action_requests import MAX_RESPONSE_BYTES
from tests.engine.queue.queue_harness import build_blocking_command
from tests.providers.loopback import serve_http
from tests.supervisor.conversation_harness import configure_mock_models
from tests.support.agent_clis import AGENT_BIN_DIRECTORY
from tests.support.modelserver import build_scripted_policy
from tests.support.scripted_project import get_reason_code, wait_until

SHELL_METACHARACTERS = """$(touch pwned) "; `touch pwned` & {{first}} $HOME/é"""


@pytest.fixture
def echo_server():
    """Start a server that echoes each request. The request path selects a failure mode."""

    class Handler(BaseHTTPRequestHandler):
        requests, release = [], threading.Event()

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            self.requests.append({"path": self.path, "key": self.headers["Authorization"], "body": body})
            if self.path == "/slow":
                self.release.wait()
            reply = json.dumps(self.requests[-1]).encode() * (100_000 if self.path == "/huge" else 1)
            self.send_response({"/broken": 503, "/moved": 302}.get(self.path, 200))
            if self.path == "/moved":
                self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def handle(self):
            try:
                super().handle()
            except ConnectionError:
                self.close_connection = True

        def log_message(self, *_):
            pass

    with serve_http(Handler) as Handler.url:
        yield Handler
        Handler.release.set()


async def answer_question(queue_harness, task_id, text):
    async with queue_harness.create_client() as client:
        assert await client.submit_answer(
            Answer(client.queries.list_open_questions(task_id)[0].id, text=text)
        )


async def interrupt_queue_when(queue_harness, condition):
    queue_run = asyncio.create_task(queue_harness.run_queue())
    await wait_until(condition)
    queue_run.cancel()
    await asyncio.wait([queue_run])


async def test_command_receives_results_as_data_and_its_change_is_checked(queue_harness, environment):
    environment.configure(checks={"lint": "! grep -q bad *.txt"}, limits={"rounds": 0})
    queue_harness.add_tasks(
        **{"the-name": {"ask": "Name?"}},
        write={"run": 'printf %s "$CRUCIBLE_RESULT_THE_NAME" > name.txt', "depends_on": ["the-name"]},
        read={"run": 'cat "$CRUCIBLE_RESULTS"', "depends_on": ["the-name"]},
        break_lint={"run": "echo bad > invalid.txt"},
    )
    await queue_harness.run_queue()
    await answer_question(queue_harness, "the-name", SHELL_METACHARACTERS)
    await queue_harness.run_queue()

    assert queue_harness.get_task_states() == {
        "the-name": "done",
        "write": "shipped",
        "read": "done",
        "break_lint": "stuck",
    }
    assert (environment.repo / "name.txt").read_text() == SHELL_METACHARACTERS
    assert json.loads(queue_harness.get_task("read").result) == {"the-name": SHELL_METACHARACTERS}
    assert environment.run_git("ls-files").split() == ["README.md", "name.txt"]


async def test_failed_command_is_retried_on_clean_updated_base(queue_harness, environment):
    queue_harness.add_tasks(job={"run": "echo line >> log.txt; test -e ready.txt"})
    assert await queue_harness.run_queue() == 1
    environment.commit_files({"ready.txt": ""})
    async with queue_harness.create_client() as client:
        await client.retry_task("job")

    assert await queue_harness.run_queue() == 0
    assert (environment.repo / "log.txt").read_text() == "line\n"


@pytest.mark.parametrize(("choice", "expected_run_count"), [("again", 2), ("Done.", 1), (None, 2)])
async def test_interrupted_command_is_repeated_only_with_confirmation(
    queue_harness, choice, expected_run_count
):
    queue_harness.add_tasks(deploy={"run": build_blocking_command("deploy")})
    await interrupt_queue_when(queue_harness, lambda: queue_harness.has_started("deploy"))
    queue_harness.unblock_command("deploy")

    assert await queue_harness.run_queue(yolo=True) == 3
    assert get_reason_code(queue_harness.get_task("deploy")) == "answer_required"
    assert "may have taken effect" in queue_harness.get_task("deploy").reason
    await answer_question(queue_harness, "deploy", "perhaps")
    assert await queue_harness.run_queue() == 3
    if choice:
        await answer_question(queue_harness, "deploy", choice)
    else:
        async with queue_harness.create_client() as client:
            await client.retry_task("deploy")
    assert await queue_harness.run_queue() == 0
    assert len((queue_harness.notes_directory / "deploy.started").read_text()) == expected_run_count


async def test_get_is_resent_after_kill_and_post_is_not(queue_harness, echo_server):
    queue_harness.add_tasks(
        get={"http": {"url": f"{echo_server.url}/slow"}},
        post={"http": {"url": f"{echo_server.url}/slow", "method": "post"}},
    )
    process = queue_harness.start_cli_process("work")
    await wait_until(lambda: len(echo_server.requests) == 2)
    process.kill()
    process.wait()
    echo_server.release.set()

    assert await queue_harness.run_queue() == 3
    assert (queue_harness.get_task_states(), len(echo_server.requests)) == (
        {"get": "done", "post": "waiting"},
        3,
    )


async def test_request_interpolates_results_and_never_stores_api_key(queue_harness, environment, echo_server):
    http_spec = {
        "url": f"{echo_server.url}/hook?q={{{{first}}}}",
        "method": "POST",
        "headers": {"Authorization": "Bearer $HOOK_KEY"},
        "body": {"text": "Output: {{ first }}", "price": "$5", "other": "{{unknown}}"},
    }
    queue_harness.add_tasks(first={"ask": "What?"}, hook={"http": http_spec, "depends_on": ["first"]})
    await queue_harness.run_queue()
    await answer_question(queue_harness, "first", SHELL_METACHARACTERS)
    assert await queue_harness.run_queue() == 3
    assert "$HOOK_KEY, which is not set" in queue_harness.get_task("hook").reason

    environment.env["HOOK_KEY"] = "hook-secret-0123"
    async with queue_harness.create_client() as client:
        await client.retry_task("hook")
    assert await queue_harness.run_queue() == 0
    [request] = echo_server.requests
    assert json.loads(request["body"]) == {
        "text": f"Output: {SHELL_METACHARACTERS}",
        "price": "$5",
        "other": "{{unknown}}",
    }
    assert request["key"] == "Bearer hook-secret-0123" and request["path"].startswith(
        "/hook?q=%24%28touch%20pwned"
    )
    assert "Bearer [redacted]" in queue_harness.get_task("hook").result
    files = (path for path in environment.data_dir.rglob("*") if path.is_file())
    assert not [path for path in files if b"hook-secret" in path.read_bytes()]


async def test_key_from_command_substitution_in_url_is_redacted(queue_harness, echo_server):
    (queue_harness.notes_directory / "key").write_text("kept-in-a-vault-0123")
    queue_harness.add_tasks(hook={"http": {"url": f"{echo_server.url}/hook?key=$(cat $NOTES/key)"}})
    assert await queue_harness.run_queue() == 0
    assert echo_server.requests[0]["path"] == "/hook?key=kept-in-a-vault-0123"
    assert "/hook?key=[redacted]" in queue_harness.get_task("hook").result


async def test_error_status_and_redirect_fail_and_large_response_is_truncated(queue_harness, echo_server):
    queue_harness.add_tasks(
        **{name: {"http": {"url": f"{echo_server.url}/{name}"}} for name in ("broken", "moved", "huge")}
    )
    assert await queue_harness.run_queue() == 1

    assert "answered 503 Service Unavailable" in queue_harness.get_task("broken").reason
    assert "answered 302 Found: /elsewhere" in queue_harness.get_task("moved").reason
    assert len(echo_server.requests) == 3
    assert queue_harness.get_task("huge").result.endswith(f"[cut at {MAX_RESPONSE_BYTES:,} bytes]")


async def test_prompt_enforces_schema_and_budget(queue_harness, environment, server):
    configure_mock_models(environment, server)
    schema = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}
    server.policy = build_scripted_policy('{"size": "big"}', '{"size": 3}', "no", "still no")
    queue_harness.add_tasks(
        count={"run": "echo 3 files"},
        size={"prompt": "How big?", "schema": schema, "depends_on": ["count"]},
        again={"prompt": "And now?", "schema": schema, "depends_on": ["size"]},
    )
    assert await queue_harness.run_queue(budget=0.3) == 3
    assert "3 files" in server.requests[0].user_text
    assert (queue_harness.get_task("size").result, queue_harness.get_task("again").state) == (
        '{"size": 3}',
        "queued",
    )

    assert await queue_harness.run_queue() == 1
    assert "failed schema validation" in queue_harness.get_task("again").reason
    assert queue_harness.invoke_cli_json("status")["cost"]["total"] == pytest.approx(0.8)


async def test_mcp_tool_receives_dependency_results(queue_harness, environment):
    environment.configure(
        mcp={"all": {"command": str(AGENT_BIN_DIRECTORY / "mcp-server-everything"), "timeout": 120}}
    )
    echo = {"server": "all", "tool": "echo", "arguments": {"message": "{{first}}!"}}
    queue_harness.add_tasks(
        first={"run": "echo hello"},
        echo={"mcp": echo, "depends_on": ["first"]},
        wrong={"mcp": {**echo, "tool": "no-such-tool"}},
    )
    assert await queue_harness.run_queue() == 1
    assert queue_harness.get_task("echo").result == "Echo: hello!"
    assert "no-such-tool failed" in queue_harness.get_task("wrong").reason


async def test_repeatable_command_reruns_without_confirmation_and_slow_command_times_out(
    queue_harness, environment
):
    environment.configure(sandbox={"writable": [str(queue_harness.notes_directory)]})
    queue_harness.add_tasks(
        first={"run": "echo 7"},
        tidy={
            "run": f'cat "$CRUCIBLE_RESULTS" >> out.txt; {build_blocking_command("tidy")}',
            "repeatable": True,
            "depends_on": ["first"],
        },
    )
    await interrupt_queue_when(queue_harness, lambda: queue_harness.has_started("tidy"))
    queue_harness.unblock_command("tidy")
    queue_harness.add_tasks(slow={"run": "sleep 600", "timeout": 0.1})

    assert await queue_harness.run_queue() == 1
    assert (environment.repo / "out.txt").read_text() == '{"first": "7"}'
    assert "timed out after 0.1s" in queue_harness.get_task("slow").reason
