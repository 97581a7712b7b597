"""`crucible projects`."""

import click

from crucible.cli.options import CliCommand, json_option
from crucible.cli.output import echo, echo_json, echo_table
from crucible.cli.tables.model import OutputTable, build_columns
from crucible.utils.time_format import format_iso_time, format_local_time
lazy from crucible.config.known_projects import list_known_projects


@click.command(cls=CliCommand)
@json_option
def projects(as_json: bool) -> None:
    """List the projects in which Crucible has run, most recently used first."""
    known_projects = list_known_projects()
    if as_json:
        echo_json(
            [
                {**project._asdict(), "last_used": format_iso_time(project.last_used)}
                for project in known_projects
            ]
        )
    elif known_projects:
        rows = [
            [project.path, format_local_time(project.last_used), project.data_dir]
            for project in known_projects
        ]
        echo_table(OutputTable(build_columns("path", "last used", "data"), rows))
    else:
        echo("Crucible has not run in any project yet.")
