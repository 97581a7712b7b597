"""The rules of a sandbox policy, independent of the sandbox program."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import field
from itertools import chain
from pathlib import Path
from typing import Literal

from crucible.backends.sandbox.path_resolver import PathResolver
from crucible.utils.frozen import frozen_dataclass

type PathAccess = Literal[
    "write",
    "read",
    "overlay",  # Readable. Writes go to a separate layer.
    "ephemeral",  # A directory that starts empty, and whose new entries are discarded on exit.
    "temporary",  # Ephemeral, and writable by every user.
    "hidden",  # Neither readable nor writable.
    "symlink",  # A symlink that must exist although its directory is invisible.
]

type OverlayMethod = Literal["bubblewrap", "launcher"]  # What mounts it.

DATABASE_NAME = "index.db"  # pnpm's SQLite index, which is valid only with its own write-ahead log.
_VISIBLE_ACCESS = ("write", "read", "overlay", "symlink")


@frozen_dataclass
class Overlay:
    lower_directories: tuple[Path, ...]  # Lowest first.
    layer: Path | None = None  # Receives the writes when the process exits. None discards them.
    staging_directory: Path | None = None  # Holds the writes until then.
    method: OverlayMethod = "bubblewrap"


@frozen_dataclass
class CacheLayout:
    """How to seed a cache. Patterns match relative paths, with a slash after a directory."""

    linked_pattern: str  # Entries that the tool only reads, or replaces by renaming.
    excluded_pattern: str = ""  # The user's entries that are not worth a link.
    is_install_only: bool = False  # It has very many entries, which only an install reads.
    omitted_pattern: str = ""  # Entries that no source supplies.


@frozen_dataclass
class CacheSource:
    directory: Path
    mount_point: Path  # Where a sandboxed process reads it.
    is_user_cache: bool = False  # The user's own cache, of which a project needs only a part.


@frozen_dataclass
class CacheSeed:
    """Without an overlay: a writable cache, and the caches whose entries it gets before a process starts."""

    name: str
    layout: CacheLayout
    layer: Path
    sources: tuple[CacheSource, ...]  # Lowest first.
    project: Path  # Its manifests select the user's entries, as `command_words` do.
    command_words: frozenset[str]
    marker: Path | None = None  # While this file is recent and lists `sources`, the layer is up to date.


@frozen_dataclass
class DownloadTransfer:
    """When the process exits, what it has downloaded to `directory` moves to `layer`."""

    name: str
    directory: Path
    layer: Path


@frozen_dataclass
class SandboxPolicy:
    rules: tuple[tuple[Path, PathAccess], ...]  # Parents first. The last rule that covers a path applies.
    has_network: bool = True
    mount_sources: dict[Path, Path] = field(default_factory=dict)  # What replaces a rule's path, if anything.
    overlays: dict[Path, Overlay] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)  # Redirects tools where no mount can.
    # For an ephemeral directory, the globs of the entries that may be created where no mount can hide them.
    volatile_globs: dict[Path, tuple[str, ...]] = field(default_factory=dict)
    filtered_paths: tuple[Path, ...] = ()  # Package manager settings whose credentials are removed.
    forbidden_globs: tuple[Path, ...] = ()  # A match that appears during the process is renamed on exit.
    cache_seeds: tuple[CacheSeed, ...] = ()
    disposable_paths: tuple[Path, ...] = ()  # Deleted on exit.
    copied_files: dict[Path, Path] = field(default_factory=dict)  # Sources and targets, inside the sandbox.
    download_transfers: tuple[DownloadTransfer, ...] = ()

    @property
    def launched_overlays(self) -> list[Overlay]:
        return [overlay for overlay in self.overlays.values() if overlay.method == "launcher"]

    def get_access(self, path: Path) -> PathAccess:
        return next((access for root, access in reversed(self.rules) if path.is_relative_to(root)), "read")

    def is_visible(self, path: Path) -> bool:
        """Return whether a process sees the host's file at the resolved `path`."""
        return _is_visible(path, dict(self.rules), self.mount_sources, self.overlays)


