"""Other tests depend on the model server's request validation, so each rule is tested here."""

import httpx2
import pytest

USER_MESSAGE = {"role": "user", "content": "Hi"}
TOOL_USE_MESSAGE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "a", "name": "t", "input": {}}],
}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}
THINKING_MESSAGE = {
    "role": "assistant",
    "content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}],
}
CALL_WITHOUT_ID = {
    "role": "assistant",
    "tool_calls": [{"id": "", "function": {"name": "t", "arguments": "{}"}}],
}
GEMINI_PATH = "models/gemini-3-flash:generateContent"
GEMINI_TEXT = {"role": "user", "parts": [{"text": "Hi"}]}
GEMINI_CALL = {"role": "model", "parts": [{"functionCall": {"name": "t"}}]}
GEMINI_RESULT = {"role": "user", "parts": [{"functionResponse": {"name": "t"}}]}


@pytest.mark.parametrize(
    ("path", "body", "expected_violation"),
    [
        (
            "messages",
            {"messages": [USER_MESSAGE, TOOL_USE_MESSAGE, USER_MESSAGE]},
            "not immediately followed by its result",
        ),
        ("messages", {"messages": [{"role": "user", "content": [TOOL_RESULT]}]}, "matches no call"),
        (
            "messages",
            {"messages": [USER_MESSAGE, {"role": "assistant", "content": "So"}]},
            "end with the user",
        ),
        ("messages", {"messages": [USER_MESSAGE, THINKING_MESSAGE, USER_MESSAGE]}, "not signed by Anthropic"),
        ("messages", {"messages": [USER_MESSAGE], "tools": [{"name": "we ird"}]}, "tool name"),
        ("messages", {"messages": [USER_MESSAGE], "tools": [{"name": "t"}] * 2}, "not unique"),
        ("chat/completions", {"messages": [USER_MESSAGE, CALL_WITHOUT_ID]}, "call id"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "no call"),
        (GEMINI_PATH, {"contents": [GEMINI_TEXT, GEMINI_CALL, GEMINI_RESULT]}, "lacks its thoughtSignature"),
        (GEMINI_PATH, {"contents": [GEMINI_CALL, GEMINI_RESULT]}, "immediately follow a user turn"),
    ],
)
def test_invalid_request_is_rejected(server, path, body, expected_violation):
    response = httpx2.post(f"{server.url}/v1/{path}", json={"model": "m", **body}, trust_env=False)
    assert response.status_code == 400
    assert expected_violation in str(server.errors.pop())


def test_request_exceeding_context_window_is_rejected_and_recorded(server):
    server.context_window = 100
    body = {"model": "m", "messages": [{"role": "user", "content": "word " * 100}]}
    assert "prompt is too long" in httpx2.post(f"{server.url}/v1/messages", json=body, trust_env=False).text
    assert server.overflows == server.requests
