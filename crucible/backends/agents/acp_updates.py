"""Convert ACP session updates to an attempt's text, tool calls and usage."""

import json
import re
from dataclasses import replace

from crucible.backends.agents.acp_profile import AcpProfile
from crucible.backends.attempt import AgentToolCall, DispatchAttempt
from crucible.backends.failure_classifier import classify_error
from crucible.backends.pricing import subtract_usage
from crucible.domain.events import Activity, ToolKind
from crucible.domain.usage import Usage
from crucible.utils.json import Json
from crucible.utils.text import truncate_to_line

_TOOL_KINDS: dict[str, ToolKind] = {
    **dict.fromkeys(("read", "search", "think"), "read"),
    **dict.fromkeys(("edit", "delete", "move"), "edit"),
    "execute": "run",
}
_MAX_CONSECUTIVE_OVERFLOWS = 3  # This many overflows without a tool call mean that compaction is failing.


class AcpUpdateHandler:
    def __init__(self, attempt: DispatchAttempt, profile: AcpProfile) -> None:
        self._attempt = attempt
        self._profile = profile
        self._overflow_count = 0
        self._has_new_response = False  # Whether the model has responded since the last `usage_update`.
        self._tool_calls: dict[str, Json] = {}  # Accumulated, because an update contains only changed fields.
        self._message_id: str | None = None
        self._last_chunk = ""
        self._baseline_usage: Usage | None = None  # The session's stored usage when this attempt started.
        self._finished_turns_usage = Usage()
        self._estimated_turn_usage = Usage()  # For the running turn.
        self._context_tokens = 0
        self._cost_usd: float | None = None

    def record_baseline_usage(self) -> None:
        self._baseline_usage = self._read_stored_usage()

    def handle_update(self, update: Json) -> None:
        retry_pattern = self._profile.text_retry_pattern
        match update:
            case {"content": {"text": str(text)}} if retry_match := re.match(retry_pattern, text):
                self.handle_model_error(retry_match[1])
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                self._handle_text(text, update.get("messageId"))
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                self._attempt.record_thinking(text)
            case {"sessionUpdate": "tool_call" | "tool_call_update"}:
                self._handle_tool_update(update)
            case {"sessionUpdate": "usage_update", "used": int(context_tokens), "size": int(window_tokens)}:
                self._handle_usage_update(context_tokens, window_tokens, update.get("cost"))

    def merge_tool_update(self, update: Json) -> Json:
        """Apply `update` to the accumulated state of its tool call, and return that state."""
        call = self._tool_calls.setdefault(update["toolCallId"], {})
        call.update({key: value for key, value in update.items() if value})
        return call

    def finish_turn(self, reported_usage: Json | None) -> None:
        """Record the turn's usage. Raises `AttemptError` if its last text chunk is an error message."""
        if reported_usage:
            output_tokens = reported_usage["outputTokens"] + (reported_usage.get("thoughtTokens") or 0)
            input_tokens = reported_usage["totalTokens"] - output_tokens
            usage = Usage(input_tokens, output_tokens, reported_usage.get("cachedReadTokens") or 0)
            if self._profile.has_cumulative_usage:
                self._finished_turns_usage = usage
            else:
                self._finished_turns_usage += usage
        else:
            self._finished_turns_usage += self._estimated_turn_usage
        self._estimated_turn_usage = Usage()
        self._record_usage(None, enforce_budget=False)
        if error_match := re.match(self._profile.text_error_pattern, self._last_chunk):
            self._attempt.reset_reply()
            raise classify_error(error_match[1])

    def handle_model_error(self, message: str) -> None:
        """Raise `AttemptError` unless the failed model call is worth the agent's own retry.

        Otherwise the agent would retry for minutes, or wait silently for a rate limit to reset.
        """
        error = classify_error(message)
        if error.kind == "context":
            self._overflow_count += 1
        if error.kind not in ("crash", "context") or self._overflow_count >= _MAX_CONSECUTIVE_OVERFLOWS:
            raise error
        text = f"A model call failed: {truncate_to_line(message, 200)}"
        self._attempt.reporter.report_activity(Activity("waiting", text))

    def _handle_text(self, text: str, message_id: str | None) -> None:
        if re.match(self._profile.ignored_text_pattern, text):
            return
        if message_id != self._message_id:
            self._message_id = message_id
            self._attempt.reset_reply()
        self._last_chunk, self._has_new_response = text, True
        self._attempt.record_text(text)

    def _handle_tool_update(self, update: Json) -> None:
        attempt, call = self._attempt, self.merge_tool_update(update)
        call_id, status = call["toolCallId"], call.get("status", "pending")
        # A pending call may not have its arguments yet.
        has_started = status != "pending" or call.get("content") or _get_shell_command(call)
        if call_id not in attempt.running_tools and has_started:
            self._overflow_count, self._has_new_response, self._last_chunk = 0, True, ""
            if not attempt.running_tools:
                attempt.record_turn()
                self._record_usage(None, enforce_budget=True)
            attempt.record_tool_start(call_id, parse_acp_tool_call(call))
        if status in ("completed", "failed"):
            del self._tool_calls[call_id]
            output = _get_tool_output(call if update.get("content") is None else update)
            attempt.record_tool_end(call_id, output, is_error=status == "failed")

    def _handle_usage_update(self, context_tokens: int, window_tokens: int, cost: object) -> None:
        match cost:
            case {"amount": int(amount) | float(amount), "currency": "USD"}:
                self._attempt.counters["cost"] = amount
                self._cost_usd = max(amount - self._attempt.config.counters.get("cost", 0), 0)
        # Each model call reads the whole context, and the previous context comes from the cache.
        if self._has_new_response or self._profile.reports_usage_per_call:
            self._estimated_turn_usage += Usage(context_tokens, 0, min(context_tokens, self._context_tokens))
            self._context_tokens, self._has_new_response = context_tokens, False
        self._record_usage(context_tokens / window_tokens if window_tokens else None, enforce_budget=False)

    def _read_stored_usage(self) -> Usage | None:
        read_session_usage = self._profile.read_session_usage
        return read_session_usage(self._attempt) if read_session_usage else None

    def _record_usage(self, context_fraction: float | None, *, enforce_budget: bool) -> None:
        if self._baseline_usage and (stored_usage := self._read_stored_usage()):
            usage = subtract_usage(stored_usage, self._baseline_usage)
        else:
            usage = replace(self._finished_turns_usage + self._estimated_turn_usage, cost=self._cost_usd)
        usage = replace(usage, cost=usage.cost or None)  # Agents report a cost of 0 for an unpriced model.
        self._attempt.record_usage(usage, context_fraction, enforce_budget=enforce_budget)


def parse_acp_tool_call(call: Json) -> AgentToolCall:
    kind, title = call.get("kind", "other"), call.get("title", "")
    diff_paths = [part["path"] for part in call.get("content", ()) if part["type"] == "diff"]
    paths = tuple(dict.fromkeys([*(location["path"] for location in call.get("locations", ())), *diff_paths]))
    arguments = call.get("rawInput") or call.get("content")
    if kind == "execute":
        return AgentToolCall("shell", "run", _get_shell_command(call) or title, arguments=arguments)
    if kind == "other":
        return AgentToolCall(title or "tool", subject=" ".join(paths), arguments=arguments)
    return AgentToolCall(kind, _TOOL_KINDS.get(kind, "other"), " ".join(paths) or title, paths, arguments)


def _get_shell_command(call: Json) -> str:
    match call.get("rawInput"):
        case {"command": str(command)}:
            return command
    return ""


def _get_tool_output(call: Json) -> str:
    if "content" not in call:
        return json.dumps(call.get("rawOutput", ""))
    return "\n".join(part["content"].get("text", "") for part in call["content"] if part["type"] == "content")
