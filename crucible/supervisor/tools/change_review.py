"""The `review_change` tool, which the supervisor and `crucible mcp` share. It cannot post a comment."""

from pydantic import Field

from crucible.engine.client import EngineClient
from crucible.supervisor.tools.base import SupervisorTool, ToolArguments, ToolCallContext, define_tool
from crucible.utils.text import truncate_middle


class ReviewChangeArguments(ToolArguments):
    target: str = Field("", description="A branch, a range or a pull request's number. Default: HEAD.")
    base: str = Field("", description="The branch to compare with. Default: the default branch.")


def build_change_review_tool(client: EngineClient) -> SupervisorTool:
    @define_tool(
        "review_change",
        "Run the checks and judges on commits that a person wrote, and return a report. Nothing is changed.",
        ReviewChangeArguments,
        "delegation",
    )
    async def review_change(args: ReviewChangeArguments, context: ToolCallContext) -> str:
        report = await client.reviews.review_target(args.target, args.base)
        return truncate_middle(report.text, context.max_characters)

    return review_change
