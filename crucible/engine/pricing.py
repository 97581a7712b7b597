"""Finds the models whose cost a budget could not count."""

from contextlib import suppress

from crucible.backends.runner import resolve_backend
from crucible.config.providers import ModelInfo
from crucible.config.schema import Config
from crucible.config.stations import Station
from crucible.errors import ConfigError, CrucibleError
from crucible.providers.catalog import find_model
from crucible.providers.model_selection import SelectedModel, select_model

# Claude Code reports the cost of any model. The others make no model call that Crucible can see.
_BACKENDS_WITHOUT_PRICES = ("claude", "command", "manual")


def require_priced_stations(config: Config, setting: str, stations: dict[str, Station]) -> None:
    """Raise `ConfigError` if the budget `setting` cannot count the model of one of the enabled `stations`."""
    for name, station in stations.items():
        if not station.disabled and (model_id := _find_unpriced_model(config, station)):
            raise _build_unpriced_error(setting, f"{model_id}, the model of station {name},")


def require_priced_model(setting: str, model: SelectedModel) -> None:
    if not _is_priced(model):
        raise _build_unpriced_error(setting, f"the model {model.ref}")


def _find_unpriced_model(config: Config, station: Station) -> str | None:
    """An agent CLI's default model is unknown here. Its dispatch stops at the first unpriced usage report."""
    model_id = station.model
    with suppress(CrucibleError):  # The dispatch reports a missing CLI or provider, and costs nothing.
        backend = resolve_backend(station)
        if backend == "model":
            model = select_model(config, "large", model_id)
            return None if _is_priced(model) else model.ref
        overrides = [*provider.models for provider in config.providers.values()]
        if model_id and backend not in _BACKENDS_WITHOUT_PRICES:
            return None if _has_prices(find_model(model_id, overrides)) else model_id
    return None


def _is_priced(model: SelectedModel) -> bool:
    return model.account.type == "claude-code" or _has_prices(model.info)


def _has_prices(model: ModelInfo | None) -> bool:
    return model is not None and None not in (model.cost_per_1m_in, model.cost_per_1m_out)


def _build_unpriced_error(setting: str, subject: str) -> ConfigError:
    return ConfigError(
        f"Cannot enforce {setting}: {subject} has no known price.",
        "Set its cost_per_1m_in and cost_per_1m_out under providers.ID.models (0 if it is free), "
        f"or remove {setting}.",
    )
