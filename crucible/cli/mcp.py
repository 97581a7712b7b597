"""`crucible mcp`."""

from functools import partial
lazy from pathlib import Path

import click

from crucible.cli.mcp_servers import COMMANDS
from crucible.cli.options import CliGroup, get_global_flags, open_project
from crucible.errors import UsageError
lazy from crucible.cli.engine_session import run_interruptibly, start_engine
lazy from crucible.integrations.install.recursion_guard import is_inside_task
lazy from crucible.integrations.mcp_server import McpTaskServer, serve_no_tools


@click.command(cls=CliGroup, commands=COMMANDS, invoke_without_command=True)
@click.option(
    "--wait",
    "timeout_seconds",
    type=click.FloatRange(0, 86400),
    default=50,
    metavar="SECONDS",
    help="Wait this long for a task before a tool call reports that it is still running. The default is 50.",
)
def mcp(timeout_seconds: float) -> None:
    """Serve the task tools over MCP on stdio, so that another agent can be the supervisor.

    An MCP client cannot approve gates or grant waivers. A task waits at its gate for `crucible task ship`,
    unless `permissions.allowed_tools` in your user config contains `gate:ship`. `crucible install skill`
    registers this server with your agents.

    The subcommands manage the servers that Crucible itself connects to.
    """
    if click.get_current_context().invoked_subcommand:
        return
    flags = get_global_flags()
    if flags.yolo:
        raise UsageError(
            "--yolo would let an MCP client ship with no approval.",
            "Remove --yolo, and approve each task with: crucible task ship",
        )
    if flags.trust:
        raise UsageError(
            "--trust would apply to any config that an MCP client later writes, in any project.",
            "Remove --trust, and run: crucible trust",
        )
    if is_inside_task(Path.cwd()):
        run_interruptibly(serve_no_tools())
        return
    project = open_project(require_trust=False)  # Each tool call reports an untrusted config to the client.
    is_project_known = bool(flags.cwd or flags.data_dir or (project.root / ".git").exists())
    client_factory = partial(start_engine, quiet=True)
    server = McpTaskServer(
        project, client_factory, timeout_seconds, requires_project_argument=not is_project_known
    )
    run_interruptibly(server.serve_stdio())
