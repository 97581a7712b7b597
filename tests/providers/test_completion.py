import pytest

from crucible.errors import UsageError
from crucible.providers.completion import InvalidAnswerError, complete_prompt, search_web
from tests.providers.adk_agent import API_BY_PROVIDER
from tests.support.modelserver import Reply, build_scripted_policy

SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


async def test_completion_text_excludes_reasoning(select_mock_model, server):
    server.policy = build_scripted_policy(Reply(" A title\n", thinking="Let me see."))
    answer = await complete_prompt(select_mock_model("gemini"), "Name it.", system="Be brief.")
    assert (answer.text, answer.usage.input, answer.structured) == ("A title", 100, None)
    assert (server.requests[0].system, server.requests[0].user_text) == ("Be brief.", "Name it.")


@pytest.mark.parametrize("provider", API_BY_PROVIDER)
async def test_schema_violation_is_retried_once(select_mock_model, server, provider):
    server.policy = build_scripted_policy('{"count": "three"}', 'Here:\n```json\n{"count": 3}\n```')
    answer = await complete_prompt(select_mock_model(provider), "Count.", schema=SCHEMA)
    assert (answer.structured, answer.usage.input) == ({"count": 3}, 200)
    assert "$.count" in server.requests[1].user_text
    assert server.requests[0].output_schema == (None if provider == "anthropic" else SCHEMA)


async def test_repeated_schema_violation_raises_error_with_usage(select_mock_model, server):
    server.policy = build_scripted_policy("Three, I think.")
    with pytest.raises(InvalidAnswerError, match="not JSON") as exc_info:
        await complete_prompt(select_mock_model("openai"), "Count.", schema=SCHEMA)
    assert (len(server.requests), exc_info.value.usage.input) == (2, 200)


async def test_invalid_schema_raises_usage_error_without_fetching_refs(select_mock_model, server):
    with pytest.raises(UsageError, match="not valid"):
        await complete_prompt(select_mock_model("local"), "Count.", schema={"type": "integre"})
    server.policy = build_scripted_policy("3")
    with pytest.raises(UsageError, match="cannot be resolved"):
        await complete_prompt(
            select_mock_model("local"), "Count.", schema={"$ref": f"{server.url}/schema.json"}
        )
    assert [exchange.method for exchange in server.log] == ["POST"]


async def test_web_search_appends_sources(select_mock_model, server):
    server.policy = build_scripted_policy(
        Reply("It is 3.14.", sources={"Python": "https://example.com/python"}), "A guess."
    )
    answer = await search_web(select_mock_model("gemini"), "latest Python")
    assert answer.text == "It is 3.14.\n\nSources:\n- Python: https://example.com/python"
    assert server.requests[0].raw["tools"] == [{"googleSearch": {}}]
    assert "did not search" in (await search_web(select_mock_model("gemini"), "again")).text
    with pytest.raises(UsageError, match="cannot search"):
        await search_web(select_mock_model("openai"), "latest Python")
