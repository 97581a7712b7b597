"""Give a process writable package caches that start with the user's content and never change it.

Above the user's caches, a project has these layers, so that no change can alter another's dependencies:

- `base`: what setup wrote on the base commit. Every process reads it.
- `changes/TREE`: what setup wrote on a changed tree. A check reads it only if it uses that setup's output.
- `checks/SCOPE-TREE`: what the configured checks downloaded on the base commit. Only checks read it.
- `stations`: what stations wrote. Only stations read it.

Everything else that a check writes is discarded.
"""

import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.sandbox.access_rules import (
    CacheLayout,
    CacheSeed,
    CacheSource,
    DownloadTransfer,
    Overlay,
    OverlayMethod,
    PolicyBuilder,
    ensure_directory,
)
from crucible.backends.sandbox.cache_catalog import (
    INSTALLED_LAYOUT,
    LAYOUTS,
    TOOL_HOMES,
    PackageCache,
    find_user_directories,
)
from crucible.backends.sandbox.cache_layers import (
    get_cache_home,
    get_project_cache_directory,
    get_sandbox_cache_directory,
)
from crucible.config.paths import expand_home
from crucible.utils.frozen import frozen_dataclass

type ProcessKind = Literal["station", "check", "setup"]

_MAX_CHANGE_LAYER_COUNT = 8  # More than the setup outputs that are cached or in use.
_STATION_CHANGE_LAYER_COUNT = 4
_MAX_CHECK_LAYER_COUNT = 16
_VISIBLE_CHECK_LAYER_COUNT = 4
_MOUNT_ROOT = Path("/tmp/.crucible-caches")  # In the sandbox's private /tmp.
_PDM_LOG_VARIABLE = "PDM_LOG_DIR"  # PDM fails if it cannot write its log, by default under ~/.local/state.
_MARKER_DIRECTORY_NAME = "seeded"
_INSTALL_WORDS = frozenset(("ci", "i", "install", "sync", "npx", "uvx", "dlx"))
_OTHER_CACHES = PackageCache("other", "", "XDG_CACHE_HOME")
# Without mounts, a cache that has no variable is inside a directory that has one.
_NESTED_PATHS = {
    "cargo-registry": "cargo_home/registry",
    "cargo-git": "cargo_home/git",
    "go-checksums": "gopath/pkg/sumdb",
    "gradle": "gradle_user_home/caches",
    "gradle-wrapper": "gradle_user_home/wrapper",
    "maven": "maven",
    "pnpm": "pnpm_home/store",  # pnpm 10 and earlier ignore the variable.
}


@frozen_dataclass
class _Layers:
    """The layers of one process. Each has a subdirectory for each cache."""

    kind: ProcessKind
    used_names: set[str]
    lower_roots: tuple[Path, ...]  # Lowest first.
    root: Path  # Receives the writes.
    project_directory: Path  # In Crucible's cache.
    working_directory: Path
    check_roots: tuple[Path, ...] = ()  # Those of `lower_roots` that hold checks' downloads.
    download_root: Path | None = None  # In a warm-up, receives the downloads in `root`.

    @property
    def keeps_writes(self) -> bool:
        return self.kind != "check" or self.download_root is not None

    @property
    def may_install(self) -> bool:
        """False for a check whose dependencies are installed, unless its command names an installer."""
        is_installed = not self.used_names.isdisjoint((".venv", "node_modules"))
        return self.keeps_writes or not is_installed or not self.used_names.isdisjoint(_INSTALL_WORDS)

    def uses_cache(self, cache: PackageCache) -> bool:
        return not self.used_names.isdisjoint(cache.indicators)

    def was_used_in_warmup(self, name: str) -> bool:
        return any((root / name).is_dir() for root in self.check_roots)

    def add_transfer(self, builder: PolicyBuilder, cache: PackageCache, name: str) -> None:
        if self.download_root:
            builder.download_transfers.append(
                DownloadTransfer(cache.name, self.root / name, self.download_root / name)
            )

    def list_sources(self, name: str) -> list[Path]:
        return [
            root / name for root in self.lower_roots if _has_entries(root / name) and _is_inside(root, name)
        ]


