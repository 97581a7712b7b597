"""Creates worktrees, submodules and staged changes with git commands."""

import shutil
import subprocess

from crucible.analysis.toolchains.environment import build_worktree_env
from crucible.domain.evidence import FileChange
from crucible.git.command import Git


def add_worktree(environment, name="worktree"):
    Git(environment.repo, {"GIT_LFS_SKIP_SMUDGE": "1"})(
        "worktree", "add", "-q", "--detach", str(environment.root / name)
    )
    return environment.root / name


def add_submodule(environment, parent, path, files):
    """Add a submodule and delete its remote, so that it can be cloned only from the checkout."""
    remote = environment.root / "remote"
    environment.run_git("init", "-q", str(remote))
    for name, text in files.items():
        (remote / name).write_text(text)
    environment.run_git("add", ".", cwd=remote)
    environment.run_git("commit", "-qm", "Start", cwd=remote)
    environment.run_git(
        "-c", "protocol.file.allow=always", "submodule", "-q", "add", str(remote), path, cwd=parent
    )
    environment.run_git("commit", "-qm", "Add a submodule", cwd=parent)
    shutil.rmtree(remote)
    return parent / path


def stage_change(environment, before, edits):
    """Stage `before`, then `edits` (None deletes a file). Return a `Git`, both trees and the changes."""
    trees = []
    for files in (before, edits):
        for name in (name for name, text in files.items() if text is None):
            (environment.repo / name).unlink()
        environment.write_files({name: text for name, text in files.items() if text is not None})
        environment.run_git("add", "-A")
        trees.append(environment.run_git("write-tree"))
    files = []
    for record in Git(environment.repo).read_fields("diff-tree", "-r", "-z", "--numstat", *trees):
        added, removed, path = record.split("\t")
        status = "added" if path not in before else "deleted" if edits[path] is None else "modified"
        files.append(FileChange(path, status, int(added), int(removed)))
    return Git(environment.repo), *trees, files


def run_check_command(environment, directory, command, **env):
    """Run `command` with a check's environment variables. Return its exit code and log path."""
    log = environment.root / "check.log"
    with log.open("wb") as output:
        result = subprocess.run(
            ["sh", "-c", command],
            cwd=directory,
            env={**environment.env, **build_worktree_env(environment.repo, directory), **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    return result.returncode, log
