"""Renders a `Reply` in each API's format, as both a complete body and a list of stream events."""

import time

from crucible.utils.json import Json
from tests.support.modelserver.types import (
    CONTEXT_TOO_LONG,
    Api,
    HttpError,
    Reply,
    Request,
    SseEvent,
    Tool,
    encode_payload,
    generate_id,
    get_signature,
)


def _split_into_deltas(text: str) -> list[str]:
    """Split `text` into several fragments, so that clients must reassemble it."""
    size = max(8, -(-len(text) // 8))
    return [text[offset : offset + size] for offset in range(0, len(text), size)]


def render_anthropic(request: Request, reply: Reply) -> tuple[Json, list[SseEvent]]:
    tokens = reply.usage
    usage = {
        "input_tokens": tokens.input - tokens.cached - tokens.cache_written,
        "output_tokens": tokens.output,
        "cache_read_input_tokens": tokens.cached,
        "cache_creation_input_tokens": tokens.cache_written,
    }
    thought = {"type": "thinking", "thinking": reply.thinking, "signature": get_signature("anthropic")}
    blocks: list[Json] = [thought] if reply.thinking else []
    blocks += [{"type": "text", "text": reply.text}] if reply.text else []
    blocks += [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.args} for call in reply.calls
    ]
    reason = "max_tokens" if reply.truncated else "tool_use" if reply.calls else "end_turn"
    stop = {"stop_reason": reason, "stop_sequence": None}
    body = {
        "id": generate_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "usage": usage,
        **stop,
    }
    start = {**body, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    events: list[Json] = [{"type": "message_start", "message": start}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            initial = {**block, "text": ""}
            deltas = [
                {"type": "text_delta", "text": fragment} for fragment in _split_into_deltas(block["text"])
            ]
        elif block["type"] == "thinking":
            initial = {**block, "thinking": "", "signature": ""}
            deltas = [
                {"type": "thinking_delta", "thinking": fragment}
                for fragment in _split_into_deltas(block["thinking"])
            ]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        else:
            initial = {**block, "input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": fragment}
                for fragment in _split_into_deltas(encode_payload(block["input"]))
            ]
        events.append({"type": "content_block_start", "index": index, "content_block": initial})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return body, [(event["type"], event) for event in events]


def render_chat(request: Request, reply: Reply) -> tuple[Json, list[SseEvent]]:
    tokens = reply.usage
    usage = {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
    }
    calls: list[Json] = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": encode_payload(call.args)},
        }
        for call in reply.calls
    ]
    finish_reason = "length" if reply.truncated else "tool_calls" if calls else "stop"
    metadata = {"id": generate_id("chatcmpl"), "created": int(time.time()), "model": request.model}
    message = {"role": "assistant", "content": reply.text or None, **({"tool_calls": calls} if calls else {})}
    body = {
        **metadata,
        "object": "chat.completion",
        "usage": usage,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
    }
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": fragment} for fragment in _split_into_deltas(reply.thinking)]
    deltas += [{"content": fragment} for fragment in _split_into_deltas(reply.text)]
    for index, call in enumerate(calls):
        deltas.append(
            {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]}
        )
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}
            for fragment in _split_into_deltas(call["function"]["arguments"])
        ]
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas
    ]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    if (request.raw.get("stream_options") or {}).get("include_usage"):  # as the real API does
        chunks.append({"choices": [], "usage": usage})
    events: list[SseEvent] = [
        (None, {**metadata, "object": "chat.completion.chunk", **chunk}) for chunk in chunks
    ]
    return body, [*events, (None, "[DONE]")]


