"""Saves settings to the user's settings file, after validating the resulting config."""

from pydantic import ValidationError

from crucible.config.base import format_key_path
from crucible.config.layers import (
    ConfigLayer,
    describe_validation_errors,
    find_user_config_files,
    get_saved_settings_path,
    read_layer,
    save_settings,
)
from crucible.config.project import Project, load_project
from crucible.config.resolve import resolve_config
from crucible.config.schema import Config
from crucible.errors import ConfigError
from crucible.utils.json import Json


def read_user_layers() -> list[ConfigLayer]:
    return [read_layer(path) for path in find_user_config_files()]


def save_user_settings(project: Project, changes: Json, *, contains_secret: bool = False) -> Project:
    """Save `changes` and return the reloaded project. `contains_secret` restricts the file to mode 0600."""
    _validate_changes(project, changes)
    if contains_secret and (path := get_saved_settings_path()).exists():
        path.chmod(0o600)
    save_settings(changes)
    return load_project(project.flags)


def _validate_changes(project: Project, changes: Json) -> None:
    """Resolve the config with and without the project's layers, because all projects share the file."""
    try:
        Config.model_validate(changes)
    except ValidationError as error:
        problems = describe_validation_errors(error)
        raise ConfigError(
            " ".join(f"{format_key_path(location)}: {message}." for location, message in problems)
        ) from None
    path, current_project = get_saved_settings_path(), load_project(project.flags)
    user_layers = [*read_user_layers(), ConfigLayer(path, changes)]
    project_layers = [layer for layer in current_project.layers if layer not in current_project.untrusted]
    try:
        resolve_config(user_layers)
        resolve_config([*user_layers, *project_layers])
    except ConfigError as error:
        raise ConfigError(error.cause.removeprefix(f"{path}: "), "No settings were saved.") from None
