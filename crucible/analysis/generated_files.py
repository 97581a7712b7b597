"""Identifies the generated files of a change, which a reviewer rarely reads."""

import os
from collections.abc import Sequence

from crucible.git.command import Git
from crucible.utils.globs import filter_matching_paths

_GENERATED_PATTERNS = (
    *("*.lock", "*.lockfile", "*-lock.json", "*-lock.yaml", "*.lock.json", "npm-shrinkwrap.json", "go.sum"),
    *("*.min.js", "*.min.css", "*.js.map", "*.css.map", "*.pb.go", "*_pb2.py"),
)


def find_generated_paths(git: Git, paths: Sequence[str]) -> set[str]:
    """Match lock files, build output and the attribute `linguist-generated`, which overrides the patterns.

    `git` must run in the operator's checkout, so that a change cannot mark its own files as generated.
    """
    stdin = b"".join(os.fsencode(path) + b"\0" for path in paths)
    fields = git("check-attr", "-z", "--stdin", "linguist-generated", stdin=stdin).split("\0")
    values = dict(zip(fields[::3], fields[2::3], strict=False))
    unspecified_paths = [path for path, value in values.items() if value == "unspecified"]
    marked_paths = {path for path, value in values.items() if value in ("set", "true")}
    return marked_paths | set(filter_matching_paths(_GENERATED_PATTERNS, unspecified_paths))
