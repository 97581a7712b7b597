"""Rebuilds Linear's GraphQL schema from its SDK, which publishes the schema as TypeScript declarations."""

import re
from functools import cache

import graphql

from tests.support.required_programs import require_api_schema_file

_TYPE_PATTERN = re.compile(r"(?m)^type (\w+)(?:\$\d+)? = (?:[\w$]+ & )*\{\n((?:  .*\n)*)\};")
_ENUM_PATTERN = re.compile(r"(?m)^declare enum (\w+)(?:\$\d+)? \{\n((?:  .*\n)*)\}")
_FIELD_PATTERN = re.compile(r"(?m)^  (?!__)(\w+)(\??): (.*);$")


class _SchemaBuilder:
    """Converts only the fields in `field_names`, because the whole schema takes seconds to build."""

    def __init__(self, field_names):
        self._field_names, self._types = field_names, {}
        self._declarations, self._enums = _read_declarations()

    def get_named_type(self, name):
        if name not in self._types:
            self._types[name] = self._build_named_type(name)
        return self._types[name]

    def _build_named_type(self, name):
        if name in self._enums:
            return graphql.GraphQLEnumType(
                name, {value: value for value in re.findall(r'= "(\w+)"', self._enums[name])}
            )
        if name not in self._declarations:
            return graphql.specified_scalar_types.get(name) or graphql.GraphQLScalarType(name)
        if "__typename" in self._declarations[name]:
            return graphql.GraphQLObjectType(name, lambda: self._build_output_fields(name))
        return graphql.GraphQLInputObjectType(
            name, lambda: self._build_inputs(name, graphql.GraphQLInputField)
        )

    def _build_output_fields(self, name):
        fields = {
            field: graphql.GraphQLField(
                self._parse_type(text),
                self._build_inputs(f"{name}{field[0].upper()}{field[1:]}Args", graphql.GraphQLArgument),
            )
            for field, _, text in _FIELD_PATTERN.findall(self._declarations[name])
            if field in self._field_names
        }
        return fields or {"_unused": graphql.GraphQLField(graphql.GraphQLString)}

    def _build_inputs(self, name, input_class):
        return {
            field: input_class(self._parse_type(f"Maybe<{text}>" if optional else text))
            for field, optional, text in _FIELD_PATTERN.findall(self._declarations.get(name, ""))
            if field in self._field_names or not optional
        }

    def _parse_type(self, text):
        if match := re.fullmatch(r"(?:Input)?Maybe<(.*)>", text):
            return graphql.get_nullable_type(self._parse_type(match[1]))
        if match := re.fullmatch(r"Array<(.*)>", text):
            return graphql.GraphQLNonNull(graphql.GraphQLList(self._parse_type(match[1])))
        return graphql.GraphQLNonNull(self.get_named_type(re.match(r'(?:Scalars\[")?(\w+)', text)[1]))


@cache
def _read_declarations():
    text = require_api_schema_file("@linear/sdk/dist/index-*.d.mts").read_text()
    return dict(_TYPE_PATTERN.findall(text)), dict(_ENUM_PATTERN.findall(text))


def build_linear_schema(request_text):
    """Return the part of the schema whose field names occur in `request_text`."""
    builder = _SchemaBuilder(set(re.findall(r"\w+", request_text)))
    roots = map(builder.get_named_type, ("Query", "Mutation"))
    return graphql.GraphQLSchema(*roots, assume_valid=True)
