"""`full_disk_delivery.py MODE`: delivers into the checkout with each amount of free space, until it fits.

The working directory must be a small, empty file system. Prints the number of attempts that failed.
"""

import itertools
import shutil
import sys
from pathlib import Path

from crucible.errors import CrucibleError
from crucible.git import commits
from crucible.git.command import Git
from crucible.git.repository import Repository

BLOCK_BYTES = 4096
OLD_FILES = {"edited": "old\n" * 1500, "deleted/a": "a", "file-to-directory": "b", "directory-to-file/c": "c"}
NEW_FILES = {
    "edited": "new\n" * 3000 + "old\n" * 1500,
    "added/nested/large": "x" * 3 * BLOCK_BYTES,
    "file-to-directory/d": "d",
    "directory-to-file": "e",
}


def commit_files(git, files):
    git("rm", "-r", "--quiet", "--ignore-unmatch", ".")
    for name, text in files.items():
        (git.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (git.directory / name).write_text(text)
    git("add", "--all")
    git("commit", "--message", "Work")
    return git("rev-parse", "HEAD")


def read_checkout(git):
    paths = [path for path in git.directory.rglob("*") if ".git" not in path.parts]
    files = {path: path.is_file() and path.read_text() for path in paths}
    return files, git("ls-files", "--stage"), git("rev-parse", "HEAD")


def deliver_until_success(mode):
    checkout, filler = Path("repo").absolute(), Path("filler")
    checkout.mkdir()
    git = Git(checkout)
    git("init", "--initial-branch=main", "--template=")
    repository = Repository(checkout, checkout / ".git/crucible")
    old, new = commit_files(git, OLD_FILES), commit_files(git, NEW_FILES)
    git("reset", "--hard", old)
    uncommitted_text = "uncommitted\n" if mode == "apply" else ""
    if mode == "apply":
        (checkout / "edited").write_text(OLD_FILES["edited"] + uncommitted_text)
    expected_state = read_checkout(git)
    for block_count in itertools.count():
        filler.write_bytes(bytes(shutil.disk_usage(".").free - block_count * BLOCK_BYTES))
        try:
            if mode == "apply":
                commits.apply_change(repository, old, new)
            else:
                commits.fast_forward_branch(repository, "main", new)
            break
        except CrucibleError:
            assert read_checkout(git) == expected_state, f"with {block_count} free blocks"
        finally:
            filler.unlink()
    for name, text in NEW_FILES.items():
        assert (checkout / name).read_text() == text + (uncommitted_text if name == "edited" else "")
    assert not any((checkout / ".git/crucible/backups").iterdir())
    return block_count


if __name__ == "__main__":
    print(deliver_until_success(sys.argv[1]))
