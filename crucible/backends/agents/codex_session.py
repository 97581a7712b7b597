"""The client for Codex's app-server protocol. `codex exec` lacks prompts, steering and per-call usage."""

import json
import re
import shlex
import uuid
from contextlib import suppress
from pathlib import Path

from crucible import __version__
from crucible.backends.agents.codex_sandbox import select_turn_policies
from crucible.backends.agents.jsonl_transport import JsonLinesTransport
from crucible.backends.agents.mcp_config import list_disabled_tools
from crucible.backends.attempt import AgentToolCall, DispatchAttempt
from crucible.backends.failure_classifier import AttemptError, classify_error
from crucible.backends.repository_trust import can_load_settings, find_instructions_file
from crucible.config.providers import McpServer
from crucible.domain.events import Activity
from crucible.domain.usage import Usage
from crucible.processes import ChildProcess
from crucible.processes.jsonrpc import METHOD_NOT_FOUND, JsonRpcPeer
from crucible.utils.json import Json

_MAX_CLI_RETRIES = 12  # Without a connection, Codex retries indefinitely.
_NON_RETRYABLE_KINDS = ("not_logged_in", "no_credit", "rate_limit")
_SYSTEM_SHELL_PATTERN = r"(/usr(/local)?|/opt/homebrew)?/bin/(ba|z)?sh"


