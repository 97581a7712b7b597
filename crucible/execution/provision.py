"""Adds the content that `git worktree add` omits: ignored files, submodules and LFS content."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from crucible.errors import CrucibleError
from crucible.execution.copy_untracked import copy_untracked
from crucible.execution.sibling_links import link_siblings
from crucible.git.command import Git, GitError
from crucible.git.files import read_submodule_paths
from crucible.utils.text import format_truncated_list

_MAX_INDIVIDUAL_LFS_FETCHES = 20  # More LFS files than this are fetched in one batch.
_MAX_LFS_POINTER_BYTES = 1024
_MAX_LISTED_PATHS = 3
_SUBMODULE_MODE = "160000"


def provision_worktree(
    checkout: Path, directory: Path, copy_patterns: Sequence[str], git: Git | None = None
) -> tuple[str, ...]:
    """Provision the worktree at `directory` and return the paths that snapshots must exclude. Idempotent.

    If an agent has had access to the worktree, pass a `git` with an explicit GIT_DIR.
    """
    if directory == checkout:
        return ()
    git = git or Git(directory)
    link_siblings(checkout, directory, directories_only=True)  # Agents load settings from parent directories.
    provision_git_content(checkout, git)
    return (*copy_untracked(checkout, directory, copy_patterns), *_list_untracked_cargo_outputs(git))


def list_modified_submodules(git: Git) -> list[str]:
    """List the submodules with uncommitted changes, which affect checks but cannot be in a snapshot."""
    return [
        path
        for name, path in read_submodule_paths(git).items()
        if (submodule_git := _open_submodule(git, name, path))
        and submodule_git("status", "--porcelain", "--untracked-files=no")
    ]


def create_submodule_patches(git: Git) -> dict[str, bytes]:
    """Stage the changes and new files in each submodule, and return them as patches by submodule path."""
    patches = {}
    for name, path in read_submodule_paths(git).items():
        if submodule_git := _open_submodule(git, name, path):
            submodule_git("add", "--all")
            recorded_commit = git.try_read("rev-parse", f"HEAD:{path}") or "HEAD"
            patches[path] = submodule_git.read_bytes("diff-index", "--cached", "--binary", recorded_commit)
    return {path: patch for path, patch in patches.items() if patch}


def _list_untracked_cargo_outputs(git: Git) -> list[str]:
    """List the paths that Cargo always writes, unless the project tracks them."""
    if not (git.directory / "Cargo.toml").exists():
        return []
    return [name for name in ("Cargo.lock", "target") if not git("ls-files", name)]


def provision_git_content(checkout: Path, git: Git) -> list[str]:
    """Check out LFS files and active submodules, recursively. Return the paths of the direct submodules."""
    _check_out_lfs_files(checkout, git)
    submodule_paths = read_submodule_paths(git)
    for name, path in submodule_paths.items():
        mode, _, entry = git("ls-files", "--stage", "--", f":(literal){path}").partition(" ")
        if mode != _SUBMODULE_MODE or git.try_read("config", "--bool", f"submodule.{name}.active") == "false":
            continue
        commit = entry.split()[0]
        submodule_git = _open_submodule(git, name, path)
        if not submodule_git or submodule_git.try_read("rev-parse", "HEAD") != commit:
            _check_out_submodule(git, name, path, commit, checkout / path)
            submodule_git = _open_submodule(git, name, path)
        if submodule_git:  # None if `.gitmodules` sets `update = none`.
            provision_git_content(checkout / path, submodule_git)
    return list(submodule_paths.values())


def _open_submodule(git: Git, name: str, path: str) -> Git | None:
    """Return a `Git` for the submodule, or None if it is not checked out.

    The content of the submodule's `.git` file is not used, because an agent can modify it.
    """
    directory = git.directory / path
    git_dir = Path(git("rev-parse", "--absolute-git-dir"), "modules", name)
    if ".." in git_dir.parts or not git_dir.is_dir() or not (directory / ".git").exists():
        return None
    return Git(directory, {"GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(directory)})


def _check_out_submodule(git: Git, name: str, path: str, commit: str, source: Path) -> None:
    """Check out `commit`, from the operator's clone at `source` if possible, without writing git config."""
    settings = {f"submodule.{name}.active": "true"}
    is_local = (source / ".git").exists() and Git(source).try_read("cat-file", "-e", commit) is not None
    if is_local:
        settings |= {f"submodule.{name}.url": str(source), "protocol.file.allow": "always"}
    try:
        if submodule_git := _open_submodule(git, name, path):
            submodule_git = submodule_git.with_env(GIT_LFS_SKIP_SMUDGE="1")
            if submodule_git.try_read("cat-file", "-e", commit) is None:
                remote = str(source) if is_local else "origin"
                submodule_git("fetch", "--quiet", "--no-recurse-submodules", remote, commit)
            submodule_git("checkout", "--quiet", "--force", "--detach", "--no-recurse-submodules", commit)
        elif not (git.directory / path / ".git").exists():
            configured_git = _override_config(git, settings).with_env(GIT_LFS_SKIP_SMUDGE="1")
            configured_git("submodule", "--quiet", "update", "--force", "--", f":(literal){path}")
    except GitError as error:
        raise CrucibleError(
            f"The submodule {path} at {commit[:10]} is not in your checkout, and could not be fetched "
            f"({error.cause.splitlines()[0]}).",
            "Run `git submodule update --init --recursive`, or deactivate the submodule: "
            f"git config submodule.{name}.active false",
        ) from None


