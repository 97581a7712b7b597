"""Git works inside a sandboxed station, and cannot modify the operator's repository."""

from dataclasses import replace

import pytest

from tests.backends.runner_harness import build_shell_station

pytestmark = pytest.mark.sandboxed


async def run_script(runner_harness, script, **settings):
    result = await runner_harness.run_dispatch(build_shell_station(f"set -e; {script}", **settings))
    assert result.failure is None
    return result.text


def commit_to_worktree(runner_harness, files, message="Work"):
    commit = runner_harness.environment.commit_files(files, message)
    runner_harness.environment.run_git("checkout", "-q", commit, cwd=runner_harness.worktree)


def read_git_files(environment):
    """Return the content of each file in the operator's git directory, except Crucible's own."""
    paths = (environment.repo / ".git").rglob("*")
    return {
        path: path.read_bytes()
        for path in paths
        if path.is_file()
        and "crucible-stations" not in path.parts
        and environment.data_dir not in path.parents
    }


@pytest.fixture
def lfs_file(runner_harness, environment):
    environment.run_git("lfs", "install")
    attributes = "*.bin filter=lfs diff=lfs merge=lfs -text\n"
    commit_to_worktree(runner_harness, {".gitattributes": attributes, "data.bin": "one\n"})


async def test_git_commands_work_and_leave_repository_unchanged(runner_harness, environment, lfs_file):
    commit_to_worktree(runner_harness, {"data.bin": "two\n", "bug.txt": "bug\n"}, "Add a bug")
    environment.run_git("config", "alias.subjects", "log --format=%s")
    files_before = read_git_files(environment)
    script = """
        echo new > data.bin; git status --short; git stash -q; cat data.bin
        git revert --no-edit main > /dev/null; cat data.bin; git subjects -1
        git switch -qc topic; git branch -qD main; git tag v1; git config user.name Station"""

    output = await run_script(runner_harness, script)

    assert output.splitlines() == ["M data.bin", "two", "one", 'Revert "Add a bug"']
    assert not (runner_harness.worktree / "bug.txt").exists()
    assert read_git_files(environment) == files_before


async def test_lfs_status_works_in_place(runner_harness, environment, lfs_file):
    runner_harness.execution_environment = replace(
        runner_harness.execution_environment, directory=str(environment.repo)
    )
    files_before = read_git_files(environment)

    assert await run_script(runner_harness, "echo two > data.bin; git status --short -uno") == "M data.bin"
    assert read_git_files(environment) == files_before


async def test_next_dispatch_follows_worktree_head_and_keeps_stash(runner_harness):
    await run_script(runner_harness, "echo edit > README.md; git stash -q; git switch -qc topic")
    commit_to_worktree(runner_harness, {"other.txt": "x\n"}, "Move the base")

    output = await run_script(runner_harness, "git stash pop -q; git log -1 --format=%s; git status --short")

    assert output.splitlines() == ["Move the base", " M README.md"]


async def test_lock_of_killed_git_process_does_not_block_next_dispatch(runner_harness):
    await run_script(runner_harness, 'touch "$(git rev-parse --git-dir)/index.lock"')

    assert await run_script(runner_harness, "touch a; git add a; git status --short") == "A  a"


async def test_reset_does_not_follow_symlinks_in_station_git_directory(runner_harness, environment):
    script = f"""cd "$(git rev-parse --git-dir)"; rm -r refs config
        ln -s {environment.repo}/.git/refs {environment.repo}/.git/config ."""
    await run_script(runner_harness, script)
    commit_to_worktree(runner_harness, {"other.txt": "x\n"})
    files_before = read_git_files(environment)

    assert await run_script(runner_harness, "git branch topic; git status --short; echo ok") == "ok"
    assert read_git_files(environment) == files_before


async def test_submodule_is_readable(runner_harness, environment):
    environment.run_git("clone", "-q", environment.repo, environment.root / "library")
    git_options = ("-c", "protocol.file.allow=always")
    environment.run_git(*git_options, "submodule", "add", environment.root / "library")
    commit_to_worktree(runner_harness, {"other.txt": "x\n"})
    environment.run_git(*git_options, "submodule", "update", "--init", cwd=runner_harness.worktree)

    assert await run_script(runner_harness, "git status --short; git -C library log --format=%s") == "Work"
