"""Trust records: a project's sensitive settings apply only if the operator accepted their exact values."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from crucible.config.layers import ConfigLayer
from crucible.config.paths import get_user_data_dir
from crucible.utils.json import Json, write_json

# Settings that change only what is displayed or logged.
_SAFE_KEY_PREFIXES = (("$schema",), ("options", "tui"), ("options", "progress"), ("options", "debug"))
# Settings that are safe only if true, because false would undo a restriction in the operator's config.
_RESTRICTING_KEYS = (("options", "disable_provider_auto_update"),)


def remove_sensitive_settings(layer: ConfigLayer) -> ConfigLayer:
    """Return a copy of `layer` with only the settings that do not require trust."""
    safe_values: Json = {}
    for key_path, value in _flatten_settings(layer.values):
        if _is_safe_setting(key_path, value):
            parent = safe_values
            for key in key_path[:-1]:
                parent = parent.setdefault(key, {})
            parent[key_path[-1]] = value
    return replace(layer, values=safe_values)


def get_sensitive_settings(layer: ConfigLayer) -> dict[str, Any]:
    """Return the settings that require trust, by dotted key.

    A key with special characters is quoted, so that it cannot collide with a nested key.
    """
    return {
        ".".join(map(_quote_key, key_path)): value
        for key_path, value in _flatten_settings(layer.values)
        if not _is_safe_setting(key_path, value)
    }


def is_trusted(path: Path, content: object) -> bool:
    """Return whether the operator has accepted `content` for the file or directory at `path`."""
    return _get_record_path(path, content).exists()


def is_layer_trusted(layer: ConfigLayer) -> bool:
    sensitive_settings = get_sensitive_settings(layer)
    return not sensitive_settings or is_trusted(layer.path, sensitive_settings)


def record_trust(path: Path, content: object) -> None:
    revoke_trust(path)
    write_json(_get_record_path(path, content), {"path": str(path)})


def revoke_trust(path: Path) -> None:
    for record_path in (get_user_data_dir() / "trust").glob(f"{_compute_digest(str(path))}-*"):
        record_path.unlink()


def _get_record_path(path: Path, content: object) -> Path:
    return get_user_data_dir() / "trust" / f"{_compute_digest(str(path))}-{_compute_digest(content)}.json"


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _quote_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key)


def _is_safe_setting(key_path: tuple[str, ...], value: object) -> bool:
    if key_path in _RESTRICTING_KEYS:
        return value is True
    return any(key_path[: len(prefix)] == prefix for prefix in _SAFE_KEY_PREFIXES)


def _flatten_settings(values: Json, prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and (value or not prefix):
            yield from _flatten_settings(value, (*prefix, key))
        else:
            yield (*prefix, key), value
