"""Validates requests and responses against GitHub's published OpenAPI description."""

import json
import re
from functools import cache

from jsonschema import Draft4Validator, validators
from jsonschema.exceptions import best_match

from tests.support.required_programs import require_api_schema_file

_PLACEHOLDERS_BY_TYPE = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}


class SchemaViolationError(Exception):
    pass


@cache
def load_description():
    path = require_api_schema_file("@octokit/openapi/generated/api.github.com.json")
    return json.loads(path.read_bytes())


def find_operation(method, path):
    """Return the operation for `path`. A literal segment takes precedence over a parameter."""
    matches = [
        (template.count("{"), template)
        for template, pattern in _compile_templates(path.count("/"))
        if pattern.fullmatch(path) and method.lower() in load_description()["paths"][template]
    ]
    if not matches:
        raise SchemaViolationError("there is no such operation")
    return load_description()["paths"][min(matches)[1]][method.lower()]


def validate_request(operation, request):
    parameters = map(_resolve_reference, operation.get("parameters", ()))
    schemas = {item["name"]: item["schema"] for item in parameters if item["in"] == "query"}
    query = {
        name: int(value) if value.isdecimal() and name.endswith("page") else value
        for name, value in request.query.items()
    }
    _validate_value({"type": "object", "properties": schemas}, query)
    if request.body is not None or operation.get("requestBody", {}).get("required"):
        _validate_value(operation["requestBody"]["content"]["application/json"]["schema"], request.body)


def complete_response(operation, status, body):
    """Return `body`, validated, with a placeholder for each required property that it omits."""
    if str(status) not in operation["responses"]:
        raise SchemaViolationError(f"status {status} is not documented")
    schema = _resolve_reference(operation["responses"][str(status)])["content"]["application/json"]["schema"]
    body = _complete_value(schema, body)
    _validate_value(schema, body)
    return body


@cache
def _compile_templates(segment_count):
    templates = (template for template in load_description()["paths"] if template.count("/") == segment_count)
    return [(template, re.compile(re.sub(r"\{[^}]+\}", "[^/]+", template))) for template in templates]


def _resolve_reference(node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return load_description()["components"][section][name]


def _list_alternatives(schema):
    return [_resolve_reference(item) for item in schema.get("anyOf") or schema.get("oneOf") or ()]


def _complete_value(schema, value):
    schema = _resolve_reference(schema)
    if isinstance(value, list):
        return [_complete_value(schema.get("items", {}), item) for item in value]
    if not isinstance(value, dict):
        return value
    for alternative in _list_alternatives(schema):
        if value.keys() <= alternative.get("properties", {}).keys():
            return _complete_value(alternative, value)
    for part in schema.get("allOf", ()):
        value = _complete_value(part, value)
    properties = schema.get("properties", {})
    placeholders = {
        name: _build_placeholder(properties.get(name, {}))
        for name in schema.get("required", ())
        if name not in value
    }
    return placeholders | {
        name: _complete_value(properties.get(name, {}), item) for name, item in value.items()
    }


def _build_placeholder(schema):
    schema = _resolve_reference(schema)
    if schema.get("nullable"):
        return None
    if "enum" in schema:
        return schema["enum"][0]
    if alternatives := _list_alternatives(schema):
        return _build_placeholder(alternatives[0])
    return _complete_value(schema, _PLACEHOLDERS_BY_TYPE.get(schema.get("type"), {}))


def _validate_value(schema, value):
    if error := best_match(_StrictValidator(schema).iter_errors(value)):
        raise SchemaViolationError(f"{error.json_path}: {error.message[:300]}")


def _apply_reference(validator, reference, value, schema):
    yield from validator.descend(value, _resolve_reference(schema))


def _check_properties(validator, properties, value, schema):
    """Also reject an undocumented property, which would be an assumption that only the mock satisfies."""
    yield from Draft4Validator.VALIDATORS["properties"](validator, properties, value, schema)
    if properties and "additionalProperties" not in schema:
        yield from Draft4Validator.VALIDATORS["additionalProperties"](validator, False, value, schema)


def _check_all_parts(validator, parts, value, schema):
    """Validate each part without the properties that only the other parts document."""
    parts = [_resolve_reference(part) for part in parts]
    documented_names = {*part.get("properties", ()) for part in parts}
    for part in parts:
        other_names = documented_names.difference(part.get("properties", ()))
        if isinstance(value, dict):
            yield from validator.descend({name: value[name] for name in value.keys() - other_names}, part)
        elif value is not None or not schema.get("nullable"):
            yield from validator.descend(value, part)


def _allow_nullable(keyword):
    def check_keyword(validator, argument, value, schema):
        if value is not None or not schema.get("nullable"):
            yield from Draft4Validator.VALIDATORS[keyword](validator, argument, value, schema)

    return check_keyword


_StrictValidator = validators.extend(
    Draft4Validator,
    {"$ref": _apply_reference, "properties": _check_properties, "allOf": _check_all_parts}
    | {keyword: _allow_nullable(keyword) for keyword in ("type", "enum", "anyOf", "oneOf")},
)
