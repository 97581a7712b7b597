"""`task export`."""

import sys
lazy import shutil
lazy import tempfile

import click

from crucible.cli.options import CliCommand, output_option
from crucible.cli.output import echo, open_output
from crucible.cli.task.query import open_reconciled_client, task_argument
from crucible.errors import RefusedError, UsageError
lazy from crucible.utils.redaction import redact
lazy from crucible.utils.text import strip_control_characters


@click.command(cls=CliCommand)
@task_argument
@click.option(
    "--format",
    "export_format",
    type=click.Choice(["patch", "bundle", "prompt"]),
    default="patch",
    show_default=True,
    help="Export in this format.",
)
@output_option
def export(task_id: str, export_format: str, output_path: str) -> None:
    """Export a task as a patch for `git apply`, a bundle for `audit`, or a prompt for another agent."""
    client = open_reconciled_client()
    task = client.queries.get_task(task_id)
    is_terminal = output_path == "-" and sys.stdout.isatty()
    if export_format == "bundle" and is_terminal:
        raise UsageError("Cannot write a tar.gz bundle to a terminal.", f"Add: -o {task.id}.tar.gz")
    if export_format == "patch" and not task.files:
        raise RefusedError(f"Cannot export a patch: {task.id} has no changes.")
    with tempfile.TemporaryFile() as buffer:  # The output file is opened only after the export succeeds.
        if export_format == "bundle":
            client.records.export_bundle(task.id, buffer)
        elif export_format == "patch":
            client.records.export_patch(task.id, buffer)
        else:
            buffer.write(redact(client.records.export_prompt(task.id)).encode())
        buffer.seek(0)
        with open_output(output_path) as file:
            if is_terminal:
                file.writelines(
                    strip_control_characters(line.decode(errors="replace")).encode() for line in buffer
                )
            else:
                shutil.copyfileobj(buffer, file)
    if output_path != "-":
        echo(f"Wrote {output_path}.", err=True)


COMMANDS = [export]
