"""Detects failures that a server does not report: an unparsed tool call, a truncated prompt, a stall."""

import asyncio
import json
import re
from collections.abc import Callable, Collection

from crucible.providers.adapters.base import ModelRequest
from crucible.providers.message_conversion import format_tool_result
from crucible.utils.time_format import format_duration

STALL_NOTICE_SECONDS = 20.0
_BYTES_PER_TOKEN = 4
_MIN_CONTEXT_TOKENS = 2000  # No server truncates to less. A lower count omits the cached tokens.
_MIN_PLAUSIBLE_TOKEN_FRACTION = 0.6
_CODE_PATTERN = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# The syntaxes of Qwen Coder, Hermes, GLM, Mistral, Llama and Claude, and of the Claude Code transcript.
_CALL_MARKUP_PATTERN = re.compile(
    r"""(?:<function=|<invoke\ name="|<call\ tool=
    |(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>)[\s\[]*(?:\{\s*"name"\s*:\s*")?)([\w-]+)""",
    re.VERBOSE,
)
_JSON_CALL_PATTERN = re.compile(
    r'\s*(?:```(?:json)?\s*)?\{\s*"name"\s*:\s*"([\w-]+)"\s*,\s*"(?:arguments|parameters)"\s*:'
)


def find_unparsed_tool_call(text: str, tool_names: Collection[str]) -> str | None:
    """Return the tool that `text` calls in a model's own syntax. Markup that is quoted as code is ignored."""
    matches = [_JSON_CALL_PATTERN.match(text), *_CALL_MARKUP_PATTERN.finditer(_CODE_PATTERN.sub("", text))]
    return next((match[1] for match in matches if match and match[1] in tool_names), None)


def estimate_prompt_tokens(request: ModelRequest) -> int:
    texts = [request.system, *(json.dumps(vars(tool), ensure_ascii=False) for tool in request.tools)]
    for part in (*(content.parts or ()) for content in request.history):
        if part.function_response:
            texts.append(format_tool_result(part.function_response))
        elif part.function_call:
            texts.append(str(part.function_call.args))
        elif not part.thought:
            texts.append(part.text or "")
    return sum(map(len, texts)) // _BYTES_PER_TOKEN


def is_prompt_truncated(reported_tokens: int, estimated_tokens: int) -> bool:
    """Return whether the server's count is far below the estimate, or exactly fills a smaller window."""
    if not _MIN_CONTEXT_TOKENS <= reported_tokens < estimated_tokens:
        return False
    fills_window = 1 in (reported_tokens.bit_count(), (reported_tokens + 1).bit_count())
    return fills_window or reported_tokens < estimated_tokens * _MIN_PLAUSIBLE_TOKEN_FRACTION


class StallNotifier:
    """Reports that a stream has no output, at intervals that triple, until `restart` or `stop` is called."""

    def __init__(self, model_ref: str, notify: Callable[[str], None]) -> None:
        self._model_ref = model_ref
        self._notify = notify
        self._timer: asyncio.TimerHandle | None = None

    def restart(self) -> None:
        self.stop()
        self._schedule_notice(0, STALL_NOTICE_SECONDS)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _schedule_notice(self, elapsed_seconds: float, due_seconds: float) -> None:
        def send_notice() -> None:
            self._notify(
                f"No output from {self._model_ref} for {format_duration(due_seconds)}. Still waiting."
            )
            self._schedule_notice(due_seconds, due_seconds * 3)

        self._timer = asyncio.get_running_loop().call_later(due_seconds - elapsed_seconds, send_notice)