def _check_out_lfs_files(checkout: Path, git: Git) -> None:
    """Replace LFS pointer files with their content."""
    attributes_file = git.directory / ".gitattributes"
    declares_lfs = attributes_file.is_file() and b"filter=lfs" in attributes_file.read_bytes()
    if not declares_lfs and not (checkout / ".git" / "lfs").is_dir():
        return
    pointers = _filter_lfs_pointers(git.read_fields("ls-files", "-z", ":(attr:filter=lfs)"), git.directory)
    if not pointers:
        return
    if not shutil.which("git-lfs") or not git.try_read("config", "filter.lfs.clean"):
        names = format_truncated_list(pointers, _MAX_LISTED_PATHS)
        raise CrucibleError(
            f"Cannot check out {names}: Git LFS is not installed or not configured.",
            "Install git-lfs, then run: git lfs install",
        )
    if (checkout / ".git").exists() and not git.try_read("config", "lfs.storage"):
        # A new clone of a submodule would otherwise use a separate, empty LFS store.
        common_dir = Git(checkout)("rev-parse", "--path-format=absolute", "--git-common-dir")
        git = _override_config(git, {"lfs.storage": f"{common_dir}/lfs"})
    git = git.with_env(GIT_LFS_SKIP_SMUDGE="0")
    git.run_command("lfs", "checkout")  # Works offline, but only for the versions in HEAD.
    if len(pointers := _filter_lfs_pointers(pointers, git.directory)) > _MAX_INDIVIDUAL_LFS_FETCHES:
        git.run_command("lfs", "pull")
        pointers = _filter_lfs_pointers(pointers, git.directory)
    for index, path in enumerate(pointers):
        result = git.run_command("lfs", "smudge", "--", path, stdin=(git.directory / path).read_bytes())
        if result.returncode:
            names = format_truncated_list(pointers[index:], _MAX_LISTED_PATHS)
            raise CrucibleError(f"Cannot fetch the Git LFS content of {names}.", "Run: git lfs pull")
        (git.directory / path).write_bytes(result.stdout)


def _filter_lfs_pointers(paths: Sequence[str], directory: Path) -> list[str]:
    return [path for path in paths if _is_lfs_pointer(directory.resolve() / path)]


def _is_lfs_pointer(file: Path) -> bool:
    return (
        file.is_file()
        and file.resolve() == file
        and file.stat().st_size < _MAX_LFS_POINTER_BYTES
        and file.read_bytes().startswith(b"version https://git-lfs.")
    )


def _override_config(git: Git, settings: Mapping[str, str]) -> Git:
    """Append `settings` to the GIT_CONFIG_* variables, which git's child processes inherit."""
    inherited_count = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    env = {"GIT_CONFIG_COUNT": str(inherited_count + len(settings))}
    for index, (key, value) in enumerate(settings.items(), inherited_count):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return git.with_env(**env)
