"""Compares a manifest with a lock file, for each package manager.

A comparator returns the names on which the two disagree, and nothing where the files cannot tell.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from crucible.analysis.documents import get_list, get_table, parse_json, parse_toml, parse_yaml
from crucible.utils.frozen import frozen_dataclass

_NODE_SECTIONS = ("dependencies", "devDependencies", "optionalDependencies")
_CARGO_SECTIONS = ("dependencies", "dev-dependencies", "build-dependencies")
_POETRY_KEYS = ("dependencies", "dev-dependencies", "group", "source", "extras")


@frozen_dataclass
class LockedManifest:
    manifest: str
    lock: str
    directory: str  # Of the manifest, relative to the lock file. "." if they are siblings.
    root_manifest: str  # The manifest next to the lock file.
    is_member: bool = False  # The lock file's workspace includes `directory`.
    member_names: frozenset[str] = frozenset()  # Read only for Yarn.


@lru_cache(maxsize=2)
def _parse_lock(parse: Callable[[str], dict[str, Any]], text: str) -> dict[str, Any]:
    """Parse the old and the new lock file once for all members of a workspace."""
    return parse(text)


def _get_node_dependencies(package: object) -> dict[str, Any]:
    return {**get_table(package, section) for section in _NODE_SECTIONS}


def _list_differences(left: dict[str, Any], right: dict[str, Any]) -> list[str]:
    return [name for name in left.keys() | right.keys() if left.get(name) != right.get(name)]


def _list_missing_member(files: LockedManifest) -> list[str]:
    """Return the disagreement for a manifest that has no entry in the lock file."""
    return ["a new workspace member"] if files.is_member and files.lock else []


def compare_npm(files: LockedManifest) -> list[str]:
    declared, lock = _get_node_dependencies(parse_json(files.manifest)), _parse_lock(parse_json, files.lock)
    if "packages" not in lock:  # Version 1 does not record the declared ranges.
        is_root = files.directory == "." and "lockfileVersion" in lock
        return [name for name in declared if is_root and name not in get_table(lock, "dependencies")]
    package = get_table(lock, "packages").get("" if files.directory == "." else files.directory)
    if package is None:
        return _list_missing_member(files)
    return _list_differences(declared, _get_node_dependencies(package))


def compare_pnpm(files: LockedManifest) -> list[str]:
    # Only the start of the last YAML document is parsed. The list of packages can have megabytes.
    lock = _parse_lock(parse_yaml, files.lock.rpartition("\n---\n")[2].partition("\npackages:")[0])
    importer = get_table(lock, "importers").get(files.directory) if "importers" in lock else lock
    if importer is None and files.is_member:  # pnpm needs no entry for a member without dependencies.
        importer = {}
    if not lock or importer is None or ("importers" not in lock and files.directory != "."):
        return []
    manifest = parse_json(files.manifest)
    declared = _get_node_dependencies(manifest)
    locked = get_table(importer, "specifiers") or {
        name: get_table(entry).get("specifier") for name, entry in _get_node_dependencies(importer).items()
    }
    overridden = {re.sub(r"(?<=.)@.*", "", key.rpartition(">")[2]) for key in get_table(lock, "overrides")}
    return [
        name
        for name in _list_differences(declared, locked)
        if not (name in overridden and name in locked and name in declared)
        and (name in declared or name not in get_table(manifest, "peerDependencies"))
    ]


def compare_yarn(files: LockedManifest) -> list[str]:
    root = parse_json(files.root_manifest)
    if files.directory != "." and not files.is_member:
        return []
    entries = re.findall(r"(?m)^([^\s#].*):$", files.lock)
    descriptors = {descriptor.strip('"') for entry in entries for descriptor in entry.split(", ")}
    resolutions = " ".join(get_table(root, "resolutions"))
    is_modern = "__metadata" in entries
    if is_modern and files.is_member and f'@workspace:{files.directory}"' not in files.lock:
        return _list_missing_member(files)
    return [
        name
        for name, version in _get_node_dependencies(parse_json(files.manifest)).items()
        if ":" not in str(version)
        and name not in resolutions
        and descriptors.isdisjoint((f"{name}@{version}", f"{name}@npm:{version}"))
        and (is_modern or name not in files.member_names)  # Yarn 1 omits workspace packages.
    ]


def _normalize_name(name: object) -> str:
    return re.sub(r"[-_.]+", "-", str(name)).lower()


def _normalize_specifier(specifier: str) -> frozenset[str]:
    """Return the clauses of a version specifier, without the parts that uv rewrites."""
    clauses = re.sub(r"[\s()]", "", specifier).split(",")
    return frozenset(re.sub(r"(?:\.0+)*(?:[-_.]?[A-Za-z].*)?$", "", clause) for clause in clauses if clause)


def _iterate_requirements(manifest: dict[str, Any]) -> Iterator[tuple[str, frozenset[str]]]:
    project = get_table(manifest, "project")
    groups = [
        get_list(project, "dependencies"),
        get_list(get_table(manifest, "tool", "uv"), "dev-dependencies"),
        *(
            get_list(table, name)
            for table in (
                get_table(project, "optional-dependencies"),
                get_table(manifest, "dependency-groups"),
            )
            for name in table
        ),
    ]
    for requirement in [*group for group in groups]:
        if isinstance(requirement, str) and (
            match := re.match(r"\s*([\w.-]+)\s*(?:\[.*?\])?([^;@]*)", requirement)
        ):
            yield _normalize_name(match[1]), _normalize_specifier(match[2])


def compare_uv(files: LockedManifest) -> list[str]:
    manifest = parse_toml(files.manifest)
    project = get_table(manifest, "project")
    source_pattern = rf'(?m)^source = {{ (?:editable|virtual) = "{re.escape(files.directory)}" }}'
    blocks = (block for block in files.lock.split("\n[[package]]\n") if re.search(source_pattern, block))
    if not project or get_table(manifest, "tool", "uv").get("managed") is False:
        return []
    if not (block := next(blocks, None)):
        return _list_missing_member(files)
    if "dependencies" in str(project.get("dynamic")):
        return []
    package = get_table(next(iter(get_list(parse_toml(f"[[package]]\n{block}"), "package")), None))
    metadata, groups = get_table(package, "metadata"), get_table(package, "metadata", "requires-dev")
    entries = [*get_list(metadata, "requires-dist"), *[*get_list(groups, name) for name in groups]]
    locked = {
        (_normalize_name(entry.get("name")), _normalize_specifier(str(entry.get("specifier", ""))))
        for entry in map(get_table, entries)
    }
    declared = set(_iterate_requirements(manifest))
    # uv records a path or URL instead of the specifier of a requirement that has a source.
    sourced_names = {
        _normalize_name(entry.get("name")) for entry in map(get_table, entries) if _has_source(entry)
    }
    declared_names = {name for name, _ in declared}
    names = [name for name, _ in declared ^ locked if name not in sourced_names & declared_names]
    version = str(project.get("version"))
    if re.fullmatch(r"[\d.]+", version) and package.get("version", version) != version:
        names.append("version")
    return names


def _has_source(entry: dict[str, Any]) -> bool:
    return not entry.keys().isdisjoint(("editable", "virtual", "directory", "path", "git", "url"))


def list_poetry_changes(old: LockedManifest, new: LockedManifest) -> list[str]:
    """List the sections that the lock file's `content-hash` covers and that changed while it did not."""
    old_hashes, new_hashes = (re.findall(r"(?m)^content-hash = .*", files.lock) for files in (old, new))
    if new.directory != "." or not new_hashes or old_hashes != new_hashes:
        return []
    return _list_differences(_get_poetry_sections(old.manifest), _get_poetry_sections(new.manifest))