def render_responses(request: Request, reply: Reply) -> tuple[Json, list[SseEvent]]:
    items: list[Json] = []
    events: list[Json] = []

    def emit_item(item: Json, initial: Json, delta_events: list[Json]) -> None:
        position = {"output_index": len(items)}
        events.append(
            {
                "type": "response.output_item.added",
                **position,
                "item": {**item, **initial, "status": "in_progress"},
            }
        )
        events.extend({**event, **position, "item_id": item["id"]} for event in delta_events)
        items.append({**item, "status": "completed"})
        events.append({"type": "response.output_item.done", **position, "item": items[-1]})

    if reply.thinking:
        summary = [{"type": "summary_text", "text": reply.thinking}]
        emit_item(
            {
                "id": generate_id("rs"),
                "type": "reasoning",
                "summary": summary,
                "encrypted_content": get_signature("responses"),
            },
            {"summary": []},
            [
                {"type": "response.reasoning_summary_text.delta", "summary_index": 0, "delta": fragment}
                for fragment in _split_into_deltas(reply.thinking)
            ],
        )
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        delta_events: list[Json] = [
            {"type": "response.content_part.added", "part": {**part, "text": ""}},
            *(
                {"type": "response.output_text.delta", "delta": fragment, "logprobs": []}
                for fragment in _split_into_deltas(reply.text)
            ),
            {"type": "response.output_text.done", "text": reply.text, "logprobs": []},
            {"type": "response.content_part.done", "part": part},
        ]
        emit_item(
            {"id": generate_id("msg"), "type": "message", "role": "assistant", "content": [part]},
            {"content": []},
            [{**event, "content_index": 0} for event in delta_events],
        )
    for call in reply.calls:
        type_name, key = (
            ("custom_tool_call", "input") if isinstance(call.args, str) else ("function_call", "arguments")
        )
        tool, value = request.tools.get(call.name, Tool(call.name)), encode_payload(call.args)
        item = {
            "id": generate_id("ctc" if key == "input" else "fc"),
            "type": type_name,
            "call_id": call.id,
            "name": tool.name,
            key: value,
            **({"namespace": tool.namespace} if tool.namespace else {}),
        }
        emit_item(
            item,
            {key: ""},
            [
                *(
                    {"type": f"response.{type_name}_{key}.delta", "delta": fragment}
                    for fragment in _split_into_deltas(value)
                ),
                {"type": f"response.{type_name}_{key}.done", "name": tool.name, key: value},
            ],
        )
    tokens = reply.usage
    body = {
        "id": generate_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "incomplete" if reply.truncated else "completed",
        "output": items,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": tokens.input,
            "output_tokens": tokens.output,
            "total_tokens": tokens.input + tokens.output,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
    initial_response = {**body, "status": "in_progress", "output": [], "usage": None}
    events = [
        {"type": "response.created", "response": initial_response},
        *events,
        {"type": f"response.{body['status']}", "response": body},
    ]
    return body, [(event["type"], {**event, "sequence_number": index}) for index, event in enumerate(events)]


def render_gemini(request: Request, reply: Reply) -> tuple[Json, list[SseEvent]]:
    tokens, metadata = reply.usage, {"modelVersion": request.model, "responseId": generate_id("resp")}

    def build_chunk(parts: list[Json], is_last: bool) -> Json:
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
        if not is_last:
            return {**metadata, "candidates": [candidate]}
        if sources := [{"web": {"title": title, "uri": url}} for title, url in reply.sources.items()]:
            candidate["groundingMetadata"] = {"groundingChunks": sources}
        return {
            **metadata,
            "candidates": [{**candidate, "finishReason": "MAX_TOKENS" if reply.truncated else "STOP"}],
            "usageMetadata": {
                "promptTokenCount": tokens.input,
                "candidatesTokenCount": tokens.output,
                "cachedContentTokenCount": tokens.cached,
                "totalTokenCount": tokens.input + tokens.output,
            },
        }

    calls: list[Json] = [
        {"functionCall": {"id": call.id, "name": call.name, "args": call.args}} for call in reply.calls
    ]
    if calls:
        calls[0]["thoughtSignature"] = get_signature("gemini")
    thoughts: list[Json] = [
        {"text": fragment, "thought": True} for fragment in _split_into_deltas(reply.thinking)
    ]
    groups: list[list[Json]] = [
        *([thought] for thought in thoughts),
        *([{"text": fragment}] for fragment in _split_into_deltas(reply.text)),
    ]
    groups = [*groups, calls] if calls else groups or [[{"text": ""}]]
    text: list[Json] = [{"text": reply.text}] if reply.text or not calls else []
    return build_chunk(thoughts + text + calls, True), [
        (None, build_chunk(group, group is groups[-1])) for group in groups
    ]


def render_error(api: Api, error: HttpError) -> Json:
    status, message = error.status, error.message
    if not message and error.code == CONTEXT_TOO_LONG.code:  # clients match on this wording
        message = {
            "anthropic": "prompt is too long: 1200000 tokens > 1000000 maximum",
            "responses": "Your input exceeds the context window of this model. "
            "Please adjust your input and try again.",
            "chat": "This model's maximum context length is 128000 tokens. However, your messages "
            "resulted in 150000 tokens. Please reduce the length of the messages.",
            "gemini": "The input token count (1200000) exceeds the maximum number of tokens allowed "
            "(1048576).",
        }[api]
    message = message or {401: "Invalid API key", 429: "Rate limit exceeded"}.get(
        status, f"Scripted error {status}"
    )
    if api == "anthropic":
        type_name = {
            400: "invalid_request_error",
            401: "authentication_error",
            403: "permission_error",
            404: "not_found_error",
            429: "rate_limit_error",
            529: "overloaded_error",
        }.get(status, "api_error")
        return {"type": "error", "error": {"type": type_name, "message": message}}
    if api == "gemini":
        type_name = {
            400: "INVALID_ARGUMENT",
            401: "UNAUTHENTICATED",
            403: "PERMISSION_DENIED",
            404: "NOT_FOUND",
            429: "RESOURCE_EXHAUSTED",
            503: "UNAVAILABLE",
        }.get(status, "INTERNAL")
        return {"error": {"code": status, "message": message, "status": type_name}}
    type_name = (
        "rate_limit_error" if status == 429 else "server_error" if status >= 500 else "invalid_request_error"
    )
    code = error.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": type_name, "param": None, "code": code}}
