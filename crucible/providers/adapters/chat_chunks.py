"""Validates the chunks of a Chat Completions stream, and builds one reply from them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.genai import types
from pydantic import BaseModel, ConfigDict

from crucible.domain.usage import Usage
from crucible.providers.adapters.base import ModelReply, TextDelta, parse_tool_arguments
from crucible.utils.json import Json

CALL_FIELDS_KEY = "tool_call"  # In a part's signature, the fields that belong to its tool call.
_REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_text")
_UNRETURNED_KEYS = ("role", "index", "type", "annotations", "audio")
_SIGNED_KEYS = ("reasoning_details", "thinking_blocks")  # Their signatures may cover the preceding history.


class _WireModel(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    @property
    def extension_fields(self) -> Json:
        fields = (self.model_extra or {}).items()
        return {key: value for key, value in fields if value is not None and key not in _UNRETURNED_KEYS}


class _Function(_WireModel):
    name: str | None = None
    arguments: Json | str | None = None


class _CallFragment(_WireModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _ContentBlock(_WireModel):
    text: str | None = None
    thinking: list[_ContentBlock] | str | None = None


class _Delta(_WireModel):
    content: list[_ContentBlock] | str | None = None
    refusal: str | None = None
    tool_calls: list[_CallFragment] | None = None
    function_call: _Function | None = None


class _Choice(_WireModel):
    delta: _Delta | None = None
    message: _Delta | None = None  # The whole reply, from a server that does not stream.
    finish_reason: str | None = None


class _PromptDetails(_WireModel):
    cached_tokens: int | None = None


class _TokenUsage(_WireModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    cost: object = None  # OpenRouter sends a number, and Perplexity an object.


class _Chunk(_WireModel):
    choices: list[_Choice] | None = None
    usage: _TokenUsage | None = None


@dataclass
class _PartialToolCall:
    index: int | None
    id: str | None
    name: str = ""
    argument_fragments: list[str] = field(default_factory=list)
    extension_fields: Json = field(default_factory=dict)


@dataclass
class ChatReplyBuilder:
    """Accumulates a reply. Fields that the server added are stored as signatures, to be sent back."""

    _text: list[str] = field(default_factory=list)
    _reasoning: list[str] = field(default_factory=list)
    _has_thinking_blocks: bool = False
    _extension_fields: Json = field(default_factory=dict)
    _calls: list[_PartialToolCall] = field(default_factory=list)
    _usage: _TokenUsage | None = None
    _finish_reason: str = ""

    @property
    def is_complete(self) -> bool:
        return bool(self._finish_reason or self._usage)

    def add_chunk(self, data: object) -> Iterator[TextDelta]:
        """Yield the text in the chunk `data`. Raises `ValidationError` if it has an unknown shape."""
        chunk = _Chunk.model_validate(data)
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or [])[:1]:
            self._finish_reason = choice.finish_reason or self._finish_reason
            has_output = self._text or self._calls
            if delta := choice.delta or (None if has_output else choice.message):
                for text_delta in self._add_delta(delta):
                    if text_delta.text:
                        (self._reasoning if text_delta.thought else self._text).append(text_delta.text)
                        yield text_delta

    def build_reply(self) -> ModelReply:
        usage = self._usage or _TokenUsage()
        return ModelReply(
            self._build_parts(),
            Usage(
                usage.prompt_tokens or 0,
                usage.completion_tokens or 0,
                (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0,
                usage.cost if isinstance(usage.cost, int | float) else None,
            ),
            truncated=self._finish_reason in ("length", "model_length"),
            refusal_reason=self._finish_reason if self._finish_reason in ("content_filter", "error") else "",
        )

    def _add_delta(self, delta: _Delta) -> Iterator[TextDelta]:
        fields = delta.extension_fields
        _merge_fields(self._extension_fields, fields)
        reasoning = (text for key in _REASONING_KEYS if isinstance(text := fields.get(key), str) and text)
        yield TextDelta(next(reasoning, ""), thought=True)
        for block in _convert_to_blocks(delta.content):
            for thinking_block in _convert_to_blocks(block.thinking):
                self._has_thinking_blocks = True
                yield TextDelta(thinking_block.text or "", thought=True)
            yield TextDelta(block.text or "")
        yield TextDelta(delta.refusal or "")
        for fragment in delta.tool_calls or ():
            self._add_call_fragment(fragment)
        if delta.function_call and not delta.tool_calls and (delta.function_call.name or self._calls):
            self._add_call_fragment(_CallFragment(function=delta.function_call))

    def _add_call_fragment(self, fragment: _CallFragment) -> None:
        """Extend a tool call. A second name starts a new call, since some servers use index 0 for all."""
        function = fragment.function or _Function()
        call = next((call for call in reversed(self._calls) if fragment.index in (None, call.index)), None)
        if call is None or (function.name and call.name and (not fragment.id or fragment.id != call.id)):
            self._calls.append(call := _PartialToolCall(fragment.index, fragment.id))
        call.id, call.name = call.id or fragment.id, function.name or call.name
        arguments = function.arguments or ""
        call.argument_fragments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        _merge_fields(call.extension_fields, fragment.extension_fields)

    def _build_parts(self) -> list[types.Part]:
        """Store unsigned fields on an output part, because a summary removes the reasoning parts."""
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        fields = dict(self._extension_fields)
        signed_fields = {key: fields.pop(key) for key in _SIGNED_KEYS if key in fields}
        if self._has_thinking_blocks:
            thinking_block = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
            fields["content"] = [thinking_block, *([{"type": "text", "text": text}] if text else [])]
        has_only_text = bool(text) and not self._calls
        parts = [
            types.Part(text=reasoning, thought=True, thought_signature=_encode_fields(signed_fields)),
            types.Part(text=text, thought_signature=_encode_fields(fields) if has_only_text else None),
        ]
        for call in self._calls:
            if call.extension_fields:
                fields[CALL_FIELDS_KEY] = call.extension_fields
            arguments = parse_tool_arguments("".join(call.argument_fragments))
            function_call = types.FunctionCall(id=call.id, name=call.name, args=arguments)
            parts.append(types.Part(function_call=function_call, thought_signature=_encode_fields(fields)))
            fields = {}
        return parts


def _convert_to_blocks(content: list[_ContentBlock] | str | None) -> list[_ContentBlock]:
    return [_ContentBlock(text=content)] if isinstance(content, str) else content or []


def _encode_fields(fields: Json) -> bytes | None:
    return json.dumps(fields).encode() if fields else None


def _merge_fields(fields: Json, update: Json) -> None:
    """Append reasoning text and list items to `fields`, merge objects, and replace other values."""
    for key, value in update.items():
        match fields.get(key), value:
            case str(previous), str() if key in _REASONING_KEYS:
                fields[key] = previous + value
            case list(items), list():
                for item in value:
                    _append_item(items, item)
            case dict(previous_fields), dict():
                _merge_fields(previous_fields, value)
            case _:
                fields[key] = value


def _append_item(items: list[object], item: object) -> None:
    """Append `item`, joining the fragments of an OpenRouter reasoning block, whose signature comes last."""
    match items[-1:], item:
        case [{"type": "reasoning.text"} as last], {"type": "reasoning.text"} if (
            isinstance(last, dict)
            and isinstance(item, dict)
            and last.get("index") == item.get("index")
            and not last.get("signature")
        ):
            text = f"{last.get('text') or ''}{item.get('text') or ''}"
            last |= {key: value for key, value in item.items() if value} | {"text": text}
        case _:
            items.append(item)
