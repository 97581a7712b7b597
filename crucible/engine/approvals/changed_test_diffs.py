"""Selects the part of a diff that shows how the base's tests changed."""

import re
from collections.abc import Sequence

from crucible.domain.review_item import ReviewItem
from crucible.domain.task import Task, require_change
from crucible.git.repository import Repository
from crucible.rules.changed_tests import list_shared_test_paths
from crucible.utils.redaction import redact
from crucible.utils.text import format_count

_MAX_FILE_COUNT = 8
_MAX_LINES_PER_FILE = 24
_MAX_LINE_CHARACTERS = 300


def build_test_diffs(
    repository: Repository, task: Task, tests: Sequence[ReviewItem]
) -> tuple[tuple[str, str], ...]:
    """Return a path and its hunks for the files of `tests`, then for the edited test data and helpers."""
    change = require_change(task)
    has_unknown_path = any(test.path is None for test in tests)
    other_paths = change.edited_test_paths if has_unknown_path else list_shared_test_paths(task)
    changed_paths = {file.path for file in task.files}
    candidates = dict.fromkeys([*(test.path for test in tests), *other_paths])
    paths = [path for path in candidates if path and path in changed_paths]
    diffs = []
    for path in paths[:_MAX_FILE_COUNT]:
        diff = repository.git.read_bytes(
            "diff-tree", "-p", "-U1", change.base_tree, change.tree, "--", f":(literal){path}"
        )
        diffs.append((path, redact(_select_hunks(diff.decode(errors="replace")))))
    if omitted_count := len(paths[_MAX_FILE_COUNT:]):
        diffs.append((f"… and {format_count(omitted_count, 'more file')}", ""))
    return tuple(diffs)


def _select_hunks(diff: str) -> str:
    """Truncate one file's hunks. Those that remove lines come first, since additions are often new tests."""
    hunks = sorted(re.split(r"(?m)^(?=@@ )", diff)[1:], key=lambda hunk: "\n-" not in hunk)
    lines = [line for line in "".join(hunks).split("\n")[:-1] if not line.startswith("\\")]
    shown_lines = [
        line if len(line) <= _MAX_LINE_CHARACTERS else f"{line[:_MAX_LINE_CHARACTERS]}…"
        for line in lines[:_MAX_LINES_PER_FILE]
    ]
    if omitted_count := len(lines[_MAX_LINES_PER_FILE:]):
        shown_lines.append(f"… and {format_count(omitted_count, 'more line')}")
    return "\n".join(shown_lines)
