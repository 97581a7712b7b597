"""Parses a YAML or JSON file into plain values with line numbers, within size and depth limits."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from crucible.config.base import KeyPath
from crucible.errors import ConfigError

MAX_NESTING_DEPTH = 40
# Both limits apply after alias expansion.
MAX_VALUES = 2_000_000
MAX_CHARACTERS = 50_000_000
_LOADER_CLASS = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")
_JSON_LITERAL_PATTERN = re.compile(
    r"true|false|True|False|TRUE|FALSE|-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d{1,3})?"
)


class PlainScalar(str):
    """An unquoted scalar. It remains a string, which preserves the id `no`, the title `1.10` and dates."""


@dataclass
class YamlDocument:
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    duplicate_keys: list[tuple[int, KeyPath]] = field(default_factory=list)  # With line numbers.

    def get_line_number(self, key_path: KeyPath) -> int:
        """Return the line of `key_path`, or of its nearest ancestor that is in the file."""
        prefixes = (key_path[:length] for length in range(len(key_path), 0, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), 1)


def read_yaml_document(data: bytes, file_name: str) -> YamlDocument:
    try:
        return (
            _read_json_document(data, file_name)
            if file_name.lower().endswith(".json")
            else _DocumentReader(data, file_name).read_document()
        )
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file_name}:{error.lineno}: invalid JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigError(
            f"{file_name}:{mark.line + 1 if mark else 1}: invalid YAML: {error.problem}.",
            'Indent with spaces, and quote any string that starts with * or contains ": ".',
        ) from None
    except yaml.YAMLError, ValueError:
        raise ConfigError(f"{file_name} is not a valid text file.", "Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{file_name} exceeds the maximum nesting depth of {MAX_NESTING_DEPTH}.") from None


def convert_plain_scalars(value: Any) -> Any:
    """Convert unquoted numbers and booleans, for values that are sent as JSON."""
    if isinstance(value, dict):
        return {key: convert_plain_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_plain_scalars(item) for item in value]
    if isinstance(value, PlainScalar):
        is_literal = _JSON_LITERAL_PATTERN.fullmatch(value) and math.isfinite(json.loads(value.lower()))
        return json.loads(value.lower()) if is_literal else str(value)
    return value


def _read_json_document(data: bytes, file_name: str) -> YamlDocument:
    """Take values from `json`, and line numbers from the YAML parser after masking the text it rejects."""
    text = data.decode(json.detect_encoding(data))
    value = json.loads(text)
    document = _DocumentReader(
        re.sub(r"\\u[dD]|[\t\x7f-\x9f\u2028\u2029\ufffe\uffff]", " ", text), file_name
    ).read_document()
    document.value = value
    return document


class _Anchor(NamedTuple):
    value: Any
    value_count: int
    character_count: int
    height: int


class _DocumentReader:
    """Builds values from parser events, because a PyYAML loader would expand aliases without a limit."""

    def __init__(self, source: bytes | str, file_name: str) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(source, _LOADER_CLASS)
        self._file_name = file_name
        self._document = YamlDocument()
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = self._character_count = self._max_depth = 0

    def read_document(self) -> YamlDocument:
        document_count = 0
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._read_node(event, ())) is not None:
                if (document_count := document_count + 1) > 1:
                    raise self._build_error(
                        event, "a second document starts here. A plan must be a single document."
                    )
                self._document.value = value
        return self._document

    def _read_node(self, event: yaml.Event, key_path: KeyPath) -> Any:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                hint = "If this is a glob, quote it."
                raise self._build_error(event, f"the alias *{event.anchor} is undefined or recursive. {hint}")
            anchor = self._anchors[event.anchor]
            self._record_size(
                event, anchor.value_count, anchor.character_count, len(key_path) + anchor.height
            )
            return anchor.value
        start_value_count, start_character_count = self._value_count, self._character_count
        outer_max_depth, self._max_depth = self._max_depth, 0
        value = self._read_content(event, key_path)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value,
                self._value_count - start_value_count,
                self._character_count - start_character_count,
                self._max_depth - len(key_path),
            )
        self._max_depth = max(outer_max_depth, self._max_depth)
        return value

    def _read_content(self, event: yaml.NodeEvent, key_path: KeyPath) -> Any:
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._build_error(event, f"the tag {event.tag} is not supported. Quote the string.")
        self._record_size(
            event, 1, len(event.value) if isinstance(event, yaml.ScalarEvent) else 0, len(key_path)
        )
        if isinstance(event, yaml.ScalarEvent):
            if event.style or event.tag:
                return event.value
            return None if event.value in _NULL_LITERALS else PlainScalar(event.value)
        if isinstance(event, yaml.MappingStartEvent):
            return self._read_mapping(key_path)
        items: list[Any] = []
        while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
            self._document.lines[(*key_path, len(items))] = _get_line_number(item)
            items.append(self._read_node(item, (*key_path, len(items))))
        return items

    def _read_mapping(self, key_path: KeyPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._build_error(key, "a key must be a string. Quote any string that starts with {.")
            child_path = (*key_path, key.value)
            self._record_size(key, 0, len(key.value), len(key_path))
            self._document.lines[child_path] = _get_line_number(key)
            value = self._read_node(next(self._events), child_path)
            if key.value == "<<" and not key.style:
                for defaults in value if isinstance(value, list) else [value]:
                    if not isinstance(defaults, dict):
                        raise self._build_error(key, "<< requires a mapping or a list of mappings.")
                    merged = defaults | merged
                continue
            if key.value in explicit:
                self._document.duplicate_keys.append((_get_line_number(key), child_path))
            explicit[key.value] = value
        return merged | explicit

    def _record_size(self, event: yaml.Event, value_count: int, character_count: int, depth: int) -> None:
        self._value_count += value_count
        self._character_count += character_count
        self._max_depth = max(self._max_depth, depth)
        if depth > MAX_NESTING_DEPTH:
            raise self._build_error(
                event, f"the value exceeds the maximum nesting depth of {MAX_NESTING_DEPTH}."
            )
        if self._value_count > MAX_VALUES or self._character_count > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise self._build_error(event, f"after alias expansion, the plan exceeds {limits}.")

    def _build_error(self, event: yaml.Event, text: str) -> ConfigError:
        return ConfigError(f"{self._file_name}:{_get_line_number(event)}: {text}")


def _get_line_number(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
