"""Converts tool names and parameter schemas to the subset that every provider accepts."""

import hashlib
import re
from typing import Any

from crucible.utils.json import Json

_VALID_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_COMBINATOR_KEYWORDS = ("allOf", "anyOf", "oneOf")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", *_COMBINATOR_KEYWORDS)


def sanitize_tool_name(name: str) -> str:
    """Return a valid tool name. A modified name ends with a digest of `name`, which prevents collisions."""
    if _VALID_NAME_PATTERN.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'^(?![A-Za-z_])|[^A-Za-z0-9_-]', '_', name)[:55]}_{digest}"


def sanitize_parameter_schema(schema: Json) -> Json:
    """Return `schema` with a plain object at the root, as Anthropic and OpenAI require, and array `items`."""
    root: Json = _add_missing_array_items(schema)
    properties = root.get("properties") or {}
    for keyword in _COMBINATOR_KEYWORDS:
        for branch in root.pop(keyword, ()):
            if isinstance(branch, dict):
                properties = {**branch.get("properties", {}), **properties}
    for keyword in ("$schema", "enum", "const", "not"):
        root.pop(keyword, None)
    return {**root, "type": "object", "properties": properties}


def _add_missing_array_items(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_add_missing_array_items(subschema) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            result[keyword] = _add_missing_array_items(value)
        elif keyword in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: _add_missing_array_items(subschema) for name, subschema in value.items()}
    schema_type = schema.get("type")
    if "array" in (schema_type if isinstance(schema_type, list) else [schema_type]):
        result.setdefault("items", {})
    return result
