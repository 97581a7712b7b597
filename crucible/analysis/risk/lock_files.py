"""Detects a lock file that the change leaves out of step with its manifest, or deletes."""

import posixpath
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import PurePosixPath

from crucible.analysis.documents import get_text, parse_json
from crucible.analysis.risk import lock_formats
from crucible.analysis.risk.changes import ChangedFile, RiskFinding
from crucible.analysis.risk.lock_formats import LockedManifest
from crucible.git.command import Git
from crucible.git.files import read_texts
lazy from crucible.analysis.risk.workspace_members import MemberPatterns, read_member_patterns

type _Comparator = Callable[[LockedManifest], list[str]]

# The manifest's name, the comparator and the command that updates the lock file, by the lock file's name.
_FORMATS: dict[str, tuple[str, _Comparator | None, str]] = {
    "package-lock.json": ("package.json", lock_formats.compare_npm, "npm install"),
    "npm-shrinkwrap.json": ("package.json", lock_formats.compare_npm, "npm install"),
    "pnpm-lock.yaml": ("package.json", lock_formats.compare_pnpm, "pnpm install"),
    "yarn.lock": ("package.json", lock_formats.compare_yarn, "yarn install"),
    "uv.lock": ("pyproject.toml", lock_formats.compare_uv, "uv lock"),
    "poetry.lock": ("pyproject.toml", None, "poetry lock"),
    "Cargo.lock": ("Cargo.toml", lock_formats.compare_cargo, "cargo update --workspace"),
    "go.sum": ("go.mod", lock_formats.compare_go, "go mod tidy"),
}
_PNPM_WORKSPACE_NAME = "pnpm-workspace.yaml"
_MANIFEST_NAMES = frozenset(manifest_name for manifest_name, _, _ in _FORMATS.values())


def find_stale_lock_files(
    git: Git, base_tree: str, tree: str, files: Sequence[ChangedFile]
) -> Iterator[RiskFinding]:
    """Yield the disagreements between manifests and lock files that the base does not already have."""
    files = [file for file in files if not file.is_fixture]
    manifest_paths = {file.path for file in files if file.name in _MANIFEST_NAMES}
    manifest_paths |= {_get_root_manifest_path(file.path) for file in files if file.name in _FORMATS}
    manifest_paths |= {
        _replace_name(file.path, "package.json") for file in files if file.name == _PNPM_WORKSPACE_NAME
    }
    old, new = _TreeManifests(git, base_tree), _TreeManifests(git, tree)
    old.read_manifests(manifest_paths)
    new.read_manifests(manifest_paths)
    # A changed member list can include manifests that the change does not touch.
    added_members = {
        *new.list_members(path)
        for path in new.texts
        if posixpath.basename(path) in _FORMATS and new.get_patterns(path) != old.get_patterns(path)
    } - manifest_paths
    old.read_manifests(added_members)
    new.read_manifests(added_members)
    for manifest_path in sorted((manifest_paths | added_members) & new.texts.keys()):
        existing_paths = [path for path in _list_lock_paths(manifest_path) if path in new.texts]
        for lock_path in existing_paths:
            if posixpath.dirname(lock_path) == posixpath.dirname(existing_paths[0]):
                yield from _compare_versions(manifest_path, lock_path, old, new)
    for file in files:
        if file.name in _FORMATS and file.size is None and file.name != "go.sum":
            manifest_path = _get_root_manifest_path(file.path)
            if manifest_path in new.texts and new.texts.keys().isdisjoint(_list_lock_paths(manifest_path)):
                yield RiskFinding(
                    "deleted_lock_file", file.path, "The lock file is deleted, but not its manifest."
                )


