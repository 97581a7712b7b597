"""Detects tests that have no assertion, or only assertions that cannot fail."""

import re
from collections.abc import Iterator
from functools import partial

lazy from tree_sitter import Node

from crucible.analysis.risk.changes import RiskFinding, SourceChange, build_finding
from crucible.analysis.syntax import (
    FUNCTION_TYPES,
    SourceFile,
    find_enclosing_function,
    get_field_text,
    get_function_name,
    get_text,
    list_attributes,
)
from crucible.utils.text import truncate_to_line

# Calls whose names follow the conventions for assertion helpers count in every language.
_HELPER_CALL = rb"\b\w*(?i:assert|expect|verif)\w*|\b_?(?i:check|compare|ensure|must|test|run_?test)\w*!?\("
_ASSERTION_PATTERNS = {
    "python": _HELPER_CALL + rb"|\b(?:raises|warns|deprecated_call|fail|fnmatch_lines|snapshot)\b|\braise\b",
    "javascript": _HELPER_CALL
    + rb"|\.(?:should|to[A-Z]\w*Snapshot)\b|\bt\.(?!test|log|diagnostic|end|pass)\w+[(.]"
    + rb"|\bthrow\b|\bdone\b(?!\(\))"
    + rb"|(?<![.\w])(?:ok|\w*[eE]quals?|throws|rejects|match|fail|should\w*|doesNot\w+|[gG]etBy\w+)\(",
    "go": _HELPER_CALL + rb"|\b(?:t\.(?:Error|Fatal|Fail)|require\.|panic\()|[(,]\s*t\s*[,)]",
    "rust": _HELPER_CALL + rb"|\b(?:panic|unreachable|\w*eq\w*)!|\.(?:unwrap\w*|success|failure)\(|\?[;.)]",
}
_LITERAL = rb"(?:[Tt]rue|\d+|\"\w*\"|'\w*')"
_TAUTOLOGY_PATTERN = (
    rb"assert(?:True|\.ok|\.True|!)?[ (]+(?:t, *)?(?:%b|([\w.]+) *===? *\1) *(?:[,)#]|\r?\n|$)" % _LITERAL
    + rb"|assert\.?(?:_eq!|\w*Equals?|equal)\((?:t, *)?([\w.\"']+), *\2\)|expect\(%b\)\.to(?:Be|Equal|\.)"
    % _LITERAL
    + rb"|expect\(([\w.]+)\)\.to(?:Be|Equal|StrictEqual)\(\3\)|expect\(\w+(?:\([^()]*\))?\) *;"
)
_MAX_HELPER_DEPTH = 3


def find_tests_without_assertions(change: SourceChange) -> list[RiskFinding]:
    is_type_test = ".test-d." in change.file.name  # It passes if it compiles.
    if is_type_test or not (change.file.is_test or change.new.language == "rust"):
        return []
    return change.find_new(_iterate_tests_without_assertions)


def _iterate_tests_without_assertions(source: SourceFile) -> Iterator[RiskFinding]:
    if not (tests := list(_iterate_tests(source))):
        return
    helpers = {get_function_name(function).encode(): function for function in source.functions}
    has_assertion = partial(_has_assertion, source, helpers, {})
    for name, function in tests:
        if not has_assertion(function) and not any(source.find_comments(rb"@ts-expect-error", function)):
            message = f"Test `{truncate_to_line(name, 80)}` has no assertion that can fail."
            yield build_finding("no_assertion", source, function, name, message)


def _iterate_tests(source: SourceFile) -> Iterator[tuple[str, Node]]:
    """Yield the name and the function of each test."""
    if source.language == "javascript":
        for _, node in source.find_code(rb"(?<![.\w$])(?:it|test)(?=[(.])"):
            call = node
            while call.parent and call.parent.type in ("member_expression", "call_expression"):
                call = call.parent
            argument_list = call.child_by_field_name("arguments")
            arguments = argument_list.named_children if argument_list else []
            callbacks = [argument for argument in arguments[1:] if argument.type in FUNCTION_TYPES]
            if callbacks and not re.search(
                r"\.(?:describe|step|todo|fail)", get_field_text(call, "function")
            ):
                yield get_text(arguments[0]).strip("\"'`"), callbacks[0]
    elif source.language == "rust":
        for _, node in source.find_code(rb"#\[(?:\w+::)?test\b"):
            item = node.parent
            while item and item.type != "function_item":
                item = item.next_named_sibling
            if item and not any("should_panic" in get_text(attribute) for attribute in list_attributes(item)):
                yield get_function_name(item), item
    else:
        pattern = rb"def test" if source.language == "python" else rb"func Test\w*\(t \*testing\.T\)"
        for _, node in source.find_code(pattern):
            function = node.parent
            if not function or not function.parent or find_enclosing_function(function.parent):
                continue
            if not any("fixture" in get_text(decorator) for decorator in list_attributes(function)):
                yield get_function_name(function), function


def _has_assertion(
    source: SourceFile, helpers: dict[bytes, Node], results: dict[Node, bool], function: Node, depth: int = 0
) -> bool:
    """Return whether `function`, or one of the `helpers` that it calls, asserts. `results` is a cache."""
    body = function.child_by_field_name("body")
    if body is None or depth > _MAX_HELPER_DEPTH or function in results:
        return results.get(function, False)
    results[function] = False  # Ends a recursion.
    tautologies = re.compile(_TAUTOLOGY_PATTERN).finditer(source.content, *body.byte_range)
    ignored_offsets = {*range(*match.span()) for match in tautologies}
    results[function] = any(
        match.start() not in ignored_offsets and not _is_variable(source, match)
        for match, _ in source.find_code(_ASSERTION_PATTERNS[source.language], body)
    ) or any(
        _has_assertion(source, helpers, results, helpers[match[0]], depth + 1)
        for match, _ in source.find_code(rb"\b\w+(?=\()", body)
        if match[0] in helpers
    )
    return results[function]


def _is_variable(source: SourceFile, match: re.Match[bytes]) -> bool:
    """Return whether `match` is a name such as `expected` that is not called."""
    is_name = match[0] not in (b"assert", b"raise", b"throw", b"done") and re.fullmatch(rb"\w+", match[0])
    return bool(is_name) and source.content[match.end() : match.end() + 1] not in (
        b"(",
        b".",
        b"!",
        b"<",
        b":",
    )
