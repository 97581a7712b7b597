"""The `git_log` and `git_blame` tools. Neither prints a patch, which could contain a deleted secret."""

import asyncio

from pydantic import Field

from crucible.errors import UsageError
from crucible.git.command import Git
from crucible.supervisor.tools.base import SupervisorTool, ToolArguments, ToolCallContext, define_tool
from crucible.supervisor.tools.file_access import ProjectFileAccess
from crucible.supervisor.tools.pagination import PageArguments, format_page, truncate_lines

_LOG_OPTIONS = (
    *("--no-show-signature", "--no-color", "--name-status", "--date=short"),
    "--format=%n%h %ad %an: %s%n%w(0,4,4)%b%w(0,0,0)",
)
_TRUNCATION_NOTE = "[Truncated. Lower `limit`, or set `path`.]"


class GitLogArguments(ToolArguments):
    revision: str = Field("HEAD", description="A branch, a commit or a range such as main..topic.")
    path: str = Field("", description="Only commits that changed this file or directory.")
    message: str = Field("", description="Only commits whose message contains this text.")
    limit: int = Field(20, gt=0, le=200, description="The number of commits.")


class GitBlameArguments(PageArguments):
    path: str = Field(description="Relative to the project root.")


def build_git_history_tools(file_access: ProjectFileAccess) -> list[SupervisorTool]:
    """Return no tools for a project that is not a git repository."""
    if not (file_access.root / ".git").exists():
        return []
    git = Git(file_access.root, {"GIT_LITERAL_PATHSPECS": "1"})

    def read_lines(*args: str) -> list[str]:
        if any("\0" in arg for arg in args):
            raise UsageError("An argument contains a NUL character.")
        return git.read_bytes(*args).decode(errors="replace").split("\n")

    @define_tool("git_log", "List commits, newest first, with their messages and files.", GitLogArguments)
    async def show_log(args: GitLogArguments, context: ToolCallContext) -> str:
        filters = [f"--max-count={args.limit}", "--fixed-strings", "-i", f"--grep={args.message}"]
        paths = [args.path] if args.path else []
        output = await asyncio.to_thread(
            read_lines,
            "log",
            *_LOG_OPTIONS,
            *filters,
            "--end-of-options",
            args.revision or "HEAD",
            "--",
            *paths,
        )
        lines = [line for line in output if line.strip()]
        return truncate_lines(lines, len(lines), context.max_characters, _TRUNCATION_NOTE) or "No commits."

    @define_tool("git_blame", "Show the commit that last changed each line of a file.", GitBlameArguments)
    async def show_blame(args: GitBlameArguments, context: ToolCallContext) -> str:
        path = file_access.get_relative_path(await asyncio.to_thread(file_access.resolve_path, args.path))
        options = ("--no-textconv", "--no-progress", "--date=short")
        lines = await asyncio.to_thread(read_lines, "blame", *options, "--", path)
        return format_page(lines[:-1], args, context.max_characters)

    return [show_log, show_blame]
