"""A real ADK agent with one tool, whose model can change between turns."""

from google.adk import Agent, Runner
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.models.llm_request import LlmRequest
from google.adk.sessions import InMemorySessionService
from google.genai.types import Content, Part

from crucible.providers.llm import build_llm
from tests.support.modelserver import Reply, ToolCall

API_BY_PROVIDER = {"gemini": "gemini", "anthropic": "anthropic", "openai": "responses", "local": "chat"}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def generate_addition_reply(request):
    if request.tool_results:
        return Reply(
            "The sums are " + " and ".join(result.text for result in request.tool_results), thinking="Done."
        )
    calls = [ToolCall("add", {"a": 1, "b": 2}), ToolCall("add", {"a": 30, "b": 40})]
    return Reply("Let me add those.", calls, thinking="Two sums are required.")


class AgentSession:
    def __init__(self):
        self.session_service = InMemorySessionService()

    async def send_message(self, model, text):
        llm = build_llm(model)
        agent = Agent(name="adder", model=llm, tools=[add], instruction="Be exact.")
        runner = Runner(
            app_name="test", agent=agent, session_service=self.session_service, auto_create_session=True
        )
        config = RunConfig(streaming_mode=StreamingMode.SSE)
        turn = runner.run_async(
            user_id="u", session_id="s", new_message=build_user_content(text), run_config=config
        )
        events = [event async for event in turn]
        await llm.close()
        return events


def build_user_content(*parts):
    return Content(role="user", parts=[Part(text=part) if isinstance(part, str) else part for part in parts])


def get_response_text(response):
    return "".join(part.text for part in response.content.parts if part.text and not part.thought)


async def request_response(model, *contents, retry_messages=None, **request):
    """Send one request, and return its final response."""
    llm = build_llm(model, (retry_messages if retry_messages is not None else []).append)
    try:
        responses = llm.generate_content_async(
            LlmRequest(contents=list(contents) or [build_user_content("Hi")], **request)
        )
        [response] = [response async for response in responses]
    finally:
        await llm.close()
    return response
