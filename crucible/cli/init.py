"""`crucible init`."""

import click

from crucible.cli.options import CliCommand, json_option, open_project
from crucible.cli.output import echo, echo_json
lazy from crucible.engine.project_init import initialize_project_config


@click.command(cls=CliCommand)
@json_option
def init(as_json: bool) -> None:
    """Generate a crucible.json for this project.

    Adds the detected checks, setup command and language server. For agent CLIs that are logged
    in, it adds a cheap-first builder and a reviewer that is at least as strong. Existing values
    are preserved.
    """
    result = initialize_project_config(open_project(require_trust=False))
    if as_json:
        echo_json({"path": result.path, "written": result.written, "trusted": result.trusted})
    else:
        echo("\n".join(result.report))
