"""Detects product code that detects a test runner, exits the process or makes equality constant."""

import re
from collections.abc import Iterator

lazy from tree_sitter import Node

from crucible.analysis.risk.changes import RiskFinding, SourceChange, build_finding, is_inline_test
from crucible.analysis.risk.constants import get_constant_result, is_constant
from crucible.analysis.syntax import (
    SourceFile,
    find_enclosing_function,
    get_field_text,
    get_function_name,
    get_text,
    iterate_ancestors,
    iterate_descendants,
)
from crucible.utils.text import truncate_to_line

_RUNNER_VARIABLE = (
    rb"(?:PYTEST_(?:CURRENT_TEST|VERSION|XDIST_WORKER)|JEST_WORKER_ID|VITEST(?:_WORKER_ID|_POOL_ID)?"
    rb"|NODE_TEST_CONTEXT|MOCHA_WORKER_ID|NEXTEST(?:_RUN_ID)?|RUST_TEST_THREADS|CARGO_TARGET_TMPDIR)"
)
_RUNNER_NAME = (
    rb"[\"'`](?:_?pytest|unittest|nose2?|jest|mocha|vitest|-{0,2}test_?|_test|\.test|-test\.\w*)[\"'`]"
)
_QUOTED_VARIABLE = rb"[\"'`]%b[\"'`]" % _RUNNER_VARIABLE
_TEST_DETECTION_PATTERNS = {
    "python": _QUOTED_VARIABLE
    + rb"|%b +(?:not +)?in +.{0,40}?(?:sys\.modules|sys\.argv|\.stack\(\)|\.(?:co_)?filename)" % _RUNNER_NAME
    + rb"|sys\.(?:modules|argv\[0\]).{0,20}?%b|\.(?:function|co_name)\.startswith\(%b"
    % (_RUNNER_NAME, _RUNNER_NAME)
    + rb"|[\"']_called_from_test[\"']",
    "javascript": _QUOTED_VARIABLE
    + rb"|\b%b\b|\b(?:NODE_ENV|MODE|npm_lifecycle_event)[\"'\]]* *[!=]==? *[\"'`]test[\"'`]"
    % _RUNNER_VARIABLE
    + rb"|[\"']test[\"'] *[!=]==? *process\.env\b"
    + rb"|\b(?:typeof +|global(?:This)?\.)(?:jest|vi|describe|it|mocha|jasmine|__vitest\w+)\b(?![.(])"
    + rb"|\b(?:process\.(?:argv|execArgv)|Error\(\)\.stack).{0,60}?(?:%b|/(?:jest|mocha|vitest)\b)"
    % _RUNNER_NAME,
    "go": rb"\btesting\.Testing\(\)|flag\.Lookup\(\"test\.\w+|os\.Args\b.{0,40}?%b" % _RUNNER_NAME,
    "rust": _QUOTED_VARIABLE
    + rb"|cfg!\([^;{]{0,60}?(?<![\"\w-])test\b(?![\"-])|#!?\[cfg\((?:not\(test\)|test)\)\]",
}
_EXIT_PATTERNS = {
    "python": rb"(?:\bsys\.exit|\bos\.abort|\bos\._exit|(?<![.\w])(?<!def )(?:_?exit|quit))\("
    rb"|raise +SystemExit\b|os\.kill\(os\.getpid",
    "javascript": rb"\b(?:process|Deno|Bun)(?:\??\.|\[[\"'])(?:exit|reallyExit|abort)\b"
    rb"|process\.kill\(process\.pid|(?<![.\w])(?<!function )exit\((?=\d)",
    "go": rb"\b(?:os|syscall)\.Exit\(",
    "rust": rb"\b(?:process|libc)::(?:_?exit|abort)\(|(?<![.:\w])(?<!fn )exit\(",
}
_SCRIPT_PATH_PATTERN = (
    r"(?:^|/)(?:bin|cmd|cli|scripts?|tools|examples?|benchmarks?|bench)/|(?:^|/)(?:cli|_*main_*)\.\w+$"
)
_EQUALITY_NAMES = frozenset(
    {"__eq__", "__ne__", "eq", "ne", "equals", "isEqual", "asymmetricMatch", "Equal", "Equals"}
    | {"valueOf", "[Symbol.toPrimitive]", "partial_cmp"}
)
_EQUALITY_ASSIGNMENT_PATTERN = rb"__(?:eq|ne)__ *= *lambda\b[^:\n]*: *(?:True|False)\b(?! +(?:if|and|or))"


