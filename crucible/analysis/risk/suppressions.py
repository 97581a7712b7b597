"""Detects new directives that silence a linter, a type checker, coverage or a test."""

import re
from collections.abc import Iterator
from dataclasses import replace

lazy from tree_sitter import Node

from crucible.analysis.risk.changes import ChangedFile, RiskFinding, SourceChange, build_finding
from crucible.analysis.syntax import SourceFile, get_text, iterate_ancestors
from crucible.utils.text import truncate_to_line

_RULE_LIST = rb"[\w@/.-]+(?:, *[\w@/.-]+)*"
# A directive starts a comment. In the middle of a sentence, no tool reads it.
_COMMENT_PATTERNS = {
    "python": rb"(?i)#[ \t]*((?:(?:ruff|flake8): *)?noqa\b(?:: *[a-z]+\d+(?:[, ]+[a-z]+\d+)*)?"
    rb"|(?:type|pyright|ty|pyrefly|ruff): *(?:file-)?(?:ignore|disable)\b(?:-errors)?(?: *\[[^\]\n]*\])?"
    rb"|mypy: *(?:ignore|disable|allow|no-).*|pyright: *(?:basic|report\w+ *= *(?:false|none))"
    rb"|pylint: *(?:skip-file|disable(?:-next)? *= *%b)|pragma:? *no ?(?:cover|branch)"
    rb"|nosec\b|nosemgrep\b|pyre-(?:ignore|fixme)|fmt: *(?:off|skip)|isort: *(?:off|skip\w*))" % _RULE_LIST,
    "javascript": rb"(?m)(?://|/\*|^[ \t]*\*)[\s/*]{0,40}((?:es|ox|ts)lint[-:]disable[\w-]*(?: +(?!--)%b)?"
    rb"|eslint +[\w@/-]+ *: *[\"'\[]*(?:0|off)|@ts-(?:ignore|nocheck|expect-error)"
    rb"|biome-ignore[\w-]*(?: [\w/]+)?"
    rb"|(?:istanbul|c8|v8) +ignore(?! +(?:stop|end))|node:coverage +(?:ignore|disable)"
    rb"|prettier-ignore|deno-lint-ignore|\$FlowFixMe)" % _RULE_LIST,
    "go": rb"//[ \t]*(nolint\b(?::%b)?|lint:(?:file-)?ignore +\w+|#nosec|revive:disable|go:build +ignore)"
    % _RULE_LIST,
    "rust": rb"//[ \t]*((?:grcov|LCOV)[-_](?:excl|EXCL)[-_](?:line|LINE|start|START))",
}
_CODE_PATTERNS = {
    "python": rb"(?:@(?:\w+\.)?(?:skip|expectedFailure|no_type_check)|pytest\.mark\.(?:skip|xfail))\b"
    rb"|skip(?:if|If)\(\s*True",
    "javascript": rb"(?<![.\w])(?:(?:it|test|describe|suite)\.(?:skip|only)|xit|xtest|xdescribe)(?=[(.])",
    "rust": rb"#!?\[\s*(?:cfg_attr\([^\]]{0,200}?)?"
    rb"(?:(?:allow|expect)\s*\([^)]*\)|coverage\(off\)|tarpaulin_include|rustfmt::skip)|#\[ignore\b",
}
_SKIP_CALL_PATTERNS = {"python": rb"(?:pytest\.skip|self\.skipTest)\(", "go": rb"\bt\.Skip(?:f|Now)?\("}
_CONDITIONAL_TYPES = ("if_statement", "except_clause", "expression_case", "default_case", "case_clause")
# Languages without a grammar, where a directive inside a string also matches.
_UNPARSED_FILE_PATTERN = r"\.(?:c|h|[ch]pp|cc|cs|java|kt|rb|sh|bash|php|swift|vue|svelte|pyi)$"
_UNPARSED_PATTERN = (
    rb"(?:#|//|/\*|<!--) *(?:NOLINT\w*|shellcheck disable|rubocop:disable|swiftlint:disable|eslint-disable"
    rb"|@ts-(?:ignore|nocheck|expect-error)|@phpstan-ignore|type: *ignore|noqa)|@Suppress(?:Warnings)?\("
    rb"|#pragma +(?:warning|(?:GCC|clang) diagnostic)[ (]+(?:disable|ignored)"
)


def find_suppressions(change: SourceChange) -> list[RiskFinding]:
    findings = change.find_new(_iterate_suppressions)
    if change.file.is_test:  # In a test, this directive asserts that the type checker rejects the next line.
        return [finding for finding in findings if finding.key != "@ts-expect-error"]
    return findings


def _iterate_suppressions(source: SourceFile) -> Iterator[RiskFinding]:
    for match, comment in source.find_comments(_COMMENT_PATTERNS[source.language]):
        line = comment.start_point.row + 1 + source.content.count(b"\n", comment.start_byte, match.start(1))
        yield replace(_build_suppression(source, comment, match[1]), line=line)
    if pattern := _CODE_PATTERNS.get(source.language):
        for match, node in source.find_code(pattern):
            if not _is_conditional_xfail(node):
                yield _build_suppression(source, node, match[0])
    if pattern := _SKIP_CALL_PATTERNS.get(source.language):
        for match, node in source.find_code(pattern):
            if not any(ancestor.type in _CONDITIONAL_TYPES for ancestor in iterate_ancestors(node)):
                yield _build_suppression(source, node, match[0])


def _is_conditional_xfail(node: Node) -> bool:
    call = next((ancestor for ancestor in iterate_ancestors(node) if ancestor.type == "call"), None)
    return bool(re.match(r"pytest\.mark\.xfail\(\s*(?!True|\w+=|\))", get_text(call)))


def _build_suppression(source: SourceFile, node: Node, directive: bytes) -> RiskFinding:
    text = truncate_to_line(directive.decode(errors="replace").strip("#!["), 80).rstrip("(")
    return build_finding("suppression", source, node, text.replace(" ", ""), f"New suppression `{text}`.")


def find_unparsed_suppressions(file: ChangedFile) -> Iterator[RiskFinding]:
    """Find suppressions by text, in source files for which there is no grammar."""
    if file.is_fixture or not re.search(_UNPARSED_FILE_PATTERN, file.path):
        return
    if len(re.findall(_UNPARSED_PATTERN, file.content)) <= len(
        re.findall(_UNPARSED_PATTERN, file.old_content)
    ):
        return
    for number, line in file.added_lines.items():
        if match := re.search(_UNPARSED_PATTERN, line):
            text = match[0].decode().strip("#/*<!- (")
            yield RiskFinding("suppression", file.path, f"New suppression `{text}`.", text, number)
