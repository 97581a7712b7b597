"""`crucible gc`: deletes the artifacts, snapshots and caches that finished tasks leave."""

from dataclasses import asdict
lazy import asyncio

import click

from crucible.cli.options import CliCommand, json_option, open_client, open_project
from crucible.cli.output import echo, echo_json
from crucible.utils.disk_usage import format_bytes
from crucible.utils.text import format_count
lazy from crucible.config.base import parse_duration


def _parse_age(_ctx: click.Context, _parameter: click.Parameter, text: str) -> float:
    try:
        seconds = float(parse_duration(text))
    except ValueError:
        seconds = -1
    if seconds < 0:
        raise click.BadParameter(f"{text!r} is not a duration such as 30d, 12h or 0.")
    return seconds


@click.command(cls=CliCommand)
@click.option(
    "--older-than",
    "min_age_seconds",
    metavar="DURATION",
    default="14d",
    show_default=True,
    callback=_parse_age,
    help="Keep what was used more recently than this, such as 30d, 12h or 0.",
)
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Show what would be deleted.")
@json_option
def gc(min_age_seconds: float, is_dry_run: bool, as_json: bool) -> None:
    """Delete the artifacts, snapshots and saved ignored files of finished tasks, and idle caches.

    The tasks stay listed and auditable, but a discarded task can no longer be restored.
    """
    client = open_client(open_project(require_trust=True))
    garbage = asyncio.run(client.records.collect_garbage(min_age_seconds, is_dry_run=is_dry_run))
    if as_json:
        echo_json({**asdict(garbage), "dry_run": is_dry_run})
    elif garbage.task_ids or garbage.artifact_bytes or garbage.cache_bytes:
        echo(
            f"{'Would delete' if is_dry_run else 'Deleted'} {format_bytes(garbage.artifact_bytes)} of "
            f"artifacts and {format_count(garbage.ref_count, 'snapshot ref')} of "
            f"{format_count(len(garbage.task_ids), 'finished task')}, "
            f"and {format_bytes(garbage.cache_bytes)} of caches."
        )
    else:
        echo("Nothing is old enough to delete. To include recent data, pass --older-than.")
