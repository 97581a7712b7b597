"""Normalizes a conversation history, which may mix several models, to a form that every provider accepts."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby

from google.genai.types import Blob, Content, FunctionCall, FunctionResponse, Part

from crucible.providers.tool_schema import sanitize_tool_name
from crucible.utils.json import Json

GENERATED_CALL_ID_PREFIX = "cru_"
_CALL_ID_PATTERN = re.compile(r"(?!adk-)[A-Za-z0-9_-]{1,40}")  # ADK strips IDs that start with `adk-`.
_IMAGE_MIME_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MISSING_RESULT = {"error": "No result was recorded for this call."}


def prepare_for_storage(parts: Sequence[Part], model_ref: str, history: Sequence[Content]) -> list[Part]:
    """Return a copy of a reply's `parts` with unique call IDs, and signatures tagged with `model_ref`."""
    earlier_calls = (part.function_call for content in history for part in content.parts or ())
    used_ids = {call.id for call in earlier_calls if call}
    copied_parts = [part.model_copy(deep=True) for part in parts]
    for part in copied_parts:
        part.text = part.text and replace_surrogates(part.text)
        if part.thought_signature:
            part.thought_signature = _build_signature_prefix(model_ref) + part.thought_signature
        if call := part.function_call:
            if not _CALL_ID_PATTERN.fullmatch(call.id or "") or call.id in used_ids:
                call.id = GENERATED_CALL_ID_PREFIX + secrets.token_hex(12)
            used_ids.add(call.id)
            call.args = _make_serializable(call.args)
    return copied_parts


def normalize_history(
    contents: Sequence[Content], model_ref: str | None, *, supports_images: bool
) -> list[Content]:
    """Return a copy of `contents` that starts and ends with a user turn.

    Each turn with tool calls is followed by one `Content` with their results, in the same order.
    Reasoning is dropped unless `model_ref` signed it.
    """
    tagged_parts: list[tuple[bool, Part]] = []
    for content in contents:
        parts = list(_normalize_parts(content, model_ref, supports_images))
        while parts and parts[-1].thought:  # Providers reject reasoning that is not followed by output.
            parts.pop()
        tagged_parts += [(content.role == "model", part) for part in parts]
    turns = [
        (is_model_turn, [part for _, part in group])
        for is_model_turn, group in groupby(tagged_parts, lambda pair: pair[0])
    ]
    if not turns or turns[0][0]:
        turns.insert(0, (False, [Part(text="(The conversation so far follows.)")]))
    is_model_turn, last_parts = turns[-1]
    if is_model_turn:
        has_calls = any(part.function_call for part in last_parts)
        turns.append((False, [] if has_calls else [Part(text="Continue.")]))
    history: list[Content] = []
    calls: list[FunctionCall] = []
    used_ids: set[str] = set()
    for is_model_turn, parts in turns:
        if is_model_turn:
            calls = [part.function_call for part in parts if part.function_call]
            history.append(Content(role="model", parts=parts))
        else:
            history += _build_user_contents(calls, parts, used_ids, supports_images)
    return history


def format_tool_result(result: FunctionResponse) -> str:
    response = result.response or {}
    value = response["result"] if response.keys() == {"result"} else response
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return replace_surrogates(text)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, as from a non-UTF-8 file name, which would make every request unencodable."""
    return text.encode(errors="replace").decode()


def _make_serializable(value: Json | None) -> Json:
    result: Json = json.loads(replace_surrogates(json.dumps(value or {}, ensure_ascii=False, default=str)))
    return result


def _build_signature_prefix(model_ref: str) -> bytes:
    return f"{model_ref}\0".encode()


def _extract_signature(part: Part, model_ref: str | None) -> bytes | None:
    """Return the untagged signature of `part`, or None unless `model_ref` produced it."""
    if not model_ref or not part.thought_signature:
        return None
    prefix = _build_signature_prefix(model_ref)
    return part.thought_signature.removeprefix(prefix) if part.thought_signature.startswith(prefix) else None


def _normalize_parts(content: Content, model_ref: str | None, supports_images: bool) -> Iterator[Part]:
    """Yield new parts that each have exactly one kind of payload."""
    for part in content.parts or ():
        signature = _extract_signature(part, model_ref)
        if part.thought:
            if signature:
                yield Part(text=part.text, thought=True, thought_signature=signature)
        elif call := part.function_call:
            call = FunctionCall(id=call.id, name=sanitize_tool_name(call.name or ""), args=call.args or {})
            yield Part(function_call=call, thought_signature=signature)
        elif part.function_response:
            yield Part(function_response=part.function_response)
        elif part.inline_data and content.role != "model":
            yield _build_attachment(part.inline_data.mime_type, part.inline_data.data, supports_images)
        elif part.text and part.text.strip():
            yield Part(text=replace_surrogates(part.text), thought_signature=signature)


def _build_attachment(mime_type: str | None, data: bytes | None, supports_images: bool) -> Part:
    if supports_images and data and mime_type in _IMAGE_MIME_TYPES:
        return Part(inline_data=Blob(mime_type=mime_type, data=data))
    return Part(text=f"(An attachment of type {mime_type} is omitted: this model does not support it.)")


def _build_user_contents(
    calls: list[FunctionCall], parts: list[Part], used_ids: set[str], supports_images: bool
) -> Iterator[Content]:
    """Return the results of `calls`, then the other `parts`. Replaces invalid call IDs in place."""
    unmatched_results = [part.function_response for part in parts if part.function_response]
    result_parts, attachments = [], []
    for call in calls:
        indexes = (index for index, result in enumerate(unmatched_results) if _matches_call(result, call))
        index = next(indexes, None)
        result = FunctionResponse(response=_MISSING_RESULT) if index is None else unmatched_results.pop(index)
        if not _CALL_ID_PATTERN.fullmatch(call.id or "") or call.id in used_ids:
            call.id = f"{GENERATED_CALL_ID_PREFIX}{len(used_ids):08}"  # Deterministic, for prompt caching.
        used_ids.add(str(call.id))
        response = FunctionResponse(id=call.id, name=call.name, response=_make_serializable(result.response))
        result_parts.append(Part(function_response=response))
        # Only some APIs accept an image inside a tool result, but all accept one after it.
        for blob in (part.inline_data for part in result.parts or () if part.inline_data):
            attachments.append(Part(text=f"From {call.name}:"))
            attachments.append(_build_attachment(blob.mime_type, blob.data, supports_images))
    orphaned_parts = [
        Part(text=f"An earlier call of {result.name} returned: {format_tool_result(result)}")
        for result in unmatched_results
    ]
    message_parts = [*attachments, *orphaned_parts, *(part for part in parts if not part.function_response)]
    return (Content(role="user", parts=group) for group in (result_parts, message_parts) if group)


def _matches_call(result: FunctionResponse, call: FunctionCall) -> bool:
    if result.id and call.id:
        return result.id == call.id
    return sanitize_tool_name(result.name or "") == call.name
