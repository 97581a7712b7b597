"""Give a station a writable git directory, which the sandbox mounts over that of its worktree.

It borrows the operator's objects and has copies of the refs and config, so no git command can modify the
operator's repository. Crucible never runs git in it, because the station controls its config.
"""

import shutil
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from crucible.backends.requests import ExecutionEnvironment
from crucible.config.paths import find_git_directories
from crucible.git.command import Git
from crucible.git.disposable_git_directory import GitDirectoryTemplate, read_git_directory_template
from crucible.git.repository import Repository
from crucible.utils.file_lock import FileLock
from crucible.utils.frozen import frozen_dataclass

# A stash may be the only copy of a station's work, so it survives a reset. `modules` is a mount point.
_PERSISTENT_NAMES = ("objects", "lfs", "logs", "modules")
_STASH_REF = "refs/stash"
_MAX_TEMPLATE_COUNT = 4


@frozen_dataclass
class StationGitDirectory:
    path: Path
    worktree: Path
    mount_point: Path  # The worktree's real git directory.

    def update_from_worktree(self) -> None:
        """Reset HEAD, the index, refs and config, if the engine has changed the worktree's git state."""
        self.path.mkdir(parents=True, exist_ok=True)  # Never replaced: a process may have it mounted.
        with FileLock(self.path.with_name("lock")).locked():
            stamp_file, stamp = self.path.with_name("stamp"), self._compute_stamp()
            if not stamp_file.exists() or stamp_file.read_text() != stamp:
                self._reset_state(_read_template(self.worktree, stamp))
                stamp_file.write_text(stamp)

    def _reset_state(self, template: GitDirectoryTemplate) -> None:
        for task_directory in self.path.parents[2].glob("*"):  # A worktree can be reused by another task.
            if task_directory != self.path.parents[1]:
                _remove_path(task_directory)
        staging_directory = self.path.with_name("staging")
        _remove_path(staging_directory)
        template.write_directory(staging_directory, {}, "unborn")
        self._copy_head_and_index(staging_directory)
        stash_file = self.path / _STASH_REF
        if stash_file.resolve() == stash_file and stash_file.is_file():
            (staging_directory / _STASH_REF).hardlink_to(stash_file)
        for entry in self.path.iterdir():
            if entry.name not in _PERSISTENT_NAMES:
                _remove_path(entry)
        for entry in staging_directory.iterdir():
            if not (self.path / entry.name).exists(follow_symlinks=False):
                entry.rename(self.path / entry.name)

    def remove_stale_locks(self) -> None:
        """Remove the lock files of a git process that was killed during the station's previous dispatch."""
        for lock_file in self.path.glob("*.lock"):
            _remove_path(lock_file)

    def _compute_stamp(self) -> str:
        index = self.mount_point / "index"
        return repr(((self.mount_point / "HEAD").read_bytes(), index.exists() and index.stat().st_mtime_ns))

    def _copy_head_and_index(self, directory: Path) -> None:
        head = (self.mount_point / "HEAD").read_bytes()
        if head.startswith(b"ref:"):  # The worktree is on a branch, or the repository uses reftable.
            head = Git(self.worktree).run_command("rev-parse", "--verify", "--quiet", "HEAD").stdout or head
        (directory / "HEAD").write_bytes(head)
        for pattern in ("index", "sharedindex.*"):
            for source in self.mount_point.glob(pattern):
                shutil.copy2(source, directory)  # Git compares the index's mtime with those of the files.


def find_station_git_directory(
    environment: ExecutionEnvironment, station_name: str
) -> StationGitDirectory | None:
    """Return None unless the station runs in a linked worktree other than the operator's checkout."""
    worktree = Path(environment.directory)
    if environment.directory == environment.checkout or environment.owns_git_directory:
        return None
    match find_git_directories(worktree):
        case [_, git_dir, common_dir] if git_dir.parent == common_dir / "worktrees":
            path = (
                git_dir
                / "crucible-stations"
                / worktree.name
                / f"station-{quote(station_name, safe='')}"
                / "git"
            )
            return StationGitDirectory(path, worktree, git_dir)
    return None


@lru_cache(maxsize=_MAX_TEMPLATE_COUNT)
def _read_template(worktree: Path, _stamp: str) -> GitDirectoryTemplate:
    """All stations start with the refs and config that were read first for this state of the worktree."""
    return read_git_directory_template(Repository(worktree, data_dir=worktree))


def _remove_path(path: Path) -> None:
    """Remove `path` without following a symlink, which a station may have created."""
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
