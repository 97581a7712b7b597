"""`crucible work`."""

from collections.abc import Callable
from typing import Any
lazy import asyncio
lazy import logging

import click

from crucible.cli.options import (
    CliCommand,
    approve_option,
    budget_option,
    jobs_option,
    open_client,
    open_project,
    quiet_option,
)
from crucible.cli.output import echo, echo_json
from crucible.errors import UsageError
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.text import format_count
lazy from crucible.cli.background import fork_into_background, summarize_process
lazy from crucible.cli.engine_session import run_interruptibly, start_engine
lazy from crucible.cli.status import MAX_SECTION_ROWS, build_report, print_status
lazy from crucible.config.background_processes import register_process
lazy from crucible.config.project import Project
lazy from crucible.domain.task import DELIVERED_STATES, OPEN_STATES
lazy from crucible.engine.client import EngineClient, EngineOptions
lazy from crucible.engine.task_summary import compute_exit_code


@frozen_dataclass
class _WorkOptions:
    jobs: int | None
    lanes: tuple[str, ...]
    approve: tuple[str, ...]
    budget: float | None
    watch: bool
    scan: bool
    interactive: bool
    quiet: bool
    as_json: bool

    @property
    def engine_options(self) -> EngineOptions:
        return EngineOptions(
            is_interactive=self.interactive,
            approved_stations=self.approve,
            budget_usd=self.budget,
            job_limit=self.jobs,
        )


@click.command(cls=CliCommand)
@jobs_option
@click.option("--lane", "lanes", multiple=True, metavar="LANE", help="Run only this lane. May be repeated.")
@approve_option
@budget_option
@click.option(
    "-w", "--watch", is_flag=True, help="Keep running to process new tasks and track pull requests."
)
@click.option("--scan", is_flag=True, help="Before each pass, queue failing checks and TODO comments.")
@click.option("-i", "--interactive", is_flag=True, help="Prompt at each gate. Answers may be piped to stdin.")
@click.option(
    "--dry-run", is_flag=True, help="Show the order in which tasks would start, without running them."
)
@click.option("--detach", is_flag=True, help="Run in the background. `crucible stop` ends it.")
@quiet_option
@click.option("--json", "as_json", is_flag=True, help="Print events as JSON, one per line, then the status.")
def work(dry_run: bool, detach: bool, **option_values: Any) -> None:
    """Run the queued tasks, and resume interrupted ones. Several processes can share a project.

    The exit code is 0 if every task finished, 1 if one is stuck, 3 if one needs your input, and 130 if
    interrupted.
    """
    options = _WorkOptions(**option_values)
    if dry_run and (options.watch or options.scan):
        raise UsageError(
            "--dry-run cannot be combined with --watch or --scan.", "To preview a scan, run: crucible scan"
        )
    if detach and (dry_run or options.interactive):
        raise UsageError("--detach cannot be combined with --dry-run or --interactive.")
    project = open_project(require_trust=True)
    report_started = fork_into_background() if detach else None  # Before any thread or database connection.
    client = open_client(project, options.engine_options)
    _validate_lanes(client, options)
    if dry_run:
        _print_dry_run(client, options)
        return
    if report_started:
        run_interruptibly(_run_detached_queue(project, options, report_started))
        return
    try:
        exit_code = run_interruptibly(_run_queue(project, options))
    except click.Abort:
        exit_code = 130
    report = build_report(client, MAX_SECTION_ROWS)
    if options.as_json:
        echo_json({"type": "status", **report})
    else:
        print_status(client, report)
    click.get_current_context().exit(exit_code)


def format_waves(waves: list[list[tuple[str, str]]]) -> str:
    """Format waves of `(task_id, title)` pairs under numbered headings."""
    id_width = max((len(task_id) for wave in waves for task_id, _ in wave), default=0)
    return "\n".join(
        *(f"Wave {number}", *(f"  {task_id:{id_width}}  {title}" for task_id, title in wave))
        for number, wave in enumerate(waves, 1)
    )


async def _run_queue(project: Project, options: _WorkOptions) -> int:
    async with start_engine(
        project, options.engine_options, as_json=options.as_json, quiet=options.quiet
    ) as client:
        tasks = await client.queue.process_tasks(options.lanes, watch=options.watch, scan=options.scan)
        return compute_exit_code(tasks)


async def _run_detached_queue(
    project: Project, options: _WorkOptions, report_started: Callable[[], None]
) -> None:
    with register_process("work", project.data_dir) as registration:
        async with start_engine(project, options.engine_options, quiet=True) as client:
            if options.as_json:
                echo_json(summarize_process(registration.record))
            elif not options.quiet:
                echo(f"The queue is running in the background (pid {registration.record.pid}).")
                echo("To follow it, run `crucible status`. To end it, run `crucible stop`.")
            report_started()
            try:
                await client.queue.process_tasks(options.lanes, watch=options.watch, scan=options.scan)
            except Exception:
                logging.getLogger(__name__).exception("The detached queue failed")  # It has no stderr.
                raise


def _validate_lanes(client: EngineClient, options: _WorkOptions) -> None:
    """Reject an unknown lane, which would otherwise be indistinguishable from an empty queue."""
    if not options.lanes or options.watch:
        return
    entries = client.queries.list_queue_entries((*OPEN_STATES, *DELIVERED_STATES))
    known_lanes = sorted(
        {*client.project.config.limits.lanes, *(entry.lane for entry in entries if entry.lane)}
    )
    if unknown_lanes := [lane for lane in options.lanes if lane not in known_lanes]:
        raise UsageError(
            f"There is no lane {unknown_lanes[0]}.", f"The lanes are: {', '.join(known_lanes) or 'none'}."
        )


def _print_dry_run(client: EngineClient, options: _WorkOptions) -> None:
    waves, blocked_ids = asyncio.run(client.queue.preview_order(options.lanes))
    if options.as_json:
        echo_json({"waves": [[entry.id for entry in wave] for wave in waves], "blocked": blocked_ids})
        return
    echo(
        format_waves([[(entry.id, entry.title) for entry in wave] for wave in waves]) or "No task can start."
    )
    if blocked_ids:
        echo(
            f"{format_count(len(blocked_ids), 'task')} would stay blocked. For details, run: crucible status"
        )
