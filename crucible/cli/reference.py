"""`crucible schema`, `dirs` and `completion`."""

lazy import json

import click
lazy from click.shell_completion import get_completion_class

from crucible.cli.options import CliCommand, json_option
from crucible.cli.output import echo, echo_json
lazy from crucible.config.paths import get_user_config_dir, get_user_data_dir
lazy from crucible.config.schema import Config

_JSON_SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"


@click.command(cls=CliCommand)
@click.option("--json", is_flag=True, hidden=True, expose_value=False)  # The output is always JSON.
def schema() -> None:
    """Print the JSON Schema of crucible.json."""
    click.echo(json.dumps({"$schema": _JSON_SCHEMA_DIALECT, **Config.model_json_schema()}, indent=2))


@click.command(cls=CliCommand)
@click.argument("kind", type=click.Choice(["config", "data"]), required=False)
@json_option
def dirs(kind: str | None, as_json: bool) -> None:
    """Print the user's config and data directories, or one of them."""
    directories = {"config": get_user_config_dir(), "data": get_user_data_dir()}
    if kind:
        directories = {kind: directories[kind]}
    if as_json:
        echo_json(directories)
    else:
        echo("\n".join(map(str, directories.values())))


@click.command(cls=CliCommand)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish", "powershell"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a shell completion script. To load it in bash, run: eval "$(crucible completion bash)"."""
    completion_class = get_completion_class(shell)
    assert completion_class is not None
    click.echo(completion_class(ctx.find_root().command, {}, "crucible", "_CRUCIBLE_COMPLETE").source())
