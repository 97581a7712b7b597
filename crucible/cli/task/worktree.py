"""`task path` and `task open`."""

import os
lazy import subprocess

import click

from crucible.cli.options import CliCommand, json_option
from crucible.cli.output import echo_json
from crucible.cli.task.query import open_reconciled_client, task_argument


@click.command(cls=CliCommand)
@task_argument
@json_option
def path(task_id: str, as_json: bool) -> None:
    """Print the path of a task's worktree."""
    queries = open_reconciled_client().queries
    directory = queries.get_worktree_path(task_id)
    if as_json:
        echo_json({"id": queries.get_task(task_id).id, "worktree": str(directory)})
    else:
        click.echo(os.fsencode(directory))


@click.command("open", cls=CliCommand)
@task_argument
@click.option("--shell", is_flag=True, help="Start $SHELL in the worktree instead.")
def open_worktree(task_id: str, shell: bool) -> None:
    """Open a task's worktree in $VISUAL or $EDITOR. Your edits become part of its change."""
    directory = open_reconciled_client().queries.get_worktree_path(task_id)
    if shell:
        subprocess.run([os.environ.get("SHELL") or "/bin/sh"], cwd=directory, check=False)
    else:
        click.edit(filename=str(directory))


COMMANDS = [path, open_worktree]
