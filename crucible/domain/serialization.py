"""Converts domain values to and from stored JSON."""

from functools import cache
from typing import Any, cast

from pydantic import TypeAdapter


@cache
def _get_type_adapter(record_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)


def encode_json(record: object) -> str:
    """Serialize a dataclass, omitting default values. Renaming a stored field needs a migration."""
    record_type: Any = type(record)
    return _get_type_adapter(record_type).dump_json(record, by_alias=True, exclude_defaults=True).decode()


def decode_json[T](record_type: type[T], data: str) -> T:
    """Validate `data` as an instance of `record_type`, ignoring unknown keys."""
    record: T = _get_type_adapter(cast(Any, record_type)).validate_json(data)
    return record
