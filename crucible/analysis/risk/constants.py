"""Recognizes constant expressions, and function bodies that only return one."""

lazy from tree_sitter import Node

from crucible.analysis.syntax import COMMENT_TYPES, STRING_TYPES, get_text, list_statements

NUMBER_TYPES = frozenset({"integer", "float", "number", "int_literal", "float_literal", "integer_literal"})
_KEYWORD_TYPES = frozenset(
    {"true", "false", "none", "null", "undefined", "nil", "boolean_literal", "unit_expression"}
)
_COMPOSITE_TYPES = frozenset(
    {
        *("list", "tuple", "set", "dictionary", "array", "object", "pair", "expression_list"),
        *(
            "unary_operator",
            "unary_expression",
            "binary_operator",
            "binary_expression",
            "parenthesized_expression",
        ),
        *("array_expression", "tuple_expression", "composite_literal", "literal_value", "literal_element"),
    }
)
_TYPE_TYPES = frozenset({"slice_type", "map_type", "array_type", "type_identifier", "property_identifier"})
_RUST_WRAPPERS = frozenset({"Ok", "Some", "String::from", "String::new", "Vec::new", "Default::default"})
_MAX_DEPTH = 8


def is_constant(node: Node, depth: int = 0) -> bool:
    """Return whether the expression `node` consists only of literals."""
    children = [child for child in node.named_children if child.type not in _TYPE_TYPES | COMMENT_TYPES]
    if node.type in STRING_TYPES:
        return not any(child.type in ("interpolation", "template_substitution") for child in children)
    if node.type == "call_expression":
        function, arguments = children[0], children[-1].named_children
        if get_text(function).endswith((".to_string", ".to_owned", ".into")):
            return function.named_children[0].type in STRING_TYPES
        return get_text(function) in _RUST_WRAPPERS and _are_constant(arguments, depth)
    if node.type in _COMPOSITE_TYPES:
        return _are_constant(children, depth)
    return node.type in NUMBER_TYPES | _KEYWORD_TYPES or get_text(node) in ("None", "vec![]")


def _are_constant(nodes: list[Node], depth: int) -> bool:
    return depth < _MAX_DEPTH and all(is_constant(node, depth + 1) for node in nodes)


def get_constant_result(body: Node | None) -> Node | None:
    """Return the constant that the first statement of `body` returns, or None if it does something else."""
    statements = list_statements(body)
    if not statements:
        return None
    node = statements[0]
    if node.type == "expression_statement" and node.children[0].type == "return_expression":
        node = node.children[0]
    if node.type in ("return_statement", "return_expression") and node.named_children:
        node = node.named_children[0]
    return node if is_constant(node) else None
