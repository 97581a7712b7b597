"""`crucible demo`: the real engine and supervisor on a sample project, with a scripted model and agents."""

import sys

import click

from crucible.cli.options import CliCommand, get_global_flags, json_option
lazy from crucible.cli.demo.runner import run_demo


@click.command(cls=CliCommand)
@json_option
def demo(as_json: bool) -> None:
    """Run a demo in which a check catches a false claim of success, and the fix is reviewed and shipped.

    The demo runs in a temporary directory. It needs no API key or network, and ignores your settings.
    """
    sys.exit(run_demo(yolo=get_global_flags().yolo, as_json=as_json))
