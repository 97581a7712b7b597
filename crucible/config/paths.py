"""The paths of the user's directories, the project root and the files bundled with the package."""

import os
from pathlib import Path

from platformdirs.unix import Unix

_XDG_DIRS = Unix("crucible")  # Also on macOS, where terminal programs conventionally use the XDG paths.


def get_user_config_dir() -> Path:
    return Path(os.environ.get("CRUCIBLE_GLOBAL_CONFIG") or _XDG_DIRS.user_config_dir)


def get_user_data_dir() -> Path:
    return Path(os.environ.get("CRUCIBLE_GLOBAL_DATA") or _XDG_DIRS.user_data_dir)


def get_worktrees_root() -> Path:
    return get_user_data_dir().resolve() / "worktrees"


def get_servers_dir() -> Path:
    """Return the directory of the session servers' sockets and tokens, which no sandbox may expose."""
    return get_user_data_dir().resolve() / "servers"


def expand_home(path: str) -> Path:
    """Expand a leading `~`. As in a shell, `~name` is unchanged if that user does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_bundled_path(name: str) -> Path:
    """Return the path of a data file: under `_bundled` in the wheel, or at the root of a source checkout."""
    package_dir = Path(__file__).parent.parent
    bundled_dir = package_dir / "_bundled"
    return (bundled_dir if bundled_dir.is_dir() else package_dir.parent) / name


def find_project_root(cwd: Path) -> Path:
    """Return the root of the git checkout that contains `cwd`, or `cwd` if there is none."""
    return next((directory for directory in (cwd, *cwd.parents) if (directory / ".git").exists()), cwd)


def find_git_directories(directory: Path) -> list[Path]:
    """Return `.git` and the directories that it points to. The last one is git's common directory.

    The files are read directly, because running git would add latency to every command and dispatch.
    """
    paths = [directory / ".git"]
    if paths[0].is_file():
        paths.append(directory / os.fsdecode(paths[0].read_bytes()).removeprefix("gitdir:").strip())
        if (commondir_file := paths[1] / "commondir").is_file():
            paths.append(paths[1] / os.fsdecode(commondir_file.read_bytes()).strip())
    return [path.resolve() for path in paths if path.exists()]


def list_git_data_dirs(root: Path) -> list[Path]:
    """Return the default data directories of all checkouts of the repository that `root` belongs to."""
    directories = [common_dir / "crucible" for common_dir in find_git_directories(root)[-1:]]
    return [*(directory, *directory.glob("checkouts/*")) for directory in directories]


def find_git_data_dir(root: Path) -> Path | None:
    """Return the default data directory of the checkout `root`, or None if it has no git directory.

    A linked worktree has its own, which is also in the common directory, so that it outlives the worktree.
    """
    match find_git_directories(root):
        case [_, git_dir, common_dir]:
            return common_dir / "crucible" / "checkouts" / git_dir.name
        case [*_, common_dir] if common_dir.is_dir():
            return common_dir / "crucible"
    return None
