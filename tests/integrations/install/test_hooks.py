import os
import subprocess

import pytest

from crucible.domain.evidence import Evidence
from crucible.engine.client import EngineClient, EngineOptions
from crucible.errors import CrucibleError
from crucible.git.repository import Repository
from crucible.integrations.install.hook_checks import (
    get_staged_candidate,
    iterate_pushed_candidates,
    run_hook_checks,
)
from crucible.integrations.install.hooks import HookInstaller
from tests.support.scripted_project import BROKEN, CHECK, FIXED

NULL_OBJECT_ID = "0" * 40


@pytest.fixture
def repository(environment):
    return Repository(environment.repo, environment.repo / ".crucible")


@pytest.fixture
def count_check_runs(environment, scripted_project):
    """Configure a check, and return a function that counts its runs."""
    log_path = scripted_project.script_directory / "runs"
    log_path.touch()
    environment.configure(checks={"tests": f"echo ran$GIT_INDEX_FILE >> {log_path}; {CHECK}"})
    return lambda: log_path.read_text().splitlines().count("ran")


def try_git(environment, *args, **env):
    return subprocess.run(
        ["git", *args], cwd=environment.repo, env={**environment.env, **env}, capture_output=True, text=True
    )


def write_hook(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def add_remote(environment):
    environment.run_git("init", "-q", "--bare", str(environment.root / "remote.git"))
    environment.run_git("remote", "add", "origin", str(environment.root / "remote.git"))


def read_hook_state(environment):
    hook_paths = [
        path
        for path in (environment.repo / ".git").rglob("*")
        if "hooks" in str(path.relative_to(environment.repo))
    ]
    file_states = {
        path: (
            path.lstat().st_mode,
            path.is_symlink() and path.readlink(),
            path.is_file() and path.read_text(),
        )
        for path in hook_paths
    }
    return file_states, (environment.repo / ".git" / "config").read_text()


async def check_candidate(environment, candidate):
    async with EngineClient(environment.load_project(), EngineOptions(is_interactive=False)) as client:
        return await run_hook_checks(client, candidate, print)


def test_commit_checks_staged_tree_and_push_reuses_result(environment, scripted_project, count_check_runs):
    add_remote(environment)
    write_hook(
        environment.repo / ".git/hooks/pre-push", f'{{ echo "$1"; cat; }} > {environment.root}/hook.log'
    )
    assert "pre-commit and pre-push. Required: tests" in environment.run_crucible("install", "hook").stdout
    environment.write_files({"calc.py": FIXED, "notes.txt": "two\n"})
    environment.run_git("add", "notes.txt")

    rejected_commit = try_git(environment, "commit", "-m", "Only the notes")
    assert rejected_commit.returncode == 1 and "AssertionError: -1" in rejected_commit.stderr
    assert "refuses this commit: tests did not pass" in rejected_commit.stderr
    assert environment.run_git("status", "--porcelain").split("\n") == ["M calc.py", "M  notes.txt"]

    assert "tests passed" in try_git(environment, "commit", "-am", "Both").stderr
    assert try_git(environment, "push", "origin", "main").returncode == 0
    head = environment.run_git("rev-parse", "HEAD")
    hook_input = (environment.root / "hook.log").read_text()
    assert hook_input == f"origin\nrefs/heads/main {head} refs/heads/main {NULL_OBJECT_ID}\n"
    assert count_check_runs() == 2
    assert len(environment.run_git("worktree", "list").splitlines()) == 1


def test_commit_bypass_is_recorded_and_does_not_apply_to_push(environment, scripted_project, repository):
    add_remote(environment)
    HookInstaller(repository).install_hooks()
    result = try_git(
        environment, "commit", "--allow-empty", "-m", "Hotfix", CRUCIBLE_BYPASS="the site is down"
    )
    assert result.returncode == 0
    assert "refuses this push" in try_git(environment, "push", "origin", "main", CRUCIBLE_BYPASS=" ").stderr
    [bypass] = environment.run_json("install", "hook", "--status")["bypasses"]
    assert (bypass["hook"], bypass["subject"], bypass["reason"]) == ("pre-commit", "main", "the site is down")
    assert bypass["tree"] == environment.run_git("rev-parse", "HEAD^{tree}")


async def test_delivery_skips_hook_checks_and_its_evidence_is_reused(
    environment, scripted_project, count_check_runs, repository
):
    write_hook(environment.repo / ".githooks/pre-commit", f"echo operator >> {environment.root}/hook.log")
    environment.run_git("add", ".githooks")
    environment.run_git("commit", "-qm", "Hooks")
    environment.run_git("config", "core.hooksPath", ".githooks")
    HookInstaller(repository).install_hooks()
    scripted_project.script_station(
        "build", {"write": {"calc.py": FIXED, ".githooks/pre-commit": "#!/bin/sh\nexit 1\n"}}
    )
    await scripted_project.run_new_task(route="quick", approve=())
    task = await scripted_project.run_command("ship_task", "T-1")  # The edited hook is a risk signal.

    assert task.state == "shipped", task.reason
    assert (environment.root / "hook.log").read_text() == "operator\n"
    [result] = await check_candidate(environment, get_staged_candidate(repository))
    assert result.passed
    assert count_check_runs() == 1


async def test_cached_pass_requires_same_check_name_and_command(
    environment, scripted_project, count_check_runs, repository, store
):
    candidate = get_staged_candidate(repository)
    [failure] = await check_candidate(environment, candidate)
    for name, key in (("new-tests:tests", failure.key), ("tests", "another command")):
        await store.write(store.hooks.add_result, Evidence("check", name, candidate.tree, "passed", key=key))
    assert not (await check_candidate(environment, candidate))[0].passed
    assert count_check_runs() == 2


async def test_optional_and_unmatched_checks_are_skipped_and_modifying_check_fails(
    environment, scripted_project, repository
):
    environment.configure(
        checks={
            "optional": {"command": "false", "required": False},
            "python": {"command": "false", "paths": ["*.py"]},
            "format": {"command": "echo formatted > notes.txt", "paths": ["*.txt"]},
        }
    )
    environment.write_files({"notes.txt": "unformatted\n"})
    environment.run_git("add", "notes.txt")
    [result] = await check_candidate(environment, get_staged_candidate(repository))
    assert (result.name, result.passed) == ("format", False) and "rewrote notes.txt" in result.summary
    assert (environment.repo / "notes.txt").read_text() == "unformatted\n"


async def test_initial_commit_is_checked(environment, repository):
    environment.configure(checks={"tests": CHECK})
    environment.write_files({"calc.py": BROKEN})
    environment.run_git("add", "calc.py")
    [result] = await check_candidate(environment, get_staged_candidate(repository))
    assert result.outcome == "failed"


def test_push_candidates_exclude_refs_without_new_code(environment, scripted_project, repository):
    add_remote(environment)
    old_commit = environment.run_git("rev-parse", "HEAD")
    environment.run_git("push", "-q", "origin", "main")
    new_commit = environment.commit_files({"calc.py": FIXED})
    lines = [
        f"(delete) {NULL_OBJECT_ID} refs/heads/deleted {old_commit}",
        f"refs/tags/old {old_commit} refs/tags/old {NULL_OBJECT_ID}",
        f"refs/tags/new {new_commit} refs/tags/new {NULL_OBJECT_ID}",
        f"refs/notes/commits {new_commit} refs/notes/commits {NULL_OBJECT_ID}",
        f"HEAD@{{1 day ago}} {new_commit} refs/heads/main {old_commit}",
    ]
    candidates = iterate_pushed_candidates(repository, "origin", lines)
    base_commits = [(candidate.subject, candidate.base_commit) for candidate in candidates]
    assert base_commits == [("refs/tags/new", repository.empty_commit), ("refs/heads/main", old_commit)]


@pytest.mark.parametrize("hooks_location", [None, "--local", "--global", "link"])
def test_original_hooks_keep_name_and_sibling_files_and_are_restored(
    environment, scripted_project, repository, hooks_location
):
    hooks_directory = environment.repo / ("my hooks" if hooks_location else ".git/hooks")
    write_hook(hooks_directory / "shared", 'echo "$(basename "$0") failed" >&2; exit 1')
    write_hook(environment.repo / "dispatch", '. "$(dirname "$0")/shared"')
    for name in ("pre-commit", "commit-msg"):
        (hooks_directory / name).symlink_to(os.path.relpath(environment.repo / "dispatch", hooks_directory))
    if hooks_location == "link":
        (environment.repo / ".git/hooks").rename(environment.root / "samples")
        (environment.repo / ".git/hooks").symlink_to(hooks_directory)
    elif hooks_location:
        environment.run_git("config", hooks_location, "core.hooksPath", "my hooks")
    original_state, installer = read_hook_state(environment), HookInstaller(repository)

    installer.install_hooks()
    installer.install_hooks()
    assert installer.list_installed_hooks() == ["pre-commit", "pre-push"]
    assert try_git(environment, "commit", "--allow-empty", "-m", "No").stderr == "pre-commit failed\n"
    assert try_git(environment, "hook", "run", "commit-msg").stderr == "commit-msg failed\n"
    installer.uninstall_hooks()
    assert (installer.list_installed_hooks(), read_hook_state(environment)) == ([], original_state)


def test_original_hooks_run_after_checkout_is_moved(environment, scripted_project, repository):
    write_hook(environment.repo / ".githooks/pre-commit", "echo original >&2; exit 1")
    environment.run_git("config", "core.hooksPath", ".githooks")
    HookInstaller(repository).install_hooks()
    environment.repo = environment.repo.rename(environment.root / "moved")
    assert try_git(environment, "hook", "run", "pre-commit").stderr == "original\n"
    assert try_git(environment, "hook", "run", "pre-commit", CRUCIBLE_DELIVERING="1").stderr == "original\n"
    HookInstaller(Repository(environment.repo, environment.repo / ".crucible")).uninstall_hooks()
    assert environment.run_git("config", "core.hooksPath") == ".githooks"


def test_edited_or_overwritten_hook_is_preserved(environment, repository):
    hook, installer = environment.repo / ".git/hooks/pre-commit", HookInstaller(repository)
    write_hook(hook, "echo older")
    installer.install_hooks()
    hook.write_text(f"{hook.read_text()}echo added\n")
    with pytest.raises(CrucibleError, match="has been edited"):
        installer.install_hooks()
    write_hook(hook, "echo newer")
    with pytest.raises(CrucibleError, match="was overwritten"):
        installer.uninstall_hooks()
    assert "newer" in hook.read_text()
