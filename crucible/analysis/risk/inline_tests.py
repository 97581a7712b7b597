"""Detects lost assertions in those inline tests that test proof cannot restore to their place."""

import re
from collections.abc import Iterator, Sequence

from crucible.analysis.proof.doctests import find_examples, find_orphaned_examples, list_docstring_examples
from crucible.analysis.proof.trees import is_test_path
from crucible.analysis.risk.changes import ChangedFile, RiskFinding, is_inline_test
from crucible.analysis.syntax import (
    NodeDepthError,
    SourceFile,
    exceeds_parser_limits,
    get_text,
    iterate_descendants,
)
from crucible.utils.text import format_count

_RUST_ASSERTION_PATTERN = r"\bassert\w*!\s*\((?:(?!\);|\)\n\s*(?:\}|```)).){0,2000}"
_RUST_DOC_COMMENT_PATTERN = r"(?m)^[ \t]*+//[/!](.*)"


def find_lost_assertions(files: Sequence[ChangedFile]) -> Iterator[RiskFinding]:
    """Yield a finding for each file with such an assertion that no changed file still has."""
    files = [file for file in files if file.is_read and not file.is_fixture]
    lost_by_path = {file.path: lost for file in files if (lost := _find_unrestorable_assertions(file))}
    kept = {*_find_current_assertions(file) for file in files} if lost_by_path else set()
    for path, assertions in lost_by_path.items():
        if missing := sorted(assertions - kept):
            count = format_count(len(missing), "inline test assertion")
            yield RiskFinding(
                "lost_assertion", path, f"The change edits or removes {count}: {missing[0]}", missing[0]
            )


def _find_unrestorable_assertions(file: ChangedFile) -> set[str]:
    is_moved = file.size is None or file.old_path != file.path
    old_path = file.old_path or ""
    if is_test_path(old_path):  # Test proof restores the whole file.
        return set()
    if old_path.endswith(".py") and b">>>" in file.old_content:
        return find_orphaned_examples(file.old_text, "" if is_moved else file.text)
    if old_path.endswith(".rs") and b"assert" in file.old_content:
        return _find_rust_assertions(
            _extract_doc_comments(file.old_text) + (_extract_rust_tests(file.old_content) if is_moved else "")
        )
    # A crate can include a Markdown file as its documentation, whose examples are then tests.
    return _find_rust_assertions(file.old_text) if old_path.endswith(".md") else set()


def _find_current_assertions(file: ChangedFile) -> set[str]:
    if file.path.endswith(".py"):
        return list_docstring_examples(file.text) if b">>>" in file.content else set()
    if file.path.endswith(".rs"):
        code = re.sub(r"(?m)^[ \t]*+//.*", "", file.text)
        return _find_rust_assertions(_extract_doc_comments(file.text) + code)
    return set() if file.is_binary else find_examples(file.text) | _find_rust_assertions(file.text)


def _find_rust_assertions(text: str) -> set[str]:
    """Whitespace and a trailing comma are removed, because a move changes how rustfmt wraps a call."""
    calls = re.findall(_RUST_ASSERTION_PATTERN, text, re.DOTALL)
    return {f"{''.join(call.split()).rstrip(',')})" for call in calls}


def _extract_doc_comments(source: str) -> str:
    return "".join(f"{line}\n" for line in re.findall(_RUST_DOC_COMMENT_PATTERN, source))


def _extract_rust_tests(content: bytes) -> str:
    if exceeds_parser_limits(content):
        return ""
    source = SourceFile("lib.rs", content)
    try:
        macros = [node for node in iterate_descendants(source.root) if node.type == "macro_invocation"]
        return "".join(f"{get_text(node)};\n" for node in macros if is_inline_test(source, node))
    except NodeDepthError:
        return ""