def mount_package_caches(
    builder: PolicyBuilder,
    environment: ExecutionEnvironment,
    kind: ProcessKind,
    used_names: set[str],
    find_overlay_method: Callable[[Path], OverlayMethod | None],
) -> None:
    """`find_overlay_method` returns None for a directory that cannot be the lower layer of an overlay."""
    layers = _select_layers(builder, environment, kind, used_names)

    def mount_cache(cache: PackageCache, path: Path, user_directory: Path | None, *, is_used: bool) -> None:
        layer = layers.root / cache.name
        sources = [*filter(None, [user_directory]), *layers.list_sources(cache.name)]
        has_entries, link_flag = _has_entries(layer), layers.project_directory / "linked" / cache.name
        has_links = link_flag.exists()  # Only seeding keeps those valid.
        if not (sources or has_links):
            if is_used and not layers.keeps_writes:
                builder.replace_path("ephemeral", path, layer)  # The host need not have `path`.
            elif is_used or has_entries:
                builder.replace_path("write", path, ensure_directory(layer))
        elif not has_links and (method := find_overlay_method(sources[0].resolve())):
            if has_entries:
                sources.append(layer)
            lower_directories = tuple(source.resolve() for source in sources)
            persists = is_used and layers.keeps_writes
            overlay = Overlay(lower_directories, ensure_directory(layer) if persists else None, method=method)
            builder.add_overlay(path, overlay)
        elif cache.is_installed and user_directory:
            builder.set_access("read", [path])
        else:
            ensure_directory(link_flag)
            builder.replace_path("write", path, layer)
            _add_seed(builder, layers, cache, cache.name, user_directory)

    for variable, default_path, indicators in TOOL_HOMES:
        path = expand_home(os.environ.get(variable) or default_path)
        builder.set_access(
            "ephemeral", [path if used_names.isdisjoint(indicators) else ensure_directory(path)]
        )
    mount_cache(_OTHER_CACHES, ensure_directory(get_cache_home()), None, is_used=True)
    builder.env[_PDM_LOG_VARIABLE] = str(get_cache_home() / "pdm-logs")
    layer_names = {layer.name for root in (*layers.lower_roots, layers.root) for layer in root.glob("*")}
    for cache, path in find_user_directories().items():
        is_used = kind == "setup" or environment.is_cache_warmup or layers.uses_cache(cache)
        layers.add_transfer(builder, cache, cache.name)
        if cache.name == "pnpm":  # pnpm avoids its default store if hard links from it fail.
            builder.env[cache.variable] = str(path)
        elif cache.name == "yarn" and os.geteuid() == 0 and layers.uses_cache(cache):
            # Without this variable, root's Yarn 1 uses /usr/local/share/.cache, which is read-only.
            builder.env["XDG_CACHE_HOME"] = str(path.parent)
        if _has_entries(path):
            mount_cache(cache, path, path, is_used=is_used)
        elif is_used or cache.name in layer_names:
            is_hidden = not builder.is_visible(path.resolve())  # Otherwise the mount point must exist.
            if is_hidden or ensure_directory(path).is_dir():
                mount_cache(cache, path, None, is_used=is_used)
    if kind == "check" and (builder.cache_seeds or layers.download_root):
        builder.disposable_paths.append(layers.root)


def redirect_package_caches(
    builder: PolicyBuilder, environment: ExecutionEnvironment, kind: ProcessKind, used_names: set[str]
) -> None:
    """Without mounts, direct the tools to the process's layer through their variables."""
    layers = _select_layers(builder, environment, kind, used_names)
    root = ensure_directory(layers.root)
    builder.set_access("read", layers.lower_roots)  # Setup's output can refer to them.
    builder.set_access("write", [root])
    if kind == "check":
        builder.disposable_paths.append(root)
    builder.env |= {
        name: str(root / name.lower()) for name in ("GOPATH", "PNPM_HOME", *(home[0] for home in TOOL_HOMES))
    }
    builder.env[_PDM_LOG_VARIABLE] = str(root / "pdm-logs")
    builder.env["MAVEN_OPTS"] = (
        f"{os.environ.get('MAVEN_OPTS', '')} -Dmaven.repo.local={root / 'maven'}".strip()
    )
    for cache, path in (*find_user_directories().items(), (_OTHER_CACHES, None)):
        user_directory = path if path and _has_entries(path) else None
        if cache.is_installed and user_directory:
            builder.set_access("read", [user_directory])
            builder.env[cache.variable] = str(user_directory)
        elif cache.variable or cache.name in _NESTED_PATHS:
            name = _NESTED_PATHS.get(cache.name, cache.name)
            if _is_inside(root, name):
                if kind != "check":  # A directory that has a rule cannot be replaced with a symlink.
                    paths = (root / Path(name).parts[0], ensure_directory(root / name).parent, root / name)
                    builder.set_access("write", paths)
                _add_seed(builder, layers, cache, name, user_directory)
                layers.add_transfer(builder, cache, name)
            if cache.variable:
                builder.env[cache.variable] = str(root / name)


