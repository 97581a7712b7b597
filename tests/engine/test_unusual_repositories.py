"""Uncommon repository formats and git workflows."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.isolated_environment import CRUCIBLE
from tests.support.scripted_project import BROKEN, FIX, FIXED


@pytest.fixture
def edited_submodule(scripted_project, environment):
    library = environment.root / "library"
    environment.run_git("clone", "-q", str(environment.repo), str(library))
    environment.run_git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library), "lib")
    environment.run_git("commit", "-qm", "Add a submodule")
    scripted_project.script_station("build", {**FIX, "sh": "echo edited > lib/notes.txt"})


@pytest.mark.parametrize("kind", ["sha256", "shallow", "linked", "autocrlf"])
async def test_task_ships_on_updated_base(scripted_project, environment, kind):
    environment.commit_files({"more": "1\n"})
    other_checkout = environment.root / "other"
    if kind == "sha256":
        environment.run_git("init", "-q", "--object-format=sha256", str(other_checkout))
    elif kind == "shallow":
        environment.run_git("clone", "-q", "--depth=1", f"file://{environment.repo}", str(other_checkout))
    else:
        environment.run_git("config", "core.autocrlf", str(kind == "autocrlf"))
        environment.run_git("worktree", "add", "-qb", "topic", str(other_checkout))
    environment.repo = other_checkout
    environment.commit_files({"calc.py": BROKEN + "\n"})
    await scripted_project.run_new_task(approve=(), route="quick")
    environment.commit_files({"notes.txt": "two\n"})

    assert (await scripted_project.run_command("ship_task", "T-1")).state == "shipped"


async def test_non_utf8_paths_and_content_ship(scripted_project, environment):
    (environment.repo / "menu.txt").write_bytes(b"caf\xe9\n")
    environment.run_git("add", "menu.txt")
    environment.run_git("commit", "-qm", "Menu")
    (environment.repo / os.fsdecode(b"caf\xe9.txt")).touch()
    scripted_project.script_station("build", {**FIX, "sh": "echo tea >> menu.txt"})
    await scripted_project.run_new_task(approve=())

    patch = subprocess.check_output([*CRUCIBLE, "task", "diff", "T-1"], cwd=environment.repo)
    subprocess.run(["git", "apply", "--check"], cwd=environment.repo, input=patch, check=True)
    assert (await scripted_project.run_command("ship_task", "T-1")).state == "shipped"


async def test_submodule_edit_is_rejected_and_saved_on_discard(scripted_project, store, edited_submodule):
    assert (
        "a submodule was edited"
        in (await scripted_project.run_command("call_station", "build", "Fix add.")).task.reason
    )
    await scripted_project.run_command("discard_task", "T-1")

    assert "+edited" in store.artifacts.read("T-1", store.artifacts.list_names("T-1")[-1])


async def test_branch_created_in_worktree_keeps_its_commits(scripted_project, environment):
    worktree = Path((await scripted_project.run_new_task(approve=())).change.directory)
    environment.run_git("switch", "-qc", "mine", cwd=worktree)
    environment.run_git("commit", "-qam", "My commit", cwd=worktree)
    environment.commit_files({"notes.txt": "two\n"})

    assert (await scripted_project.run_command("ship_task", "T-1")).state == "shipped"
    assert scripted_project.list_commit_subjects("mine")[0] == "My commit"


async def test_in_place_commit_includes_assume_unchanged_file(scripted_project, environment):
    environment.run_git("update-index", "--assume-unchanged", "calc.py")
    scripted_project.script_station("build", {"write": {"calc.py": FIXED, "notes.txt": "two\n"}})
    await scripted_project.run_new_task(flags={"worktree": False})

    assert environment.run_git("show", "HEAD:calc.py") == FIXED.strip()
