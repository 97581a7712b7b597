"""`crucible scan`."""

from typing import Literal

import click

from crucible.actions import format_with_actions
from crucible.cli.options import CliCommand, json_option, open_project
from crucible.cli.output import echo, echo_json, echo_table, echo_warning
from crucible.cli.tables.model import OutputTable, build_columns
from crucible.utils.text import format_count
lazy from crucible.cli.engine_session import run_interruptibly, start_engine
lazy from crucible.domain.events import Event, Notice
lazy from crucible.utils.json import Json

type ScanKind = Literal["checks", "marks"]


@click.command(cls=CliCommand)
@click.option("--apply", is_flag=True, help="Queue a task for each finding that does not have one.")
@click.option(
    "--only",
    type=click.Choice(["checks", "marks"]),
    help="Scan only for failing checks (checks) or for TODO and FIXME comments (marks).",
)
@json_option
def scan(apply: bool, only: ScanKind | None, as_json: bool) -> None:
    """Find failing checks and TODO or FIXME comments. Repeated scans never create duplicate tasks."""
    findings = run_interruptibly(_scan_project(only, apply))
    if as_json:
        echo_json(findings)
    elif new_findings := [finding for finding in findings if finding["new"]]:
        rows = [
            [finding["task_id"] or "new", finding["source"], finding["title"]] for finding in new_findings
        ]
        echo_table(OutputTable(build_columns("task", "where", "title"), rows))
        task_count = format_count(len(new_findings), "task")
        if apply:
            echo(f"Queued {task_count}. Run: crucible work")
        else:
            echo(f"To queue {task_count}, run: crucible scan --apply")
    elif findings:
        echo(f"Nothing new: {len(findings):,} found, and each already has a task.")
    else:
        echo("Nothing found.")


async def _scan_project(only: ScanKind | None, apply: bool) -> list[Json]:
    async with start_engine(open_project(require_trust=True), quiet=True) as client:
        with client.subscribe_to_local_events(_print_warning_event):
            findings = await client.queue.scan_project(only)
        return [
            {
                "kind": finding.kind,
                "title": finding.spec.label,
                "source": finding.spec.source,
                "new": finding.task_id is None,
                "task_id": await client.queue.queue_finding(finding) if apply else finding.task_id,
            }
            for finding in findings
        ]


def _print_warning_event(event: Event) -> None:
    if isinstance(event, Notice) and event.level == "warning":
        echo_warning(format_with_actions(event.text, event.actions))
