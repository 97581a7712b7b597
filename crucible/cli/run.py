"""`crucible run`: runs one prompt, then exits."""

import select
import signal
import sys
from functools import partial
from typing import Any

import click

from crucible.cli.options import (
    CliCommand,
    approve_option,
    budget_option,
    continue_option,
    open_project,
    quiet_option,
    session_option,
    write_back_option,
)
from crucible.cli.output import echo
from crucible.cli.run_multi_repository import add_workspace_options, pop_workspace_options, run_in_workspace
from crucible.errors import UsageError
lazy from crucible.cli.engine_session import run_interruptibly
lazy from crucible.cli.run_prompt import PromptRequest, run_prompt
lazy from crucible.integrations.trackers import fetch_ticket_fields
lazy from crucible.supervisor.model_loader import import_agent

MAX_STDIN_BYTES = 10_000_000
_STDIN_NOTICE_DELAY_SECONDS = 5


@click.command(cls=CliCommand)
@click.argument("prompt_arguments", nargs=-1, metavar="[PROMPT]...")
@click.option("-m", "--model", metavar="[PROVIDER/]MODEL", help="Use this model for the supervisor.")
@click.option("--small-model", metavar="[PROVIDER/]MODEL", help="Use this model for summaries.")
@quiet_option
@click.option("-v", "--verbose", is_flag=True, help="Print the log to stderr.")
@click.option("--json", "as_json", is_flag=True, help="Print events as JSON, one per line.")
@approve_option
@budget_option
@continue_option
@session_option
@click.option(
    "--from", "ticket_ref", metavar="REF", help="Resolve a ticket: gh:OWNER/REPO#42, jira:KEY-1 or a URL."
)
@write_back_option
@add_workspace_options
def run(
    prompt_arguments: tuple[str, ...], ticket_ref: str | None, write_back: str | None, **options: Any
) -> None:
    """Run one prompt, then exit. Piped input is prepended to PROMPT, or is used as the prompt.

    The reply goes to stdout and progress to stderr. The tasks determine the exit code: 0 if all finished,
    1 if one failed or is stuck, 2 for a usage error, 3 if one needs your input, and 130 if interrupted.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until the event loop installs its handler.
    if workspace_options := pop_workspace_options(options):
        sys.exit(run_in_workspace(partial(_read_prompt, prompt_arguments), workspace_options))
    project = open_project(require_trust=True)
    prompt = _read_prompt(prompt_arguments)
    if ticket_ref is not None:
        options["ticket"] = ticket = fetch_ticket_fields(ticket_ref, project.config, write_back=write_back)
        prompt = f"Resolve the ticket {ticket['source']}, as one task.\n\n{prompt}".strip()
    elif write_back is not None:
        raise UsageError("--write-back requires a ticket.", "Add: --from REF")
    if not prompt and not options["resume"] and options["session_id"] is None:
        raise UsageError("There is no prompt.", 'Pass one, as in: crucible run "Why does the build fail?"')
    sys.exit(run_interruptibly(run_prompt(project, PromptRequest(prompt, **options))))


def _read_prompt(prompt_arguments: tuple[str, ...]) -> str:
    return "\n\n".join(filter(None, (_read_piped_input(), " ".join(prompt_arguments).strip())))


def _read_piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], 0)[0]:
        import_agent()  # Imports ADK while the writing process is still running.
        if not select.select([sys.stdin], [], [], _STDIN_NOTICE_DELAY_SECONDS)[0]:
            echo("Waiting for piped input. If there is none, add: < /dev/null", err=True)
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise UsageError(
            f"The piped input is longer than {MAX_STDIN_BYTES // 1_000_000} MB.",
            "Pipe only the relevant part.",
        )
    if b"\0" in data:
        raise UsageError("The piped input is not UTF-8 text: it contains a NUL byte.")
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").strip()
