"""The real providers' request validation: tool results, call IDs, role order, signatures and tool names."""

import base64
import re
from collections.abc import Iterator
from itertools import groupby

from tests.support.modelserver.prompt_cache import list_prompt_blocks
from tests.support.modelserver.types import Request, get_signature

_TOOL_NAME_PATTERNS = {
    "anthropic": r"[a-zA-Z0-9_-]{1,128}",
    "chat": r"[a-zA-Z0-9_-]{1,64}",
    "responses": r"[a-zA-Z0-9_-]{1,64}",
    "gemini": r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,63}",
}
_CALL_ID_PATTERNS = {
    "anthropic": r"[a-zA-Z0-9_-]+",
    "chat": r".{1,40}",
    "responses": r".{1,64}",
    "gemini": r".*",
}
_SKIP_SIGNATURE = "skip_thought_signature_validator"  # Google's placeholder for other models' calls.
_GEMINI_SIGNATURES = (
    get_signature("gemini"),
    _SKIP_SIGNATURE,
    base64.b64encode(_SKIP_SIGNATURE.encode()).decode(),
)


def find_violations(request: Request) -> Iterator[str]:
    yield from _validate_tools(request)
    yield from _validate_call_results(request)
    if request.api in _API_VALIDATORS:
        yield from _API_VALIDATORS[request.api](request)


def _validate_tools(request: Request) -> Iterator[str]:
    called_names = [call.name for message in request.messages for call in message.calls]
    for name in (*(tool.name for tool in request.tools.values()), *called_names):
        if not re.fullmatch(_TOOL_NAME_PATTERNS[request.api], name):
            yield f"the tool name {name!r} is not valid"
    for tool in request.tools.values():
        if request.api != "gemini" and tool.schema.keys() & {"oneOf", "anyOf", "allOf"}:
            yield f"the schema of {tool.name} is not a plain object"
    declared_names = [
        name
        for group in request.raw.get("tools") or ()
        for spec in group.get("functionDeclarations") or [group.get("function") or group]
        if (name := spec.get("name"))
    ]
    if len(set(declared_names)) < len(declared_names):
        yield "tool names are not unique"


def _validate_call_results(request: Request) -> Iterator[str]:
    """Require one result per call, before any other message. Gemini matches them by name and order."""
    matches_by_name = request.api == "gemini"
    pending_calls: list[str] = []
    for role, messages in groupby(request.messages, lambda message: message.role):
        for message in messages:
            for call in message.calls:
                if not re.fullmatch(_CALL_ID_PATTERNS[request.api], call.id) or (
                    not matches_by_name and call.id in pending_calls
                ):
                    yield f"the call id {call.id!r} is not valid, or not unique"
                pending_calls.append(call.name if matches_by_name else call.id)
            for result in message.results:
                if (key := result.name if matches_by_name else result.call_id) in pending_calls:
                    pending_calls.remove(key)
                else:
                    yield f"the result {key!r} matches no call"
            if (
                role == "user"
                and pending_calls
                and (request.api in ("anthropic", "gemini") or not message.results)
            ):
                yield f"the call {pending_calls[0]!r} is not immediately followed by its result"
    if pending_calls:
        yield f"the call {pending_calls[0]!r} has no result"


def _validate_anthropic(request: Request) -> Iterator[str]:
    ids = [call.id for message in request.messages for call in message.calls]
    if len(set(ids)) < len(ids):
        yield "tool_use ids are not unique"
    if not request.messages or "assistant" in (request.messages[0].role, request.messages[-1].role):
        yield "the messages must start and end with the user"
    controls = [
        block["cache_control"] for block in list_prompt_blocks(request.raw) if block.get("cache_control")
    ]
    lifetimes = [control.get("ttl", "5m") for control in controls]
    if len(lifetimes) > 4:
        yield "a request can have at most 4 cache breakpoints"
    if lifetimes != sorted(lifetimes):
        yield "a 1h cache breakpoint must not follow a 5m one"
    for message in request.raw["messages"]:
        blocks = message["content"] if isinstance(message["content"], list) else []
        is_result = [block["type"] == "tool_result" for block in blocks]
        if is_result != sorted(is_result, reverse=True):
            yield "tool_result blocks must come first in their message"
        if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            yield "a text block is empty"
        if any(
            block["type"] == "thinking" and block["signature"] != get_signature("anthropic")
            for block in blocks
        ):
            yield "a thinking block was not signed by Anthropic"


def _validate_responses(request: Request) -> Iterator[str]:
    for item in request.raw["input"] if isinstance(request.raw["input"], list) else ():
        if item.get("type") == "reasoning" and item.get("encrypted_content") != get_signature("responses"):
            yield "a reasoning item was not encrypted by OpenAI"


def _validate_gemini(request: Request) -> Iterator[str]:
    contents = request.raw["contents"]
    if not contents or contents[-1].get("role") == "model":
        yield "the contents must end with the user"
    checks_signatures = bool(re.match(r"gemini-[3-9]", request.model))
    has_unsigned_call = False
    for previous, content in zip([{"role": "model"}, *contents], contents, strict=False):
        parts = content.get("parts") or ()
        calls = [part for part in parts if "functionCall" in part]
        if not parts:
            yield "a content has no parts"
        if calls and previous.get("role") == "model":
            yield "a function call must immediately follow a user turn or a function response"
        if any(part.get("thoughtSignature", _SKIP_SIGNATURE) not in _GEMINI_SIGNATURES for part in parts):
            yield "a thought was not signed by Gemini"
        if content.get("role") != "model" and not any("functionResponse" in part for part in parts):
            has_unsigned_call = False  # Only the current turn is checked.
        has_unsigned_call = has_unsigned_call or bool(calls and "thoughtSignature" not in calls[0])
    if has_unsigned_call and checks_signatures:
        yield "a function call of the current turn lacks its thoughtSignature"


_API_VALIDATORS = {
    "anthropic": _validate_anthropic,
    "responses": _validate_responses,
    "gemini": _validate_gemini,
}