def _get_poetry_sections(text: str) -> dict[str, Any]:
    manifest = parse_toml(text)
    project, poetry = get_table(manifest, "project"), get_table(manifest, "tool", "poetry")
    return {
        **{
            f"project.{key}": project.get(key)
            for key in ("dependencies", "optional-dependencies", "requires-python")
        },
        **{f"tool.poetry.{key}": poetry.get(key) for key in _POETRY_KEYS},
        "dependency-groups": manifest.get("dependency-groups"),
    }


def compare_cargo(files: LockedManifest) -> list[str]:
    manifest, root = parse_toml(files.manifest), get_table(parse_toml(files.root_manifest), "workspace")
    packages = [get_table(package) for package in get_list(_parse_lock(parse_toml, files.lock), "package")]
    versions: dict[str, list[str]] = {}
    for package in packages:
        versions.setdefault(str(package.get("name")), []).append(str(package.get("version")))
    tables = [manifest, *get_table(manifest, "target").values()]
    declared = [*get_table(table, section).items() for table in tables for section in _CARGO_SECTIONS]
    inherited = get_table(root, "dependencies")
    declared = [
        (key, inherited.get(key) if "workspace" in get_table(value) else value) for key, value in declared
    ]
    names = []
    for key, value in [*declared, *(inherited.items() if files.directory == "." else ())]:
        name = str(get_table(value).get("package", key))
        requirement = value if isinstance(value, str) else str(get_table(value).get("version"))
        if name in versions and not any(_satisfies_caret(version, requirement) for version in versions[name]):
            names.append(name)
    own = get_table(manifest, "package")
    entry = next(
        (item for item in packages if item.get("name") == own.get("name") and "source" not in item), None
    )
    if entry is None:
        return names if files.directory == "." else _list_missing_member(files)
    locked_names = {str(dependency).partition(" ")[0] for dependency in get_list(entry, "dependencies")}
    names += locked_names ^ {str(get_table(value).get("package", key)) for key, value in declared}
    version = own.get("version")
    if isinstance(version, dict):
        version = get_table(root, "package").get("version")
    return [*names, "version"] if version and version != entry.get("version") else names


def _satisfies_caret(version: str, requirement: str) -> bool:
    """Return whether `version` meets a caret or exact `requirement`. Other forms count as met."""
    match = re.fullmatch(r"([=^]?) *(\d{1,20}(?:\.\d{1,20}){0,2})", requirement)
    if not match or not (locked := re.match(r"\d{1,20}\.\d{1,20}\.\d{1,20}", version)):
        return True
    required, actual = ([int(part) for part in text.split(".")] for text in (match[2], locked[0]))
    nonzero_lengths = (index + 1 for index, part in enumerate(required) if part and match[1] != "=")
    length = next(nonzero_lengths, len(required))
    return actual[:length] == required[:length] and actual >= required


def compare_go(files: LockedManifest) -> list[str]:
    if files.directory != ".":
        return []
    manifest = re.sub(r"(?s)\b(?:exclude|retract) *\(.*?\)", "", re.sub(r"//.*", "", files.manifest))
    replaced = set(re.findall(r"(?m)^[ \t]*+(?:replace +)?(\S++)(?: v\S+)? +=>", manifest))
    sums = {tuple(line.replace("/go.mod ", " ").split()[:2]) for line in files.lock.splitlines()}
    required = re.findall(r"(?m)^[ \t]*+(?:require +)?([^\s.]++\.\S++) +(v\S+)[ \t]*$", manifest)
    return [
        module for module, version in required if module not in replaced and (module, version) not in sums
    ]
