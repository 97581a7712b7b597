"""The request and reply types of a policy."""

import base64
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from crucible.utils.json import Json

Api = Literal["anthropic", "responses", "chat", "gemini"]
SseEvent = tuple[str | None, Json | str]  # SSE event name, data


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    schema: Json = field(default_factory=dict)
    namespace: str | None = None  # Responses only; echoed in calls automatically


@dataclass(frozen=True)
class ToolCall:
    name: str
    args: Json | str = field(default_factory=dict)  # str: input of a Responses freeform tool
    id: str = field(default_factory=lambda: generate_id("call"))


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    name: str
    text: str
    is_error: bool = False  # only Anthropic and Gemini carry this flag


@dataclass
class Message:
    role: Literal["user", "assistant"]
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)


@dataclass
class Request:
    api: Api
    model: str
    stream: bool
    raw: Json = field(repr=False)
    system: str = ""  # every system/developer message, wherever it appeared
    messages: list[Message] = field(default_factory=list)
    tools: dict[str, Tool] = field(default_factory=dict)
    output_schema: Json | None = None
    headers: dict[str, str] = field(default_factory=dict)
    arrived_at: float = 0.0

    @property
    def token_count(self) -> int:
        """An estimate of the number of input tokens."""
        return len(json.dumps(self.raw, ensure_ascii=False)) // 4

    @property
    def tool_results(self) -> list[ToolResult]:
        """The tool results after the last assistant message."""
        results: list[ToolResult] = []
        for message in reversed(self.messages):
            if message.role == "assistant":
                break
            results[:0] = message.results
        return results

    @property
    def user_text(self) -> str:
        """All user text. Agent CLIs add their own text, so search for a substring instead of comparing."""
        return "\n".join(message.text for message in self.messages if message.role == "user" and message.text)


@dataclass(frozen=True)
class Usage:
    input: int = 100  # includes `cached`; converted to each API's own convention
    output: int = 10
    cached: int = 0
    cache_written: int = 0  # Anthropic only; also included in `input`


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage = Usage()
    delay: float = 0.0  # seconds before the first byte
    disconnect_after_events: int | None = None  # the number of SSE events to send
    thinking: str = ""  # reasoning before the reply, signed where the API signs it
    sources: Mapping[str, str] = field(default_factory=dict)  # Gemini only: title -> URL of a search result
    truncated: bool = False  # the reply reached the output token limit


@dataclass(frozen=True)
class HttpError:
    """An HTTP error response, which is rendered in each API's own error format."""

    status: int
    message: str = ""
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0.0


CONTEXT_TOO_LONG = HttpError(400, code="context_length_exceeded")
Policy = Callable[[Request], Reply | HttpError | str]


@dataclass
class Exchange:
    arrived_at: float
    method: str
    path: str
    request: Request | None = None  # None: not a model call
    reply: Reply | HttpError | None = None
    status: int = 0
    finished_at: float | None = None


def generate_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def encode_payload(args: Json | str) -> str:
    return args if isinstance(args, str) else json.dumps(args)


def get_signature(api: Api) -> str:
    """Return the only reasoning signature that `api` accepts."""
    return base64.b64encode(f"signed by {api}".encode()).decode()