class PolicyBuilder:
    """Collects rules. Of two rules for one path, the later one applies."""

    def __init__(self, *, can_mount: bool) -> None:
        self.can_mount = can_mount
        self.mount_sources: dict[Path, Path] = {}
        self.overlays: dict[Path, Overlay] = {}
        self.env: dict[str, str] = {}
        self.volatile_globs: dict[Path, tuple[str, ...]] = {}
        self.filtered_paths: list[Path] = []
        self.forbidden_globs: list[Path] = []
        self.cache_seeds: list[CacheSeed] = []
        self.disposable_paths: list[Path] = []
        self.copied_files: dict[Path, Path] = {}
        self.resolver = PathResolver()
        self.download_transfers: list[DownloadTransfer] = []
        self._rules: dict[Path, PathAccess] = {}

    def set_access(self, access: PathAccess, paths: Iterable[Path | str]) -> None:
        for path in paths:
            self._add_rule(access, Path(path) if isinstance(path, str) else path)

    def replace_path(self, access: PathAccess, path: Path, source: Path) -> None:
        self.mount_sources[self._add_rule(access, path)] = source

    def add_disposable_copy(self, path: Path) -> None:
        """Copy the file into its ephemeral directory, because a rename cannot replace a mount point."""
        mount_point = path.with_name(f".{path.name}.original")
        self.replace_path("read", mount_point, path)
        self.copied_files[mount_point] = path

    def keep_symlinks(self, paths: Iterable[str]) -> None:
        """Keep these symlinks in a hidden directory. Their targets have their own rules."""
        self._rules.update((path.parent.resolve() / path.name, "symlink") for path in map(Path, paths))

    def add_overlay(self, path: Path, overlay: Overlay) -> None:
        self.overlays[self._add_rule("overlay", path)] = overlay

    def is_visible(self, path: Path) -> bool:
        return _is_visible(path, self._rules, self.mount_sources, self.overlays)

    def build_policy(self, *, has_network: bool) -> SandboxPolicy:
        return SandboxPolicy(
            _normalize_rules(self._rules, self.mount_sources),
            has_network,
            self.mount_sources,
            self.overlays,
            self.env,
            self.volatile_globs,
            tuple(self.filtered_paths),
            tuple(self.forbidden_globs),
            tuple(self.cache_seeds),
            tuple(self.disposable_paths),
            self.copied_files,
            tuple(self.download_transfers),
        )

    def _add_rule(self, access: PathAccess, path: Path) -> Path:
        resolved_path, symlinks = self.resolver.trace_path(path)
        if access != "hidden":
            self._rules.update(dict.fromkeys(map(Path, symlinks), "symlink"))
        self._rules[resolved_path] = access
        self.mount_sources.pop(resolved_path, None)
        self.overlays.pop(resolved_path, None)
        return resolved_path


def ensure_directory(directory: Path) -> Path:
    """Create `directory` if possible, and return it."""
    with suppress(OSError):  # HOME may be read-only.
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def _is_visible(
    path: Path,
    rules: Mapping[Path, PathAccess],
    mount_sources: Mapping[Path, Path],
    overlays: Mapping[Path, Overlay],
) -> bool:
    root = next(filter(rules.__contains__, chain([path], path.parents)), None)
    if root is None:
        return True
    if root in overlays:
        return root in overlays[root].lower_directories
    return rules[root] in _VISIBLE_ACCESS and root not in mount_sources


def _normalize_rules(
    rules: Mapping[Path, PathAccess], mount_sources: Mapping[Path, Path]
) -> tuple[tuple[Path, PathAccess], ...]:
    """Sort `rules`, drop redundant ones, and add a rule for each writable ancestor of a protected path.

    A directory that has a rule cannot be renamed, so a process cannot move a protected path and replace it.
    """
    normalized: dict[Path, PathAccess] = {}
    ancestors: list[Path] = []  # The paths in `normalized` that contain the current path, outermost first.
    for path in sorted(rules, key=lambda path: str(path).split("/")):
        while ancestors and not str(path).startswith(f"{ancestors[-1]}/".replace("//", "/")):
            ancestors.pop()
        ancestor, access = ancestors[-1] if ancestors else None, rules[path]
        inherited_access = normalized[ancestor] if ancestor else "read"
        if (access == "symlink" and inherited_access in _VISIBLE_ACCESS) or (
            inherited_access == access in ("read", "hidden") and path not in mount_sources
        ):
            continue
        if ancestor and ancestor not in mount_sources and inherited_access == "write" and access != "write":
            intermediate_paths = [parent for parent in reversed(path.parents) if ancestor in parent.parents]
            normalized.update(dict.fromkeys(intermediate_paths, "write"))
            ancestors += intermediate_paths
        normalized[path] = access
        ancestors.append(path)
    return tuple(normalized.items())