class _TreeManifests:
    """The manifests and lock files of one tree. Its paths are listed only if a workspace needs that."""

    def __init__(self, git: Git, tree: str) -> None:
        self._git, self._tree = git, tree
        self.texts: dict[str, str] = {}
        self._patterns: dict[str, MemberPatterns] = {}  # By the lock file's path, as is the next.
        self._member_names: dict[str, frozenset[str]] = {}

    @cached_property
    def _manifest_paths(self) -> list[str]:
        paths = self._git.read_fields("ls-tree", "-r", "-z", "--name-only", self._tree)
        return [path for path in paths if posixpath.basename(path) in _MANIFEST_NAMES]

    def read_manifests(self, manifest_paths: Collection[str]) -> None:
        """Read `manifest_paths`, their lock files, and the files that define those locks' workspaces."""
        lock_paths = {*_list_lock_paths(path) for path in manifest_paths}
        paths = {*manifest_paths, *lock_paths, *map(_get_root_manifest_path, lock_paths)}
        paths |= {_replace_name(path, _PNPM_WORKSPACE_NAME) for path in lock_paths if "pnpm" in path}
        self.texts |= read_texts(self._git, self._tree, paths - self.texts.keys())

    def get_patterns(self, lock_path: str) -> MemberPatterns:
        if lock_path not in self._patterns:
            root_manifest = self.texts.get(_get_root_manifest_path(lock_path), "")
            pnpm_workspace = self.texts.get(_replace_name(lock_path, _PNPM_WORKSPACE_NAME), "")
            lock_name = posixpath.basename(lock_path)
            self._patterns[lock_path] = read_member_patterns(lock_name, root_manifest, pnpm_workspace)
        return self._patterns[lock_path]

    def list_members(self, lock_path: str) -> list[str]:
        """Return the path of each member's manifest."""
        directory, name = posixpath.split(_get_root_manifest_path(lock_path))
        patterns = self.get_patterns(lock_path)
        return [
            path
            for path in (self._manifest_paths if patterns.included else ())
            if posixpath.basename(path) == name
            and PurePosixPath(path).is_relative_to(directory)
            and patterns.matches_directory(_get_member_directory(path, lock_path))
        ]

    def build_locked_manifest(self, manifest_path: str, lock_path: str) -> LockedManifest:
        if posixpath.basename(lock_path) == "yarn.lock" and lock_path not in self._member_names:
            members = read_texts(self._git, self._tree, self.list_members(lock_path)).values()
            self._member_names[lock_path] = frozenset(get_text(parse_json(text), "name") for text in members)
        directory = _get_member_directory(manifest_path, lock_path)
        return LockedManifest(
            self.texts.get(manifest_path, ""),
            self.texts.get(lock_path, ""),
            directory,
            self.texts.get(_get_root_manifest_path(lock_path), ""),
            self.get_patterns(lock_path).matches_directory(directory),
            self._member_names.get(lock_path, frozenset()),
        )


def _replace_name(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)


def _get_root_manifest_path(lock_path: str) -> str:
    return _replace_name(lock_path, _FORMATS[posixpath.basename(lock_path)][0])


def _get_member_directory(manifest_path: str, lock_path: str) -> str:
    return str(PurePosixPath(manifest_path).parent.relative_to(PurePosixPath(lock_path).parent))


def _list_lock_paths(manifest_path: str) -> list[str]:
    """List the paths at which a lock file for `manifest_path` can be, nearest first."""
    path = PurePosixPath(manifest_path)
    names = [name for name, (manifest_name, _, _) in _FORMATS.items() if manifest_name == path.name]
    return [str(directory / name) for directory in path.parents for name in names]


def _compare_versions(
    manifest_path: str, lock_path: str, old_tree: _TreeManifests, new_tree: _TreeManifests
) -> Iterator[RiskFinding]:
    _, compare, command = _FORMATS[posixpath.basename(lock_path)]
    old, new = (tree.build_locked_manifest(manifest_path, lock_path) for tree in (old_tree, new_tree))
    names = set(compare(new) if compare else lock_formats.list_poetry_changes(old, new))
    if names and compare and old.manifest and lock_path in old_tree.texts:
        names -= set(compare(old))
    if names:
        listed_names = ", ".join(sorted(names)[:5])
        message = f"The lock file does not match {manifest_path} ({listed_names}). Run `{command}`."
        yield RiskFinding("stale_lock_file", lock_path, message, manifest_path, severity="blocking")
