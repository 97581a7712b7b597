"""Finds, reads, merges and saves config files."""

import json
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError
lazy import yaml

from crucible.config.base import KeyPath, find_unknown_keys, format_key_path
from crucible.config.paths import expand_home, get_user_config_dir, get_user_data_dir
from crucible.config.schema import Config
from crucible.config.stations import (
    has_misplaced_front_matter,
    is_subagent_file,
    quote_free_text_settings,
    split_front_matter,
)
from crucible.errors import ConfigError
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.json import Json, write_json
lazy from crucible.config.mcp_json import convert_mcp_servers, read_mcp_file
lazy from crucible.config.subagents import convert_subagent_settings, list_unconverted_tools

CONFIG_FILE_NAME = "crucible.json"
MAX_CONFIG_BYTES = 1_000_000
_SCHEMA_REMEDY = "Run `crucible schema` to list the valid keys."


@frozen_dataclass
class ConfigLayer:
    path: Path
    values: Json  # Each `prompt_file` is inlined as `prompt`, so that trust covers its contents.
    warnings: tuple[str, ...] = ()


def get_saved_settings_path() -> Path:
    return get_user_data_dir() / CONFIG_FILE_NAME


def find_user_config_files() -> list[Path]:
    candidates = (get_user_config_dir() / CONFIG_FILE_NAME, get_saved_settings_path())
    return [path for path in candidates if path.is_file()]


def find_project_config_files(cwd: Path) -> Iterator[Path]:
    """Yield the config files from the file system root down to `cwd`, in ascending precedence."""
    user_files = {path.resolve() for path in find_user_config_files()}
    for directory in reversed((cwd, *cwd.parents)):
        for path in (directory / f".{CONFIG_FILE_NAME}", directory / CONFIG_FILE_NAME):
            if path.is_file() and path.resolve() not in user_files:
                yield path


def read_layer(path: Path) -> ConfigLayer:
    """Read and validate a config file, inlining prompt files and expanding checks given as strings."""
    values = _read_config_file(path)
    if "mcpServers" in values:
        servers = convert_mcp_servers(values.pop("mcpServers"), f"{path}: mcpServers")
        values = merge_settings({"mcp": servers}, values)
    warnings = _validate_settings(values, path)
    for name, station in values.get("stations", {}).items():
        if prompt_file := station.get("prompt_file"):
            station_path = path.parent / expand_home(prompt_file)
            settings, prompt = _read_station_file(station_path, f"{path}: stations.{name}.prompt_file")
            if is_subagent_file(settings):
                if "tools" not in station.get("options", {}):
                    warnings += _describe_unconverted_tools(settings, station_path, name)
                settings = convert_subagent_settings(settings, station.get("backend"))
            warnings += _validate_settings({"stations": {name: settings}}, station_path)
            values["stations"][name] = merge_settings(settings, {**station, "prompt": prompt})
    if "checks" in values:
        values["checks"] |= {
            name: {"command": check} for name, check in values["checks"].items() if isinstance(check, str)
        }
    return ConfigLayer(path, values, warnings)


def read_mcp_layer(path: Path) -> ConfigLayer:
    """Read and validate another tool's list of MCP servers."""
    values = {"mcp": read_mcp_file(path)}
    _validate_settings(values, path)
    for name, server in values["mcp"].items():
        required_key = "command" if server.get("type", "stdio") == "stdio" else "url"
        if not (server.get(required_key) or server.get("disabled")):
            raise ConfigError(f"{path}: the server {name} requires a command or a URL.")
    return ConfigLayer(path, values)


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Json:
    """Merge objects recursively. Every other value in `overrides`, lists included, replaces the base's."""
    merged = dict(base)
    for key, value in overrides.items():
        are_both_objects = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_settings(merged[key], value) if are_both_objects else value
    return merged


def save_settings(changes: Json, path: Path | None = None) -> Path:
    """Merge `changes` into the config file at `path`, which defaults to the settings that the UI saves."""
    path = path or get_saved_settings_path()
    values = merge_settings(_read_config_file(path) if path.exists() else {}, changes)
    _validate_settings(values, path)
    write_json(path, values)
    return path


def delete_mcp_server(name: str, path: Path) -> None:
    values = _read_config_file(path)
    for key in values.keys() & {"mcp", "mcpServers"}:
        values[key] = {
            other: server for other, server in values[key].items() if other.replace("_", "-") != name
        }
    write_json(path, values)