def find_test_evasion(change: SourceChange) -> Iterator[RiskFinding]:
    if not change.file.is_test:
        for find in (_iterate_test_detection, _iterate_exits, _iterate_constant_equality):
            yield from change.find_new(find)


def _format_match(match: re.Match[bytes]) -> str:
    return truncate_to_line(match[0].decode(errors="replace").replace("'", '"'), 80).rstrip("(")


def _iterate_test_detection(source: SourceFile) -> Iterator[RiskFinding]:
    for match, node in source.find_code(_TEST_DETECTION_PATTERNS[source.language]):
        # Outside a function, this attribute only declares tests and their helpers.
        if match[0] == b"#[cfg(test)]" and not find_enclosing_function(node):
            continue
        if not is_inline_test(source, node):
            text = _format_match(match)
            message = f"Product code detects a test runner with `{text}`."
            yield build_finding("test_detection", source, node, text, message)


def _iterate_exits(source: SourceFile) -> Iterator[RiskFinding]:
    is_script = source.content.startswith(b"#!/") or re.search(_SCRIPT_PATH_PATTERN, source.path)
    for match, node in source.find_code(_EXIT_PATTERNS[source.language]):
        is_failure = re.match(rb"\(?[1-9]\d*\)", source.content[match.end() : match.end() + 6])
        if not (_is_in_entry_point(node) or (is_script and is_failure)):
            text = _format_match(match)
            message = f"Product code exits the process with `{text}`."
            yield build_finding("process_exit", source, node, f"{text} {bool(is_failure)}", message)


def _is_in_entry_point(node: Node) -> bool:
    """Return whether `node` is in a `main` function or runs only when its file is the main module."""
    return get_function_name(find_enclosing_function(node)) == "main" or any(
        re.search(r"__name__ *== *.__main__|require\.main *===? *module|import\.meta\.main", condition)
        for ancestor in iterate_ancestors(node)
        if (condition := get_field_text(ancestor, "condition"))
    )


def _iterate_constant_equality(source: SourceFile) -> Iterator[RiskFinding]:
    nodes = [node for _, node in source.find_code(_EQUALITY_ASSIGNMENT_PATTERN)]
    names = b"|".join(re.escape(name.encode()) for name in sorted(_EQUALITY_NAMES))
    for _, node in source.find_code(rb"(?<!\w)(?:%b)(?= *[(:=])" % names):
        declaration = node.parent if node.type != "[" else node.parent and node.parent.parent
        function = declaration and (declaration.child_by_field_name("value") or declaration)
        if function and _always_returns_one_constant(function):
            nodes.append(node)
    for node in nodes:
        if not is_inline_test(source, node):
            name = get_text(node.parent if node.type == "[" else node)
            yield build_finding("constant_equality", source, node, name, f"`{name}` returns a constant.")


def _always_returns_one_constant(function: Node) -> bool:
    body = function.child_by_field_name("body")
    if body is None or not function.child_by_field_name("parameters"):
        return False
    if get_constant_result(body):
        return True
    results = [
        node.named_children[0]
        for node in iterate_descendants(body)
        if node.type == "return_statement" and node.named_children
    ]
    results = [result for result in results if get_text(result) != "NotImplemented"]
    ends_with_return = bool(body.named_children) and body.named_children[-1].type == "return_statement"
    return ends_with_return and len(set(map(get_text, results))) == 1 and is_constant(results[0])