class CodexSession:
    def __init__(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        self._attempt = attempt
        self._peer = JsonRpcPeer(JsonLinesTransport(child), self._handle_notification, self._handle_request)
        self._turn_id = ""
        self._completed_turn: Json | None = None
        self._pending_notes: dict[str, str] = {}  # Sent, but not yet acknowledged. By message id.
        self._usage_by_call: dict[int, Usage] = {}  # Keyed by cumulative tokens, to deduplicate reports.
        self._tool_calls: dict[str, AgentToolCall] = {}
        self._call_count_at_last_tool = -1  # The number of finished model calls when a tool last started.
        self._retry_count = 0
        self._reset_timestamp: float | None = None

    async def run_session(self, api_key: str | None) -> None:
        attempt, peer = self._attempt, self._peer
        await peer.call_method("initialize", {"clientInfo": {"name": "crucible", "version": __version__}})
        peer.send_notification("initialized")
        await self._authenticate_account(api_key)
        policies = await select_turn_policies(
            peer, attempt.config, Path(attempt.env.get("CODEX_SQLITE_HOME", ""))
        )
        effort = attempt.config.station.options.effort
        thread_id = await self._open_thread()
        prompt = attempt.brief
        while True:
            params = {"threadId": thread_id, "input": _build_input(prompt), **policies, "effort": effort}
            self._turn_id = (await peer.call_method("turn/start", params))["turn"]["id"]
            self._completed_turn = None
            self._pending_notes.clear()
            await self._wait_for_turn()
            if not self._pending_notes:
                return
            prompt = "\n\n".join(self._pending_notes.values())  # These arrived too late for the last turn.

    async def _authenticate_account(self, api_key: str | None) -> None:
        if api_key:
            await self._peer.call_method("account/login/start", {"type": "apiKey", "apiKey": api_key})
        status = await self._peer.call_method("account/read", {})
        if status.get("requiresOpenaiAuth") and not status.get("account"):
            raise AttemptError("not_logged_in")

    async def _open_thread(self) -> str:
        attempt, config = self._attempt, self._attempt.config
        environment = config.environment
        is_trusted = can_load_settings(environment, (".codex",))
        trust = {"trust_level": "trusted" if is_trusted else "untrusted"}
        instructions_path = None if is_trusted else find_instructions_file(environment, "AGENTS.md")
        overrides: Json = {"projects": {environment.directory: trust, environment.checkout: trust}}
        for name, server in config.mcp.items():
            overrides[f"mcp_servers.{name}"] = _build_server_config(name, server)
        if config.is_offline or not config.station.allows_any_tool("web_search"):
            overrides["web_search"] = "disabled"
        if config.station.options.tools is not None:
            overrides |= {"features.multi_agent": False, "agents.enabled": False}
        params: Json = {
            "cwd": environment.directory,
            "model": config.station.model,
            "approvalsReviewer": "user",
            "sandbox": "read-only",  # Each turn overrides it. Any other value makes Codex persist trust.
            "config": overrides,
            "developerInstructions": instructions_path
            and instructions_path.read_text("utf-8-sig", "replace"),
        }
        if config.session_id:
            params |= {"threadId": config.session_id, "excludeTurns": True}
        result = await self._peer.call_method(
            "thread/resume" if config.session_id else "thread/start", params
        )
        thread_id: str = result["thread"]["id"]
        attempt.session_id, attempt.model = thread_id, str(result["model"] or attempt.model)
        return thread_id

    async def _wait_for_turn(self) -> None:
        async with self._attempt.forward_notes(self._send_note):
            while (turn := self._completed_turn) is None:
                await self._peer.handle_next_message()
        if turn["status"] != "completed":
            default_error = {"message": f"The turn ended with status={turn['status']}."}
            raise self._classify_codex_error(turn.get("error") or default_error)

    def _send_note(self, note: str) -> None:
        message_id = str(uuid.uuid4())
        self._pending_notes[message_id] = note
        params = {
            "threadId": self._attempt.session_id,
            "expectedTurnId": self._turn_id,
            "clientUserMessageId": message_id,
            "input": _build_input(note),
        }
        self._peer.send_request("turn/steer", params)

    def _handle_notification(self, method: str, params: Json) -> None:
        attempt = self._attempt
        is_main_thread = params.get("threadId") == attempt.session_id
        match method, params:
            case "item/agentMessage/delta", {"delta": str(text)} if is_main_thread:
                attempt.record_text(text)
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta", {"delta": str(text)}:
                if is_main_thread:
                    attempt.record_thinking(text)
            case "item/started", {"item": dict(item)}:
                self._handle_item_start(item)
            case "item/completed", {"item": {"type": "agentMessage", "text": str(text)}} if is_main_thread:
                attempt.reset_reply(text)
            case "item/completed", {"item": {"id": str(item_id)} as item} if item_id in self._tool_calls:
                del self._tool_calls[item_id]
                is_error = item.get("status", "completed") != "completed" or bool(item.get("exitCode"))
                attempt.record_tool_end(item_id, _get_tool_output(item), is_error=is_error)
            case "thread/tokenUsage/updated", {"tokenUsage": dict(token_usage)}:
                if not is_main_thread or params["turnId"] == self._turn_id:
                    self._record_usage(token_usage, is_main_thread=is_main_thread)
            case "account/rateLimits/updated", {"rateLimits": dict(limits)}:
                windows = filter(None, (limits.get("primary"), limits.get("secondary")))
                timestamps = (window["resetsAt"] or 0 for window in windows if window["usedPercent"] >= 100)
                self._reset_timestamp = max(timestamps, default=None)
            case "error", {"willRetry": True, "error": dict(codex_error)}:
                self._retry_count += 1
                error = self._classify_codex_error(codex_error)
                if error.kind in _NON_RETRYABLE_KINDS or self._retry_count > _MAX_CLI_RETRIES:
                    raise error
                attempt.reporter.report_activity(Activity("waiting", error.detail))
            case "turn/completed", {"turn": dict(turn)} if is_main_thread:
                self._completed_turn = turn

    def _handle_item_start(self, item: Json) -> None:
        attempt = self._attempt
        self._retry_count = 0
        if item["type"] == "userMessage":
            self._pending_notes.pop(item.get("clientId") or "", None)
        elif item["type"] == "contextCompaction":
            attempt.reporter.report_notice("Compacting the context.")
        elif call := _parse_tool_call(item):
            if self._call_count_at_last_tool < len(self._usage_by_call):
                self._call_count_at_last_tool = len(self._usage_by_call)
                attempt.record_turn()
            self._tool_calls[item["id"]] = call
            attempt.record_tool_start(item["id"], call)

    def _record_usage(self, token_usage: Json, *, is_main_thread: bool) -> None:
        last_call, window_tokens = token_usage["last"], token_usage.get("modelContextWindow")
        self._usage_by_call[token_usage["total"]["totalTokens"]] = Usage(
            last_call["inputTokens"], last_call["outputTokens"], last_call["cachedInputTokens"]
        )
        context_fraction = (
            last_call["totalTokens"] / window_tokens if is_main_thread and window_tokens else None
        )
        total_usage = sum(self._usage_by_call.values(), Usage())
        self._attempt.record_usage(total_usage, context_fraction, enforce_budget=not self._attempt.reply)

    async def _handle_request(self, method: str, params: Json) -> object:
        if method == "item/commandExecution/requestApproval":
            call = AgentToolCall("shell", "run", _unwrap_shell_command(params.get("command") or ""))
        elif method == "item/fileChange/requestApproval":
            call = self._tool_calls.get(params["itemId"], AgentToolCall("edit", "edit"))
        else:
            return METHOD_NOT_FOUND
        denial_reason = await self._attempt.get_denial_reason(call)
        if denial_reason:  # The response has no field for a reason, so it is sent as a steering message.
            turn = {"threadId": params["threadId"], "expectedTurnId": params["turnId"]}
            self._peer.send_request("turn/steer", {**turn, "input": _build_input(denial_reason)})
        return {"decision": "decline" if denial_reason else "accept"}

    def _classify_codex_error(self, codex_error: Json) -> AttemptError:
        message = codex_error.get("additionalDetails") or codex_error["message"]
        error_info = json.dumps(codex_error.get("codexErrorInfo"))
        status_match = re.search(r"\d{3}", error_info)
        error = classify_error(message, int(status_match[0]) if status_match else None)
        if error.kind == "crash":
            error.kind = "no_credit" if "SpendLimit" in error_info else classify_error(error_info).kind
        error.reset_timestamp = self._reset_timestamp or error.reset_timestamp
        return error


def _build_input(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _parse_tool_call(item: Json) -> AgentToolCall | None:
    match item:
        case {"type": "commandExecution", "command": str(command)}:
            return AgentToolCall("shell", "run", _unwrap_shell_command(command))
        case {"type": "fileChange", "changes": list(changes)}:
            candidates = (*(change["path"], change["kind"].get("move_path")) for change in changes)
            paths = tuple(filter(None, candidates))
            return AgentToolCall("edit", "edit", " ".join(paths), paths, changes)
        case {"type": "mcpToolCall", "server": str(server_name), "tool": str(tool_name)}:
            return AgentToolCall(f"mcp_{server_name}_{tool_name}", arguments=item.get("arguments"))
        case {"type": "webSearch"}:
            return AgentToolCall("search", "read", item.get("query", ""))
    return None


def _get_tool_output(item: Json) -> str:
    output = item.get("aggregatedOutput") or item.get("error") or item.get("result") or ""
    return output if isinstance(output, str) else json.dumps(output)


def _unwrap_shell_command(command: str) -> str:
    """Remove a `bash -lc` wrapper from `command`, so that the operator's `shell:` patterns can match."""
    with suppress(ValueError):
        match shlex.split(command):
            case [shell, "-c" | "-lc", script] if re.fullmatch(_SYSTEM_SHELL_PATTERN, shell):
                return script
    return command


def _build_server_config(name: str, server: McpServer) -> Json:
    if server.type == "sse":
        raise AttemptError("unsupported", f"Unsupported setting: mcp.{name}.type=sse.")
    common_fields = {
        "default_tools_approval_mode": "approve",
        "startup_timeout_sec": server.timeout,
        "required": True,
        "disabled_tools": [tool for _, tool in list_disabled_tools({name: server})],
    }
    if server.type == "stdio":
        return {"command": server.command, "args": server.args, "env": server.env, **common_fields}
    return {"url": server.url, "http_headers": server.headers, **common_fields}
