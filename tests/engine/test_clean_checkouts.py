"""Checks and hooks run in a clean checkout of the candidate commit, and what they write does not ship."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.scripted_project import CHECK, FIX, FIXED, PASS

DISABLED_SANDBOX = {"enabled": False}


def install_pre_commit_hook(environment, script):
    path = environment.repo / ".git" / "hooks" / "pre-commit"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh -e\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("uses_worktree", [True, False])
async def test_check_sees_candidate_commit_on_branch(scripted_project, environment, uses_worktree):
    environment.run_git("tag", "v1")
    assertions = [
        "git ls-files --error-unmatch new.txt",
        'test -z "$(git status --porcelain)"',
        "git diff-index --quiet HEAD",
        "git symbolic-ref HEAD",
        'test "$(git diff --name-only main...HEAD | xargs)" = "calc.py new.txt"',
        "git describe --tags | grep v1-1-",
    ]
    environment.configure(checks={"tests": " && ".join(assertions)}, limits={"rounds": 0})
    scripted_project.script_station("build", {"write": {"calc.py": FIXED, "new.txt": "new\n"}})
    task = await scripted_project.run_new_task(route="quick", flags={"worktree": uses_worktree})

    assert task.state == "shipped", task.reason


async def test_station_cannot_modify_dependencies_of_checks(scripted_project, environment):
    environment.commit_files({".gitignore": "node_modules/\n"})
    environment.configure(
        checks={"tests": "sh node_modules/assert.sh"},
        workspace={"setup": "mkdir node_modules && echo 'grep -q + calc.py' > node_modules/assert.sh"},
        limits={"rounds": 0},
    )
    step = {"write": {"notes.txt": "two\n"}, "sh": "grep calc node_modules/* && : > node_modules/assert.sh"}
    scripted_project.script_station("build", step)
    task = await scripted_project.run_new_task(route="quick")

    assert (Path(task.change.directory) / "node_modules/assert.sh").read_text() == ""
    assert task.state in ("stuck", "waiting")
    assert scripted_project.list_evidence()[1]["outcome"] == "failed"


async def test_change_that_breaks_setup_returns_to_build(scripted_project, environment):
    environment.commit_files({"manifest": "a\n", "deps.lock": "a\n"})
    environment.configure(workspace={"setup": "diff manifest deps.lock || { echo 'error: stale'; exit 1; }"})
    scripted_project.script_station(
        "build", {"write": {"calc.py": FIXED, "manifest": "b\n"}}, {"write": {"deps.lock": "b\n"}}
    )
    task = await scripted_project.run_new_task(route="quick")

    assert task.state == "shipped", task.reason
    assert "error: stale" in scripted_project.list_briefs("build")[1]


@pytest.mark.parametrize("is_sandboxed", [pytest.param(True, marks=pytest.mark.sandboxed), False])
async def test_git_config_in_setup_and_hook_stays_out_of_repository(
    scripted_project, environment, is_sandboxed
):
    environment.run_git("config", "project.value", 'a "quoted" value')
    environment.configure(
        workspace={"setup": "git config core.hooksPath .husky && touch .git/hooks/pre-push"},
        sandbox={"enabled": is_sandboxed, "writable": [str(scripted_project.script_directory)]},
    )
    install_pre_commit_hook(
        environment,
        """test "$(git config project.value)" = 'a "quoted" value'
        git config hook.ran true
        cd "$(mktemp -d)" && git init -q && test -d .git && git commit -q --allow-empty -m Nested""",
    )
    config = (environment.repo / ".git/config").read_text()
    task = await scripted_project.run_new_task(route="quick")

    assert task.state == "shipped", task.reason
    assert (environment.repo / ".git/config").read_text() == config
    assert not (environment.repo / ".git/hooks/pre-push").exists()


@pytest.mark.parametrize("uses_worktree", [True, False])
async def test_formatter_edits_only_own_files(scripted_project, environment, uses_worktree):
    environment.configure(checks={"format": "sed -i 's/a + b/b + a/; s/one/ONE/' calc.py notes.txt"})
    install_pre_commit_hook(environment, ". .git/hooks/helper; git add notes.txt")
    environment.write_files({".git/hooks/helper": "echo hook >> notes.txt"})
    task = await scripted_project.run_new_task(route="quick", flags={"worktree": uses_worktree})

    assert task.state == "shipped", task.reason
    assert environment.run_git("diff", "--name-only", "HEAD~") == "calc.py"
    assert "b + a" in environment.run_git("show", "HEAD:calc.py")


async def test_edits_of_two_formatters_to_one_line_are_combined(scripted_project, environment):
    checks = {"order": "sed -i 's/a + b/b + a/' calc.py", "format": "sed -i 's/ + /+/' calc.py"}
    environment.configure(checks=checks, limits={"rounds": 0})
    task = await scripted_project.run_new_task(route="quick")

    assert task.state == "shipped", task.reason
    assert "return b+a" in environment.run_git("show", "HEAD:calc.py")


async def test_check_cannot_pass_on_edit_by_concurrent_check(scripted_project, environment):
    marker = scripted_project.script_directory / "edited"
    checks = {
        "generate": f"echo two > notes.txt; touch {marker}",
        "verify-notes": f"until test -e {marker}; do sleep 0.02; done; grep two notes.txt",
    }
    environment.configure(checks=checks, limits={"rounds": 0})

    assert (await scripted_project.run_new_task(route="quick")).state != "shipped"


async def test_blob_that_predates_eol_attribute_is_not_in_change(scripted_project, environment):
    (environment.repo / "run.bat").write_bytes(b"echo\r\n")
    (environment.repo / "mixed.bat").write_bytes(b"echo\r\necho\n")
    environment.run_git("add", "run.bat", "mixed.bat")
    environment.run_git("commit", "-qm", "Add scripts")
    environment.write_files({".gitattributes": "*.bat text eol=crlf\n"})
    environment.run_git("add", ".gitattributes")
    environment.run_git("commit", "-qm", "Add attributes")
    scripted_project.script_station("build", {**FIX, "sh": "touch *.bat"})
    task = await scripted_project.run_new_task(route="quick", approve=())

    assert task.status_reason.code == "approval_required"
    assert [file.path for file in task.files] == ["calc.py"]


async def test_sibling_directory_filter_and_version_file_work(scripted_project, environment):
    (environment.repo.parent / "library").mkdir()
    (environment.repo.parent / "library" / "data").write_text("shared")
    environment.run_git("config", "filter.case.smudge", "tr a-z A-Z")
    environment.run_git("config", "filter.case.clean", "tr A-Z a-z")
    environment.commit_files({".gitattributes": "*.up filter=case\n", "word.up": "WORD\n"})
    environment.write_files({".tool-versions": "nodejs 26\n"})
    probe = "grep shared ../library/data && grep WORD word.up && grep nodejs .tool-versions"
    environment.configure(checks={"tests": f"{probe} && {CHECK}"}, sandbox=DISABLED_SANDBOX)
    scripted_project.script_station("build", {"sh": f"{probe} && sed -i s/-/+/ calc.py"})
    task = await scripted_project.run_new_task(route="quick")

    assert task.state == "shipped", task.reason
    assert [file.path for file in task.files] == ["calc.py"]


async def test_base_and_proof_trees_survive_garbage_collection(scripted_project, environment):
    environment.commit_files({"tests/test_calc.sh": "true\n", "ruff.toml": 'lint.select = ["F"]\n'})
    files = {"calc.py": FIXED, "tests/test_calc.sh": ":\n", "ruff.toml": 'lint.select = ["E9"]\n'}
    scripted_project.script_station("build", {"write": files})
    change = (await scripted_project.run_new_task(route="quick", approve=())).change
    environment.run_git("reflog", "expire", "--expire=now", "--all")
    environment.run_git("gc", "-q", "--prune=now")

    alternate_trees = (change.old_tests_tree, change.new_tests_tree, change.base_config_tree)
    for tree in (change.base_tree, change.tree, *alternate_trees):
        assert environment.run_git("cat-file", "-t", tree) == "tree"


async def test_check_interrupted_by_earlier_release_is_recovered(scripted_project, environment, store):
    environment.commit_files({".gitignore": "*.local\n"})
    scripted_project.script_station("review", PASS)
    task = await scripted_project.run_new_task(route="quick", approve=())
    directory = Path(task.change.directory)
    (directory / "report.xml").write_text("check output")
    (backup_directory := directory.with_name(f"{directory.name}.ignored")).mkdir()
    (backup_directory / "notes.local").write_text("hidden")
    state = store.workspaces.find(task.unique_name)
    await store.write(store.workspaces.save, task.unique_name, replace(state, pending_operation="checking"))

    assert (await scripted_project.run_command("advance_task", "T-1")).tree == task.tree
    assert (directory / "notes.local").read_text() == "hidden"
    assert not (directory / "report.xml").exists()
