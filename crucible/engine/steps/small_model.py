"""Selects a cheaper model for the station that only writes the commit message."""

from crucible.backends.runner import resolve_backend
from crucible.config.stations import Station

# Aliases that each CLI resolves for its own account and provider. The other CLIs have none.
_SMALL_MODEL_ALIASES = {"claude": "haiku", "gemini": "flash"}


def apply_small_model(station: Station) -> Station:
    """Return `station` with a small model, if it is a read-only delivery station that configures none."""
    if (station.role, station.mode) != ("deliver", "plan") or station.model or station.options.effort:
        return station
    backend = resolve_backend(station)
    if backend == "codex":
        return station.model_copy(update={"options": station.options.model_copy(update={"effort": "low"})})
    return station.model_copy(update={"model": _SMALL_MODEL_ALIASES.get(backend)})
