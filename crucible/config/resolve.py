"""Merges config layers into one `Config`, and validates the constraints that span several settings."""

from collections.abc import Iterator, Sequence
from functools import reduce

from crucible.config.base import KeyPath, format_key_path
from crucible.config.layers import ConfigLayer, merge_settings
from crucible.config.schema import Config
from crucible.config.stations import Station, load_builtin_stations
from crucible.errors import ConfigError
from crucible.utils.json import Json

_STANDARD_ROUTE = ["build", "docs", ["review", "verify"], "ship"]
_BUILTIN_ROUTES = {
    "quick": ["build", "review", "ship"],
    "standard": _STANDARD_ROUTE,
    "full": ["design", "draft", "inspect", *_STANDARD_ROUTE],
    "fix": ["reproduce", *_STANDARD_ROUTE],
}


def resolve_config(layers: Sequence[ConfigLayer]) -> Config:
    """Merge `layers`, in ascending precedence, over the built-in stations and routes."""
    defaults: Json = {"stations": load_builtin_stations(), "routes": _BUILTIN_ROUTES}
    values = reduce(merge_settings, (layer.values for layer in layers), defaults)

    def build_error(key_path: KeyPath, message: str) -> ConfigError:
        section, name = key_path[:2]
        sources = (layer.path for layer in reversed(layers) if name in layer.values.get(str(section), {}))
        source = next(sources, "the built-in settings")
        return ConfigError(f"{source}: {format_key_path(key_path)}: {message}.")

    def resolve_station(name: str, descendants: tuple[str, ...] = ()) -> Json:
        station: Json = values["stations"][name]
        parent = station.get("extends")
        if parent is None:
            return station
        if parent not in values["stations"]:
            raise build_error(("stations", name, "extends"), f'"{parent}" is not a station')
        if parent in (*descendants, name):
            raise build_error(("stations", name, "extends"), f'"{parent}" creates an inheritance cycle')
        return merge_settings({**resolve_station(parent, (*descendants, name)), "disabled": False}, station)

    stations = {name: resolve_station(name) for name in values["stations"]}
    config = Config.model_validate({**values, "stations": stations})
    if errors := [*_find_station_errors(config), *_find_route_errors(config), *_find_missing_values(config)]:
        raise build_error(*errors[0])
    return config


def _find_station_errors(config: Config) -> Iterator[tuple[KeyPath, str]]:
    for name, station in config.stations.items():
        key_path = ("stations", name)
        if {station.backend, *station.fallback} & {"command", "acp"} and not station.command:
            yield (*key_path, "command"), "is required by the `command` and `acp` backends"
        if station.role == "write" and station.mode == "plan":
            yield (*key_path, "options", "mode"), "a station with the role `write` cannot run in plan mode"
        if station.reproduces and station.role != "write":
            yield (*key_path, "reproduces"), "requires the role `write`"
        yield from (((*key_path, "escalation"), message) for message in _find_escalation_errors(station))
        for prerequisite in station.requires:
            if prerequisite not in config.stations or prerequisite == name:
                yield (*key_path, "requires"), f'"{prerequisite}" is not another station'
        for server in station.mcp:
            if server not in config.mcp:
                yield (*key_path, "mcp"), f'"{server}" is not defined under `mcp`'


def _find_escalation_errors(station: Station) -> Iterator[str]:
    if station.escalation and not (station.is_code_writer or station.role == "advise"):
        yield "applies only to a station that has repair rounds: one that writes code or advises"
    for level in station.escalation:
        if not level.model_dump(exclude_defaults=True):
            yield "each level must override a setting, such as `model`"
        if level.options.mode not in (None, station.mode):
            yield "a level cannot change `options.mode`"
        if level.backend in ("command", "acp") and not (level.command or station.command):
            yield f"the backend {level.backend} requires `command`"
        if level.backend == "model" and station.role == "write":
            yield "the backend model cannot edit files"


def _find_route_errors(config: Config) -> Iterator[tuple[KeyPath, str]]:
    for name, stages in config.routes.items():
        key_path = ("routes", name)
        station_names = [*stage for stage in stages]
        if unknown_names := [station for station in station_names if station not in config.stations]:
            yield key_path, f'"{unknown_names[0]}" is not a station (available: {", ".join(config.stations)})'
            continue
        roles = [[config.stations[station].role for station in stage] for stage in stages]
        if not station_names or len(set(station_names)) < len(station_names):
            yield key_path, "must list at least one station, with no duplicates (copy one with `extends`)"
        if any(len(stage) > 1 and {"write", "deliver"} & set(stage) for stage in roles):
            yield key_path, "only stations with the role `advise` or `judge` can run in parallel"
        writers = [config.stations[item] for item in station_names if config.stations[item].role == "write"]
        if any(writer.reproduces for writer in (*writers[1:], *writers[-1:])):
            yield key_path, "a station with `reproduces` must be the first writer, and another must follow it"
        if any("deliver" in stage for stage in roles[:-1]):
            yield key_path, "the station with the role `deliver` must come last"


def _find_missing_values(config: Config) -> Iterator[tuple[KeyPath, str]]:
    for name, check in config.checks.items():
        if not check.command.strip():
            yield ("checks", name, "command"), "is required"
        if check.cwd.split("/")[0] == "..":
            yield ("checks", name, "cwd"), "is outside the repository"
    for name, server in config.mcp.items():
        key, value = ("command", server.command) if server.type == "stdio" else ("url", server.url)
        if not value and not server.disabled:
            yield ("mcp", name, key), f"is required by a server of type {server.type}"
    for name, language_server in config.lsp.items():
        if not language_server.command:
            yield ("lsp", name, "command"), "is required"
