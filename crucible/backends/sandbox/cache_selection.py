"""Selects the entries of a large cache that a project needs. An omitted entry is only downloaded again."""

import base64
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
lazy import sqlite3

from crucible.backends.sandbox.access_rules import DATABASE_NAME
from crucible.utils.files import read_text_or_empty

# The selected names in a directory, by its relative path with a trailing slash. Others are selected whole.
type CacheSelection = dict[str, set[str]]

_PYTHON_MANIFEST_GLOBS = (
    *("uv.lock", "pylock*.toml", "pyproject.toml", "*requirements*.txt", "requirements/*.txt"),
    *("setup.cfg", "setup.py", "tox.ini", "tox.toml", "noxfile.py", "Makefile", "[Jj]ustfile"),
)
_BUILD_REQUIREMENTS = ("editables", "setuptools", "wheel")  # A build needs these without a manifest's entry.
_REQUIREMENT_PATTERN = r"""(?m)^Requires-Dist: ([\w.-]+)(?:.*\bextra *== *["']([\w.-]+))?"""
_INTEGRITY_PATTERN = r"sha512-[A-Za-z0-9+/]{86}=="


def select_entries(cache_name: str, cache: Path, project: Path, words: Iterable[str]) -> CacheSelection:
    """`words` are those of the command, which can name packages too."""
    match cache_name:
        case "uv":
            manifest_words = re.findall(
                r"\[[\w.-]+\]|[\w.-]+", _read_manifests(project, _PYTHON_MANIFEST_GLOBS)
            )
            return _select_uv_packages(cache, {*manifest_words, *words, *_BUILD_REQUIREMENTS})
        # Without a package's URL, npm looks it up in metadata that only the cache's index can locate.
        case "npm" if '"resolved": "http' in (text := _read_manifests(project, ["package-lock.json"])):
            digests = map(_decode_integrity, re.findall(_INTEGRITY_PATTERN, text))
            paths = (f"_cacache/content-v2/sha512/{d[:2]}/{d[2:4]}/{d[4:]}" for d in digests)
            return _group_by_directory(paths)
        case "pnpm" if store := _find_pnpm_store(cache, read_text_or_empty(project / "package.json")):
            integrities = set(re.findall(_INTEGRITY_PATTERN, _read_manifests(project, ["pnpm-lock.yaml"])))
            return {"": {store.name}} | (_select_pnpm_files(store, integrities) if integrities else {})
    return {}


def _read_manifests(project: Path, globs: Iterable[str]) -> str:
    paths = [*project.glob(f"{prefix}{glob}") for glob in globs for prefix in ("", "*/")]
    return "\n".join(map(read_text_or_empty, paths))


def _group_by_directory(paths: Iterable[str]) -> CacheSelection:
    selection: CacheSelection = defaultdict(set)
    for path in paths:
        prefix = ""
        for name in path.split("/"):
            selection[prefix].add(name)
            prefix += f"{name}/"
    return dict(selection)


def _decode_integrity(integrity: str) -> str:
    return base64.b64decode(integrity.removeprefix("sha512-")).hex()


def _select_uv_packages(cache: Path, words: set[str]) -> CacheSelection:
    """Select every cached version of the packages that `words` name, and of their dependencies.

    A word in brackets names an extra.
    """

    def list_indexes(bucket: str) -> list[Path]:
        return [*cache.glob(f"{bucket}-v*/pypi"), *cache.glob(f"{bucket}-v*/index/*")]

    wheel_indexes = list_indexes("wheels")
    directories: dict[str, list[Path]] = defaultdict(list)
    for directory in [*index.glob("*") for index in wheel_indexes]:
        directories[directory.name].append(directory)
    names = set(map(_normalize_name, words))
    pending_names, requirements = list(names), set()
    for name in pending_names:  # Dependencies are appended during the iteration.
        for path in [*directory.glob("*/*.dist-info/METADATA") for directory in directories.pop(name, ())]:
            for requirement, extra in re.findall(_REQUIREMENT_PATTERN, read_text_or_empty(path)):
                if not extra or f"[{extra}]" in words:
                    requirements.add(requirement := _normalize_name(requirement))
                    pending_names.append(requirement)
    names |= requirements
    metadata_names = {f"{name}.rkyv" for name in names}
    return {
        f"{index.relative_to(cache)}/": entry_names.intersection(path.name for path in index.glob("*"))
        for indexes, entry_names in (
            ([*wheel_indexes, *list_indexes("sdists")], names),
            (list_indexes("simple"), metadata_names),
        )
        for index in indexes
    }


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _find_pnpm_store(cache: Path, manifest_text: str) -> Path | None:
    """Return the store of the project's pnpm, or else the newest. Each is named after its first pnpm."""
    match = re.search(r'"packageManager":\s*"pnpm@(\d+)', manifest_text)
    stores = {int(path.name[1:]): path for path in cache.glob("v*") if path.name[1:].isdecimal()}
    versions = [version for version in stores if not match or version <= int(match[1])]
    return stores[max(versions)] if versions else None


def _select_pnpm_files(store: Path, integrities: set[str]) -> CacheSelection:
    """Select the files of the locked packages, or every file if the store's index has an unknown format."""
    selection: CacheSelection = {}
    digests: set[str] = set()
    if (database := store / DATABASE_NAME).is_file():  # Version 11 and later.
        try:
            digests.update(_iterate_database_digests(database, integrities))
        except sqlite3.Error:
            return {}
    elif (store / "index").is_dir():
        package_prefixes = {_decode_integrity(integrity)[:64] for integrity in integrities}
        for shard in store.glob("index/*"):
            paths = [path for path in shard.iterdir() if shard.name + path.name[:62] in package_prefixes]
            selection[f"{store.name}/index/{shard.name}/"] = {path.name for path in paths}
            text = "".join(map(read_text_or_empty, paths))
            digests.update(map(_decode_integrity, re.findall(_INTEGRITY_PATTERN, text)))
    else:
        return {}
    shards = {f"{index:02x}": set[str]() for index in range(256)}
    for digest in digests:
        shards[digest[:2]].update((digest[2:], f"{digest[2:]}-exec"))
    return selection | {f"{store.name}/files/{shard}/": names for shard, names in shards.items()}


def _iterate_database_digests(database: Path, integrities: set[str]) -> Iterator[str]:
    """A key is an integrity, a tab and a package's name. Its MessagePack data has each file's digest."""
    query = "SELECT data FROM package_index WHERE key BETWEEN :key AND :key || '~'"
    with ExitStack() as stack:
        uri, log = f"{database.as_uri()}?immutable=1", Path(f"{database}-wal")
        if log.exists() and log.stat().st_size:  # A reader of the log writes beside it.
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            log.copy_into(directory)
            uri = database.copy_into(directory).as_uri()
        connection = stack.enter_context(closing(sqlite3.connect(uri, uri=True)))
        for integrity in integrities:
            for (data,) in connection.execute(query, {"key": integrity}):
                yield from map(bytes.decode, re.findall(rb"[0-9a-f]{128}", data))
