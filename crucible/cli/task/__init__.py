"""`crucible task`."""

import click

from crucible.cli.options import CliGroup
from crucible.cli.task import control, create, export, plans, query, worktree

COMMANDS = [
    *create.COMMANDS,
    *plans.COMMANDS,
    *query.COMMANDS,
    *worktree.COMMANDS,
    *control.COMMANDS,
    *export.COMMANDS,
]


@click.group(cls=CliGroup, commands=COMMANDS)
def task() -> None:
    """Add, inspect, ship, unblock and export tasks."""
