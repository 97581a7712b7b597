"""Compares a directory's files with a tree."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from crucible.domain.evidence import FileChange
from crucible.git.command import Git
from crucible.git.private_index import PrivateIndex
from crucible.git.repository import Repository


def list_differences(
    repository: Repository, index: PrivateIndex, expected_tree: str, excluded_paths: Collection[str]
) -> tuple[FileChange, ...]:
    """Capture the files into `index`, and return how they differ from `expected_tree`."""
    actual_tree = index.capture_tree(excluded_paths)
    return () if actual_tree == expected_tree else repository.list_changes(expected_tree, actual_tree)


def create_patch_from_capture(repository: Repository, index: PrivateIndex, expected_tree: str) -> bytes:
    """Return the patch from `expected_tree` to the last capture of `index`."""
    return repository.get_patch(expected_tree, index.index_git("write-tree"))


def select_edits_to_own_files(git: Git, base: str, tree: str, edited_tree: str) -> str:
    """Return `tree` with the content that `edited_tree` has for the files that differ from `base`."""
    options = ("diff-tree", "-r", "-z", "--no-renames")
    own_paths = set(git.read_fields(*options, "--name-only", base, tree))
    fields = git.read_fields(*options, "--diff-filter=M", tree, edited_tree)
    records = ""
    for record, path in zip(fields[::2], fields[1::2], strict=True):
        if path in own_paths:
            _, mode, _, blob, _ = record.split()
            records += f"{mode} {blob}\t{path}\0"
    if not records:
        return tree
    with tempfile.TemporaryDirectory(prefix="crucible-") as directory:
        index_git = git.with_env(GIT_INDEX_FILE=f"{directory}/index")
        index_git("read-tree", tree)
        index_git("update-index", "-z", "--index-info", stdin=os.fsencode(records))
        return index_git("write-tree")


def list_added_paths(changes: Iterable[FileChange]) -> list[str]:
    return [change.path for change in changes if change.status == "added"]


def list_modified_paths(changes: Iterable[FileChange]) -> tuple[str, ...]:
    """Return the paths that were modified or deleted."""
    return tuple(change.path for change in changes if change.status != "added")


def compute_digests(directory: Path, paths: Iterable[str]) -> dict[str, str]:
    files = {path: directory / path for path in paths}
    return {
        path: hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()
        for path, file in files.items()
    }
