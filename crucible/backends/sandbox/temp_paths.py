"""Find the paths under the host's temporary directories that a private /tmp must not hide."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from crucible.backends.sandbox.path_resolver import PathResolver
from crucible.backends.sandbox.toolchain_paths import find_absolute_paths

_SHELL_STATE_VARIABLES = ("PWD", "OLDPWD", "_")
_PROJECT_MARKER_NAMES = (".git", "package.json", "pyproject.toml", "Cargo.toml", "go.mod", "CMakeLists.txt")


def list_temp_directories() -> list[Path]:
    """Return the resolved temporary directories, parents first."""
    return list(_resolve_temp_directories(os.environ.get("TMPDIR") or "/tmp"))


@lru_cache
def _resolve_temp_directories(user_directory: str) -> list[Path]:
    return sorted({Path(path).resolve() for path in ("/tmp", "/var/tmp", user_directory)})


def find_top_level_entries(
    paths: Iterable[Path], temp_directories: Sequence[Path], resolver: PathResolver
) -> set[Path]:
    """Return each entry of `temp_directories` that contains one of `paths`, or the target of its symlinks.

    The whole entry is needed, because a program loads files from directories beside its own.
    """
    prefixes = [f"{directory}/" for directory in temp_directories]
    names = {
        prefix + variant.removeprefix(prefix).partition("/")[0]
        for path in set(paths)
        for variant in (os.path.normpath(path), str(resolver.resolve_path(path)))
        for prefix in prefixes
        if variant.startswith(prefix)
    }
    return set(map(Path, names))


def list_inherited_directories(temp_directories: Sequence[Path]) -> list[Path]:
    """Return the temporary directories' subdirectories that Crucible's variables name, such as a cache."""
    values = [value for name, value in os.environ.items() if name not in _SHELL_STATE_VARIABLES]
    prefixes = tuple(f"{directory}/" for directory in temp_directories)
    return [path for path in find_absolute_paths(values) if str(path).startswith(prefixes) and path.is_dir()]


def is_project(directory: Path) -> bool:
    return any(os.path.lexists(directory / name) for name in _PROJECT_MARKER_NAMES)


def list_projects(directory: Path) -> Iterator[Path]:
    """Yield the entries of `directory` that are projects, and that a relative path may therefore refer to."""
    with suppress(OSError), os.scandir(directory) as entries:
        yield from filter(is_project, (Path(entry) for entry in entries if entry.is_dir()))
