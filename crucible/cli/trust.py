"""`crucible trust`."""

import json
import sys
import termios
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import click

from crucible.cli.options import CliCommand, open_client, open_project
from crucible.cli.output import echo
from crucible.config.project import Project, load_project
from crucible.config.trust import get_sensitive_settings, is_layer_trusted, revoke_trust
from crucible.utils.text import truncate_to_line
lazy from crucible.engine.plans.plan_file import read_plan


@click.command(cls=CliCommand)
@click.argument("plan_path", metavar="[PLAN]", type=click.Path(dir_okay=False), required=False)
@click.option("--revoke", is_flag=True, help="Revoke the trust instead of granting it.")
@click.option("--ask", is_flag=True, help="Ask for confirmation after showing the settings.")
def trust(plan_path: str | None, revoke: bool, ask: bool) -> None:
    """Trust this project and its current config, or the commands and hosts in the file PLAN."""
    project = open_project(require_trust=False)
    path = Path(plan_path).resolve() if plan_path else project.root
    if revoke:
        revoke_trust(path)
        if not plan_path:
            for layer in project.trustable_layers:
                revoke_trust(layer.path)
        echo(f"{path} is no longer trusted.")
        return
    if plan_path:
        project.require_trust()
        task_ids = (row.id for row in open_client(project).queries.list_task_rows())
        plan = read_plan(path, project.config, task_ids, skip_existing=True)
        print_sensitive_settings(path, plan.sensitive_settings)
        if ask:
            _require_confirmation("Trust this plan and these settings?")
        plan.record_trust()
    else:
        _review_untrusted_settings(project)
        if ask:
            _require_confirmation("Trust this project and these settings?")
        project.record_trust()
    echo(f"Trusted {path}. A change to its sensitive settings requires trusting it again.")


def _require_confirmation(question: str) -> None:
    if sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Typeahead must not confirm trust.
    if not click.confirm(question, err=True):
        click.get_current_context().exit(1)


def print_sensitive_settings(path: Path, settings: Mapping[str, object]) -> None:
    if settings:
        echo(f"{path} sets:", err=True)
    for key, value in settings.items():
        echo(f"  {key} = {_format_setting_value(key, value)}", err=True)


def _review_untrusted_settings(project: Project) -> None:
    """Print the untrusted settings. Raises `ConfigError` if the config would be invalid with them."""
    load_project(replace(project.flags, trust=True))
    for layer in project.trustable_layers:
        if not is_layer_trusted(layer):
            print_sensitive_settings(layer.path, get_sensitive_settings(layer))


def _format_setting_value(key: str, value: object) -> str:
    """Mask literal credentials and truncate prompts. A command is never truncated: its end may be harmful."""
    text = json.dumps(value, ensure_ascii=False)
    if key.endswith((".api_key", ".token")) and "$" not in text:
        return "(a key)"
    return truncate_to_line(text, 200) if key.startswith("stations.") and key.endswith(".prompt") else text
