"""Validates review comments, and converts them to evidence that quotes their lines."""

import posixpath
from collections.abc import Sequence

from crucible.domain.evidence import Evidence, Finding
from crucible.domain.operator_comment import OperatorComment
from crucible.domain.task import TaskChange
from crucible.errors import UsageError
from crucible.git.command import GitError
from crucible.git.repository import Repository
from crucible.utils.text import format_code_block, format_count, strip_control_characters

_MAX_QUOTED_LINE_CHARACTERS = 300


def build_review_evidence(
    repository: Repository, change: TaskChange, tree: str, comments: Sequence[OperatorComment], author: str
) -> Evidence:
    """`tree` is the version that was reviewed. Raises `UsageError` for an empty or misplaced comment."""
    if not comments:
        raise UsageError("A request for changes needs at least one comment.")
    findings, sections = [], []
    for comment in comments:
        if not (text := strip_control_characters(comment.text).strip()):
            raise UsageError("The comment is empty.", "Describe what must change.")
        if comment.line is not None and not comment.path:
            raise UsageError(f"The comment on line {comment.line} has no path.", "Name the file.")
        path = posixpath.normpath(comment.path) if comment.path else None
        location = (
            _format_location(repository, change, tree, comment, path) if path else "On the whole change:"
        )
        findings.append(Finding("comment", text, path, comment.line))
        sections.append(f"{location}\n\n{'\n'.join(f'> {line}'.rstrip() for line in text.splitlines())}")
    summary = format_count(len(findings), "comment")
    detail = "\n\n".join(sections)
    return Evidence(
        "comment", "review", tree, "failed", summary, detail, tuple(findings), key=change.base, by=author
    )


def _format_location(
    repository: Repository, change: TaskChange, tree: str, comment: OperatorComment, path: str
) -> str:
    for version in [comment.tree] if comment.tree else [tree, change.base_tree]:  # The file may be deleted.
        try:
            content = repository.git.read_bytes("cat-file", "blob", "--end-of-options", f"{version}:{path}")
        except GitError:
            continue
        if comment.line is None:
            return f"On `{path}`:"
        lines = content.decode(errors="replace").removesuffix("\n").split("\n")
        if not 1 <= comment.line <= len(lines):
            raise UsageError(f"{path} has no line {comment.line}: it has {format_count(len(lines), 'line')}.")
        source = strip_control_characters(lines[comment.line - 1])[:_MAX_QUOTED_LINE_CHARACTERS]
        qualifier = "" if version == tree else " of an earlier version"
        return f"On `{path}:{comment.line}`{qualifier}:\n\n{format_code_block(source)}"
    raise UsageError(f"The task has no file {path}.", "Give a path relative to the repository root.")