def describe_validation_errors(error: ValidationError) -> list[tuple[KeyPath, str]]:
    """Return each error's key path and message. Input values are omitted, because they may be secrets."""

    def simplify_message(message: str) -> str:
        message = message.removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
        return message.partition(" or instance of")[0].replace("tuple", "list")

    return [(details["loc"], simplify_message(details["msg"])) for details in error.errors()]


def _read_config_file(path: Path) -> Json:
    def reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> Json:
        values: Json = {}
        for key, value in pairs:
            if (first_value := values.setdefault(key, value)) is not value and first_value != value:
                raise ConfigError(f'{path}: duplicate key "{key}" has different values.', "Remove one entry.")
        return values

    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(
                f"{path} exceeds {MAX_CONFIG_BYTES:,} bytes.", "Move long prompts to `prompt_file`."
            )
        data = path.read_bytes()
        values = json.loads(data, object_pairs_hook=reject_conflicting_keys) if data.strip() else {}
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}:{error.lineno}:{error.colno} is not valid JSON: {error.msg}.",
            "Use straight double quotes, and remove comments and trailing commas.",
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read: {error}.", "Save it as UTF-8 JSON.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} does not contain a JSON object.", _SCHEMA_REMEDY)
    return values


def _validate_settings(values: Json, path: Path) -> tuple[str, ...]:
    """Return a warning per unknown key. Raises `ConfigError` for an invalid value or a probable typo."""
    try:
        unknown_keys = list(find_unknown_keys(Config.model_validate(values)))
        errors = [
            (key_path, f'is not a key; did you mean "{suggestion}"?')
            for key_path, suggestion in unknown_keys
            if suggestion
        ]
    except ValidationError as error:
        if _normalize_enum_values(values, error):
            return _validate_settings(values, path)
        errors = [(key_path, f"{message}.") for key_path, message in describe_validation_errors(error)]
    if errors:
        lines = (f"{path}: {format_key_path(key_path)}: {message}" for key_path, message in errors)
        raise ConfigError("\n".join(lines), _SCHEMA_REMEDY)
    return tuple(
        f"{path}: {format_key_path(key_path)} is not a known key, and is ignored."
        for key_path, _ in unknown_keys
    )


def _describe_unconverted_tools(settings: Json, path: Path, station_name: str) -> tuple[str, ...]:
    if not (entries := list_unconverted_tools(settings)):
        return ()
    return (
        f"{path}: these tool entries have no equivalent, and grant nothing: {', '.join(entries)}. "
        f"Set stations.{station_name}.options.tools. MCP tools come only from stations.{station_name}.mcp.",
    )


def _normalize_enum_values(values: Json, error: ValidationError) -> bool:
    """Lowercase the enum values that `error` rejected, in place, and return whether any changed.

    All valid enum values are lowercase, so "Codex" is unambiguous.
    """
    has_changed = False
    for details in error.errors():
        (*parent_keys, key), value = details["loc"], details["input"]
        is_enum_value = details["type"] == "literal_error" and isinstance(value, str) and key != "[key]"
        if is_enum_value and value != value.strip().lower():
            parent: Any = reduce(getitem, parent_keys, values)  # type: ignore[arg-type]
            parent[key], has_changed = value.strip().lower(), True
    return has_changed


def _parse_station_text(text: str) -> tuple[Any, str]:
    try:
        return split_front_matter(text)
    except yaml.YAMLError:
        return split_front_matter(quote_free_text_settings(text))


def _read_station_file(path: Path, key: str) -> tuple[Any, str]:
    """Return the front matter and the prompt of a file in the format of the built-in stations."""
    try:
        if not path.is_file():
            raise ConfigError(f"{key}: file not found: {path}.", "Use a path relative to the config file.")
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{key}: {path} exceeds {MAX_CONFIG_BYTES:,} bytes.", "Shorten the prompt.")
        settings, prompt = _parse_station_text(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{key}: {path} cannot be read: {error}.", "Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(
            f"{key}: the front matter of {path} is not valid YAML: {getattr(error, 'problem', error)}.",
            'Indent with spaces, and quote values that contain ": ".',
        ) from None
    # Ignoring unterminated front matter would silently change the role `judge` to the default, `write`.
    if not settings and prompt.startswith("---"):
        raise ConfigError(f"{key}: the front matter of {path} is unterminated.", "End it with a `---` line.")
    if not settings and has_misplaced_front_matter(prompt):
        raise ConfigError(
            f"{key}: the front matter of {path} is not at the start of the file.",
            "Move the `---` block to the first line, or put it in a code block if it is an example.",
        )
    if not prompt:
        raise ConfigError(f"{key}: {path} contains no prompt.", "Add a prompt, or remove `prompt_file`.")
    return settings, prompt
