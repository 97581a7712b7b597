"""A scripted model server on loopback.

Speaks Anthropic Messages, OpenAI Responses, OpenAI Chat Completions and Gemini
generateContent, streamed (SSE) or not, with tool calls. A policy function computes each reply:

    def policy(request: Request) -> Reply | HttpError | str:
        if request.tool_results:
            return "done"
        return Reply(calls=[ToolCall("Bash", {"command": "ls"})])

    with ModelServer(policy) as server:
        ...                 # point a client at server.url
        server.requests     # model calls; server.log also has probes and unknown paths

Policies run concurrently, one thread per connection. If one raises, the client gets a 400
(which clients do not retry for long) and the `with` block raises on exit, so a failed assertion
in a policy fails the test. Times are time.monotonic(). Credential headers are never stored.

A request that the real provider would reject (see validation.py) also gets a 400 and fails the test.
If `server.context_window` is set, a longer request gets the provider's overflow error, and
is recorded in `server.overflows`.
"""

from tests.support.modelserver.server import ModelServer, build_scripted_policy
from tests.support.modelserver.types import (
    CONTEXT_TOO_LONG,
    Api,
    Exchange,
    HttpError,
    Message,
    Policy,
    Reply,
    Request,
    Tool,
    ToolCall,
    ToolResult,
    Usage,
)

__all__ = [
    "CONTEXT_TOO_LONG",
    "Api",
    "Exchange",
    "HttpError",
    "Message",
    "ModelServer",
    "Policy",
    "Reply",
    "Request",
    "Tool",
    "ToolCall",
    "ToolResult",
    "Usage",
    "build_scripted_policy",
]