def _select_layers(
    builder: PolicyBuilder, environment: ExecutionEnvironment, kind: ProcessKind, used_names: set[str]
) -> _Layers:
    project = get_project_cache_directory(Path(environment.checkout))
    base, changes, markers = project / "base", project / "changes", project / _MARKER_DIRECTORY_NAME
    change_roots = [changes / environment.setup_tree] if environment.setup_tree else []
    check_roots, download_root = [], None
    match kind:
        case "station":
            roots = [
                base,
                *_sort_by_mtime(changes.glob("*"))[-_STATION_CHANGE_LAYER_COUNT:],
                # Links that were seeded without mounts point at the very path that a mount replaces.
                project / ("stations" if builder.can_mount else "stations-redirected"),
            ]
        case "check":
            own_root = project / "checks" / f"{environment.cache_scope}-{environment.setup_tree}"
            all_roots = [root for root in _sort_by_mtime(own_root.parent.glob("*")) if root != own_root]
            older_roots = [root for root in all_roots if root.name.startswith(f"{environment.cache_scope}-")]
            older_roots = older_roots[1 - _VISIBLE_CHECK_LAYER_COUNT :]
            check_roots = [*older_roots, own_root]
            # An index that was written after another setup must not hide what this setup has added.
            roots = [*older_roots, base, *change_roots, own_root]
            roots.append(get_sandbox_cache_directory() / "staging" / uuid.uuid4().hex)
            if environment.is_cache_warmup:
                download_root = own_root
                builder.disposable_paths += all_roots[:-_MAX_CHECK_LAYER_COUNT]
        case "setup":
            roots = [base, *change_roots]
            outdated_roots = _sort_by_mtime(changes.glob("*"))[:-_MAX_CHANGE_LAYER_COUNT]
            builder.disposable_paths += [markers, *(root for root in outdated_roots if root not in roots)]
    return _Layers(
        kind,
        used_names,
        tuple(roots[:-1]),
        roots[-1],
        project,
        Path(environment.directory),
        tuple(check_roots),
        download_root,
    )


def _add_seed(
    builder: PolicyBuilder, layers: _Layers, cache: PackageCache, name: str, user_directory: Path | None
) -> None:
    """Fill the subdirectory `name` of the process's layer from the lower ones, before the process starts."""
    layout = LAYOUTS.get(cache.name) or (INSTALLED_LAYOUT if cache.is_installed else CacheLayout(""))
    directories = dict.fromkeys(layers.list_sources(name), False)
    was_used = layers.was_used_in_warmup(name)
    is_needed = was_used or layers.uses_cache(cache) or directories or _has_entries(layers.root / name)
    if user_directory and cache.name in LAYOUTS and is_needed:
        directories = {user_directory.resolve(): True} | directories
    if layout.is_install_only and not (was_used or layers.may_install):
        directories = {}
    sources = []
    for directory, is_user_cache in directories.items():
        if builder.can_mount:  # The layer is mounted over the user's own directory.
            builder.replace_path("read", mount_point := _MOUNT_ROOT / directory.relative_to("/"), directory)
        else:
            builder.set_access("read", [mount_point := directory])
        sources.append(CacheSource(directory, mount_point, is_user_cache))
    if sources or builder.can_mount or _has_entries(layers.root / name):  # Seeding also deletes stale links.
        seed = CacheSeed(
            cache.name,
            layout,
            layers.root / name,
            tuple(sources),
            layers.working_directory,
            frozenset(layers.used_names),
        )
        if layers.kind == "station":  # Without the words, which vary, a prewarmed process stays usable.
            marker = layers.project_directory / _MARKER_DIRECTORY_NAME / cache.name
            seed = replace(seed, command_words=frozenset(), marker=marker)
        builder.cache_seeds.append(seed)


def _sort_by_mtime(directories: Iterable[Path]) -> list[Path]:
    mtimes = {}
    for directory in directories:
        with suppress(OSError):
            mtimes[directory] = directory.stat().st_mtime_ns
    return sorted(mtimes, key=mtimes.__getitem__)


def _is_inside(root: Path, name: str) -> bool:
    """Without mounts, a process can write a layer's root, and could leave a symlink there."""
    return (root / name).resolve() == root.resolve() / name


def _has_entries(directory: Path) -> bool:
    with suppress(OSError), os.scandir(directory) as entries:
        return any(entries)
    return False
