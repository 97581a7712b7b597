"""A reusable checkout that is reset, before each use, to exactly one tree and one setup output.

The reset trusts nothing in the directory. It deletes every path whose stamp differs from the one that was
recorded before the previous use, writes a new git directory, and restores what is missing.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path

from crucible.execution.copy_untracked import copy_paths
from crucible.execution.file_stamps import (
    FileStamps,
    compute_stamp,
    is_directory_stamp,
    list_root_paths,
    read_stamps,
    refresh_stamps,
    wait_for_clock_tick,
)
from crucible.execution.local_submodules import list_local_submodules
from crucible.execution.provision import provision_git_content
from crucible.execution.setup_cache import SetupOutput
from crucible.execution.setup_inputs import reset_access_times
from crucible.execution.sibling_links import link_siblings
from crucible.git.command import Git
from crucible.git.disposable_git_directory import read_git_directory_template
from crucible.git.private_index import PrivateIndex, is_under
from crucible.git.repository import Repository, create_internal_commit
from crucible.utils.files import remove_path
from crucible.utils.frozen import frozen_dataclass

_INDEX_MTIME_OFFSET_SECONDS = 2


@frozen_dataclass
class CheckoutTarget:
    base: str
    tree: str
    branch: str  # Checked out, at a commit of `tree` whose parent is `base`.
    base_branch: str | None
    copied_paths: tuple[str, ...] = ()
    is_staged: bool = False  # HEAD is at `base` and `tree` is in the index, as a pre-commit hook expects.


@frozen_dataclass
class _CheckoutState:
    layout_key: str = ""  # If this changes, no file is reused.
    stamps: FileStamps = field(default_factory=dict)
    output_id: str = ""
    output_roots: Sequence[str] = ()
    submodule_paths: Sequence[str] = ()
    reusable_submodules: dict[str, str] = field(default_factory=dict)  # The commit of each, by path.
    tree: str = ""
    is_index_stale: bool = False


class CleanCheckout:
    """The caller must hold the lock of `state_directory`. Sandboxed processes can write only `directory`."""

    def __init__(self, repository: Repository, state_directory: Path) -> None:
        self._repository = repository
        self._state_file = state_directory / "state.json"
        self._index = state_directory / "index"
        checkout = repository.checkout
        self._files_root = state_directory / "files"
        self.directory = self._files_root / (checkout.parent.name or "root") / checkout.name
        self.setup_tree = ""  # The tree that produced the setup output of the last reset.
        self.has_relocatable_setup = True  # Whether another checkout can use that output.
        self._scan: FileStamps | None = None
        self._state_stamp: int | None = None
        self._state = _CheckoutState()
        with suppress(FileNotFoundError, ValueError, TypeError):
            self._state_stamp = compute_stamp(self._state_file.stat())
            self._state = _CheckoutState(**json.loads(self._state_file.read_bytes()))

    @property
    def tree(self) -> str:
        """The tree of the last reset."""
        return self._state.tree

    @property
    def git(self) -> Git:
        """Valid only between `reset_files` and the first untrusted process, which can modify `.git`."""
        return Git(self.directory)

    @property
    def _trusted_git(self) -> Git:
        """Uses the operator's git directory, which checks cannot modify."""
        env = {"GIT_DIR": str(self._repository.git_dir), "GIT_WORK_TREE": str(self.directory)}
        return Git(self.directory, env)

    def can_use_output(self, output: SetupOutput) -> bool:
        if not output.metadata.roots:  # Its effects are elsewhere, and may be specific to one directory.
            return output.id == self._state.output_id
        return output.metadata.is_relocatable or output.metadata.origin == str(self.directory)

    def scan_files(self) -> None:
        """Read the stamps for the next reset, which must follow before an untrusted process starts."""
        self._scan = read_stamps(self.directory)

    def is_unused_since_scan(self) -> bool:
        """Every use rewrites the state file."""
        with suppress(FileNotFoundError):
            return compute_stamp(self._state_file.stat()) == self._state_stamp
        return False

    def reset_files(self, target: CheckoutTarget, output: SetupOutput | None) -> None:
        self.setup_tree = output.metadata.inputs.tree if output else ""
        self.has_relocatable_setup = not output or output.metadata.is_relocatable
        try:
            self._reset_files(target, output)
        except PermissionError:  # A check can leave files of another user, for example through a container.
            self._discard_files_root()
            self._reset_files(target, output)

    def _discard_files_root(self) -> None:
        """Delete the checkout and its parent directories, or rename them if they cannot be deleted."""
        self._save_state(None)
        try:
            remove_path(self._files_root)
        except PermissionError:
            self._files_root.rename(self._files_root.with_name(f"undeletable-{uuid.uuid4().hex}"))

    def _reset_files(self, target: CheckoutTarget, output: SetupOutput | None) -> None:
        checkout, state = self._repository.checkout, self._state
        self._save_state(None)  # If the reset is interrupted, the next one starts from an empty directory.
        self._reset_parent_directories()
        template = read_git_directory_template(self._repository)
        layout_key = repr((template.compute_conversion_digest(), target.copied_paths))
        if state.layout_key != layout_key or self.directory.is_symlink() or not self.directory.is_dir():
            state = self._remove_all_files()
        self.directory.chmod(0o755)
        remove_path(self.directory / ".git")
        base_tips = {target.base_branch: target.base} if target.base_branch else {}
        template.write_directory(
            self.directory / ".git", {**base_tips, target.branch: target.base}, target.branch
        )
        output_id = output.id if output else ""
        submodules = list_local_submodules(self._repository, target.tree)
        commits = {submodule.path: submodule.commit for submodule in submodules}
        reused_paths = {path for path, _ in commits.items() & state.reusable_submodules.items()}
        obsolete_paths = [
            *(path for path in state.submodule_paths if path not in reused_paths),
            *(state.output_roots if state.output_id != output_id else ()),
        ]
        if self._has_other_attributes(target.tree, state):
            obsolete_paths = [path.name for path in self.directory.iterdir() if path.name != ".git"]
            state = _CheckoutState()
        start_ns = (self.directory / ".git").stat().st_ctime_ns
        intact_stamps = self._remove_modified_paths(state.stamps, obsolete_paths)
        copy_paths(checkout, self.directory, target.copied_paths)  # Tracked files then replace these.
        is_intact = len(intact_stamps) == len(state.stamps) > 0 and not target.copied_paths
        self._check_out_tree(target, state, is_intact=is_intact)
        for submodule in submodules:
            submodule.check_out(self.directory, self._index.parent)
        submodule_paths = provision_git_content(checkout, self.git)
        shutil.copy2(self.directory / ".git" / "index", self._index)
        if output:
            copied_paths = set(target.copied_paths)  # Setup may have modified these.
            output.copy_files(
                self.directory, {path for path in intact_stamps if not is_under(path, copied_paths)}
            )
        output_roots = output.metadata.roots if output else ()
        stamps = refresh_stamps(self.directory, intact_stamps, start_ns)
        self._save_state(
            _CheckoutState(layout_key, stamps, output_id, output_roots, submodule_paths, commits, target.tree)
        )

    def start_setup(self) -> FileStamps:
        """Reset the access times, so that they show what setup reads. Return the stamps."""
        stamps = reset_access_times(self.directory, read_stamps(self.directory))
        self._save_state(replace(self._state, stamps=stamps, is_index_stale=True))
        # Without these, `git status` or `git describe --dirty` in setup would read every file.
        self.git("config", "core.trustctime", "false")
        index_time = time.time() + _INDEX_MTIME_OFFSET_SECONDS
        os.utime(self.directory / ".git" / "index", (index_time, index_time))
        return stamps

    def list_setup_output(self, copied_paths: Sequence[str]) -> FileStamps:
        """Return the stamps of the paths that setup created, and of the copied files that it modified."""
        old_stamps, copied_roots = self._state.stamps, set(copied_paths)
        output_stamps: FileStamps = {}
        for path, stamp in read_stamps(self.directory).items():
            parent = path.rpartition("/")[0]
            if path in old_stamps:
                is_output = stamp != old_stamps[path] and is_under(path, copied_roots)
            else:  # A tracked file that became a directory is restored.
                is_output = (
                    not parent or parent in output_stamps or is_directory_stamp(old_stamps.get(parent, 0))
                )
            if is_output:
                output_stamps[path] = stamp
        return output_stamps

    def finish_setup(self, output: SetupOutput, output_stamps: FileStamps) -> None:
        """Record that the directory already contains `output`, so that the next reset does not copy it."""
        stamps = self._state.stamps | {path: output_stamps[path] for path in output.stamps}
        self._state = replace(
            self._state, stamps=stamps, output_id=output.id, output_roots=output.metadata.roots
        )

    def copy_hooks(self) -> None:
        """Copy the operator's `.git/hooks`, because a hook may call other scripts in that directory."""
        if (source := self._repository.common_dir / "hooks").is_dir():
            for path in filter(Path.exists, source.iterdir()):
                path.copy_into(self.directory / ".git" / "hooks", preserve_metadata=True)

    def capture_tracked_files(self) -> str:
        """Write a tree of the tracked files as they are now, to the operator's repository."""
        index = PrivateIndex(self._trusted_git, self._index.with_name("capture.index"))
        index.remove_stale_lock()
        index.copy_from_index(self._index)
        return index.capture_tracked_files()

    def delete_files(self) -> None:
        """Free the disk space. The sibling symlinks remain, because setup output can refer to them."""
        self._save_state(None)
        remove_path(self.directory)

    def _reset_parent_directories(self) -> None:
        """Mirror two levels above the checkout, and remove what an unsandboxed process created there."""
        checkout = self._repository.checkout
        if self.directory.parent.is_symlink():  # A sibling link from before the repository moved.
            self.directory.parent.unlink()
        for original, copy in ((checkout.parent, self.directory.parent), (checkout, self.directory)):
            for path in copy.parent.glob("*"):
                if path != copy and not path.is_symlink():
                    remove_path(path)
            link_siblings(original, copy)

    def _remove_all_files(self) -> _CheckoutState:
        remove_path(self.directory)
        self.directory.mkdir()
        return _CheckoutState()

    def _has_other_attributes(self, tree: str, state: _CheckoutState) -> bool:
        """Return whether `.gitattributes` files differ, since they affect files that git does not rewrite."""
        if not state.stamps:
            return False
        arguments = ("diff-tree", "-r", "--quiet", state.tree, tree, "--", "*.gitattributes")
        return self.git.run_command(*arguments).returncode != 0  # Also if `state.tree` no longer exists.

    def _remove_modified_paths(
        self, expected_stamps: FileStamps, obsolete_paths: Sequence[str]
    ) -> FileStamps:
        """Remove `obsolete_paths` and all that differs from `expected_stamps`. Return what remains."""
        stamps, self._scan = self._scan or read_stamps(self.directory), None
        differing_paths = (path for path, _ in stamps.items() ^ expected_stamps.items())
        removed_paths = {path for path in (*obsolete_paths, *differing_paths) if path in stamps}
        # Only a directory that was expected can contain entries that do not differ themselves.
        if any(is_directory_stamp(expected_stamps.get(path, 0)) for path in removed_paths):
            for path in stamps:  # Parents come first.
                if path.rpartition("/")[0] in removed_paths:
                    removed_paths.add(path)
        for path in list_root_paths(removed_paths):
            remove_path(self.directory / path)
        for path in removed_paths:
            del stamps[path]
        return stamps

    def _check_out_tree(self, target: CheckoutTarget, state: _CheckoutState, *, is_intact: bool) -> None:
        """Update HEAD, the index and the tracked files. If `is_intact`, no file has changed since `state`."""
        git, git_dir = self.git, self.directory / ".git"
        if state.stamps:
            shutil.copy2(self._index, git_dir / "index")
        if state.is_index_stale:
            git.run_command("update-index", "-q", "--ignore-submodules", "--refresh")
        lfs_git = git.with_env(GIT_LFS_SKIP_SMUDGE="0", GIT_LFS_SKIP_DOWNLOAD_ERRORS="1")
        options = ("-c", f"lfs.storage={self._repository.lfs_storage}")
        read_tree = (*options, "read-tree", "-u", "--no-recurse-submodules")
        # Unlike --reset, -m skips the files that both trees share. It fails if an untracked path conflicts.
        if not is_intact or state.is_index_stale or lfs_git.try_read(*read_tree, "-m", target.tree) is None:
            lfs_git(*read_tree, "--reset", target.tree)
        if not target.is_staged and self._repository.get_tree(target.base) != target.tree:
            commit = create_internal_commit(git, target.tree, [target.base], "chore: candidate change")
            branch_file = git_dir / "refs" / "heads" / target.branch
            branch_file.parent.mkdir(parents=True, exist_ok=True)
            branch_file.write_text(f"{commit}\n")

    def _save_state(self, state: _CheckoutState | None) -> None:
        self._state = state or _CheckoutState()
        self._state_file.unlink(missing_ok=True)
        if state:
            self._state_file.write_text(json.dumps(vars(state)))
            wait_for_clock_tick(self._state_file)
