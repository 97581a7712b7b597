"""Parses each API's request body into a `Request`."""

import json
from collections.abc import Sequence
from typing import Any

from crucible.utils.json import Json
from tests.support.modelserver.types import Message, Request, Tool, ToolCall, ToolResult


def _extract_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, dict):
        return _extract_text(content.get("text") or content.get("parts"))
    return "\n".join(filter(None, map(_extract_text, content))) if isinstance(content, list) else ""


def _parse_arguments(encoded: str) -> Json | str:
    try:
        value = json.loads(encoded or "{}")
    except ValueError:
        return encoded
    return value if isinstance(value, dict) else encoded


def _add_message(
    request: Request,
    role: str,
    text: str = "",
    calls: Sequence[ToolCall] = (),
    results: Sequence[ToolResult] = (),
) -> None:
    if role in ("system", "developer"):
        request.system = "\n".join(filter(None, (request.system, text)))
    else:
        is_assistant = role in ("assistant", "model")
        request.messages.append(Message("assistant" if is_assistant else "user", text, [*calls], [*results]))


def _build_tool_result(request: Request, call_id: str, content: Any, is_error: bool = False) -> ToolResult:
    names = (
        call.name for message in reversed(request.messages) for call in message.calls if call.id == call_id
    )
    return ToolResult(call_id, next(names, ""), _extract_text(content), is_error)


def _add_tool(request: Request, spec: Json, namespace: str | None = None) -> None:
    if spec.get("type") == "namespace":
        for nested_spec in spec["tools"]:
            _add_tool(request, nested_spec, spec["name"])
        return
    spec = spec.get("function") or spec.get("custom") or spec
    name = spec.get("name") or spec["type"]  # hosted tools have only a type
    keys = ("input_schema", "parameters", "parametersJsonSchema", "parameters_json_schema")
    schema = next(filter(None, map(spec.get, keys)), None)
    key = f"{namespace}.{name}" if name in request.tools and namespace else name
    request.tools[key] = Tool(name, spec.get("description") or "", schema or {}, namespace)


def parse_anthropic(request: Request, body: Json) -> None:
    _add_message(request, "system", _extract_text(body.get("system")))
    for message in body["messages"]:
        content = message["content"]
        blocks = content if isinstance(content, list) else []
        _add_message(
            request,
            message["role"],
            _extract_text(content),
            [
                ToolCall(block["name"], block["input"], block["id"])
                for block in blocks
                if block["type"] == "tool_use"
            ],
            [
                _build_tool_result(
                    request, block["tool_use_id"], block.get("content"), bool(block.get("is_error"))
                )
                for block in blocks
                if block["type"] == "tool_result"
            ],
        )
    for spec in body.get("tools") or ():
        _add_tool(request, spec)
    output_format = (body.get("output_config") or {}).get("format") or body.get("output_format") or {}
    request.output_schema = output_format.get("schema")


def parse_chat(request: Request, body: Json) -> None:
    for message in body["messages"]:
        if message["role"] == "tool":
            _add_message(
                request,
                "user",
                results=[_build_tool_result(request, message["tool_call_id"], message.get("content"))],
            )
        else:
            calls = [
                ToolCall(
                    call["function"]["name"], _parse_arguments(call["function"]["arguments"]), call["id"]
                )
                for call in message.get("tool_calls") or ()
            ]
            _add_message(request, message["role"], _extract_text(message.get("content")), calls)
    for spec in body.get("tools") or ():
        _add_tool(request, spec)
    request.output_schema = ((body.get("response_format") or {}).get("json_schema") or {}).get("schema")


def parse_responses(request: Request, body: Json) -> None:
    if body.get("previous_response_id"):
        raise ValueError("previous_response_id is not supported: this server is stateless")
    _add_message(request, "system", _extract_text(body.get("instructions")))
    for spec in body.get("tools") or ():
        _add_tool(request, spec)
    raw_input = body["input"]
    items: list[Json] = [{"role": "user", "content": raw_input}] if isinstance(raw_input, str) else raw_input
    for item in items:
        item_type = item.get("type", "message")
        if item_type == "message":
            _add_message(request, item["role"], _extract_text(item["content"]))
        elif item_type in ("function_call", "custom_tool_call"):
            args = _parse_arguments(item["arguments"]) if item_type == "function_call" else item["input"]
            _add_message(request, "assistant", calls=[ToolCall(item["name"], args, item["call_id"])])
        elif item_type in ("function_call_output", "custom_tool_call_output"):
            _add_message(
                request,
                "user",
                results=[_build_tool_result(request, item.get("call_id", ""), item["output"])],
            )
        else:  # tools may also be declared by input items
            for spec in item.get("tools") or ():
                _add_tool(request, spec)
    request.output_schema = ((body.get("text") or {}).get("format") or {}).get("schema")


def parse_gemini(request: Request, body: Json) -> None:
    _add_message(request, "system", _extract_text(body.get("systemInstruction")))
    for content in body["contents"]:
        calls, results = [], []
        for part in content.get("parts") or ():
            if call := part.get("functionCall"):
                calls.append(ToolCall(call["name"], call.get("args") or {}, call.get("id", "")))
            if response := part.get("functionResponse"):
                value = response.get("response") or {}
                text = value.get("error") or value.get("output") or value
                text = text if isinstance(text, str) else json.dumps(text)
                results.append(ToolResult(response.get("id", ""), response["name"], text, "error" in value))
        _add_message(request, content.get("role", "user"), _extract_text(content), calls, results)
    for group in body.get("tools") or ():
        for spec in group.get("functionDeclarations") or ():
            _add_tool(request, spec)
    config = body.get("generationConfig") or {}
    request.output_schema = config.get("responseJsonSchema") or config.get("responseSchema")
