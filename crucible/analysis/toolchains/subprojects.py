"""Finds the subprojects of a monorepo, and the paths that each one's checks depend on."""

import posixpath
import re
from collections.abc import Collection, Iterable

from crucible.analysis.documents import get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.jvm import GRADLE_FILES
from crucible.utils.globs import escape_glob

MANIFEST_NAMES = (
    *("pyproject.toml", "setup.py", "requirements.txt", "package.json", "go.mod", "Cargo.toml"),
    *("CMakeLists.txt", "pom.xml", *GRADLE_FILES),
)

_MAX_DEPTH = 3
_AUXILIARY_DIRECTORY_PATTERN = re.compile(
    r"(?i)(?:^|/)(?:\.[^/]*|(?:[^/]*[-_])?(?:examples?|samples?|demos?|fixtures?|templates?|docs?|tests?|testdata"
    r"|bench\w*|fuzz\w*|playground|e2e|vendor(?:ed)?|third[-_]?party|external|deps|node_modules|website|support"
    r"|scripts|contrib)_*)(?:/|$)"
)


def list_subproject_directories(files: Iterable[str]) -> list[str]:
    """Return the subdirectories that have a manifest among `files`, parents first."""
    suffixes = tuple(f"/{name}" for name in MANIFEST_NAMES)
    paths = (path for path in files if path.endswith(suffixes) and path.count("/") <= _MAX_DEPTH)
    directories = set(map(posixpath.dirname, paths))
    return sorted(
        directory for directory in directories if not _AUXILIARY_DIRECTORY_PATTERN.search(directory)
    )


def build_scope(
    manifests: ProjectManifests, directory: str, directories: Collection[str], *, has_root_tests: bool
) -> tuple[str, ...]:
    """Return the globs of the paths that can affect the subproject in `directory`.

    Unless the root is a project with its own tests, files that belong to no subproject count as shared.
    """
    own_directories = [directory]
    for current in own_directories:
        dependencies = _list_local_dependencies(manifests, current, directories)
        own_directories += [other for other in dependencies if other not in own_directories]
    patterns = [f"/{escape_glob(path)}/**" for path in own_directories]
    if has_root_tests:
        return (*patterns, *(f"/{name}" for name in MANIFEST_NAMES if name in manifests.files), "/*lock*")
    unrelated_directories = (other for other in directories if not directory.startswith(f"{other}/"))
    exclusions = [
        f"!/{escape_glob(path)}/**" for path in unrelated_directories if path not in own_directories
    ]
    return ("*", *exclusions, *patterns) if exclusions else ()


def _list_local_dependencies(
    manifests: ProjectManifests, directory: str, directories: Collection[str]
) -> list[str]:
    """Return the directories that the manifests in `directory` mention, by relative path or package name."""
    text = "\n".join(
        manifests.read_text(f"{directory}/{name}") for name in (*MANIFEST_NAMES, "tsconfig.json")
    )
    paths = [posixpath.normpath(f"{directory}/{path}") for path in re.findall(r"\.\./[\w./-]+", text)]
    words = set(re.findall(r"[@\w][\w./-]*", text))
    return [
        *(path for path in paths if path in manifests.directories and not directory.startswith(f"{path}/")),
        *(other for other in directories if _read_package_name(manifests, other) in words),
    ]


def _read_package_name(manifests: ProjectManifests, directory: str) -> str:
    module = re.search(r"(?m)^module +(\S+)", manifests.read_text(f"{directory}/go.mod"))
    return (
        get_text(manifests.read_json(f"{directory}/package.json"), "name")
        or get_text(manifests.read_toml(f"{directory}/pyproject.toml"), "project", "name")
        or get_text(manifests.read_toml(f"{directory}/Cargo.toml"), "package", "name")
        or (module[1] if module else "")
    )
