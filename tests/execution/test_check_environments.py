"""Resetting clean checkouts, and caching setup output."""

import asyncio
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from crucible.backends.settings import build_backend_settings
from crucible.execution import check_batch, check_environments, clean_checkout, setup_inputs
from crucible.execution.clean_checkout import CheckoutTarget, CleanCheckout
from crucible.execution.local_executor import LocalExecutor
from crucible.execution.requests import CheckSpec, ChecksRequest, SetupSpec, WorkspaceSpec
from crucible.git.command import Git
from crucible.git.disposable_git_directory import GitDirectoryTemplate
from crucible.git.repository import Repository
from crucible.utils.files import remove_path
from tests.analysis.test_worktree_env import EDITABLE_FINDER_SOURCE, create_virtualenv
from tests.execution.test_executor import SilentChannel
from tests.support.scripted_project import wait_until
from tests.support.trees import add_submodule

INSTALL_COMMAND = "mkdir -p deps/lib && cat manifest > deps/lib/module"


class Harness:
    """Runs commands as checks of HEAD, with a setup command whose runs are counted."""

    def __init__(self, environment, executor):
        self.environment = environment
        self.executor = executor
        self.setup = SetupSpec(INSTALL_COMMAND)
        self._run_log = environment.root / "setup-runs"

    @property
    def setup_run_count(self):
        return len(self._run_log.read_text().splitlines())

    def build_spec(self, key=None):
        base, tree = self.environment.run_git("rev-parse", "HEAD", "HEAD^{tree}").split()
        settings = build_backend_settings(self.environment.load_project().config, yolo=False)
        setup = replace(self.setup, command=f"echo >> {self._run_log}; {self.setup.command}")
        return WorkspaceSpec(key, "T-1", base, base, tree, settings, setup)

    async def assert_passes(self, command):
        request = ChecksRequest(self.build_spec(), (CheckSpec("check", command, 60),))
        [result] = (await self.executor.run_checks(request, SilentChannel())).results
        assert result.outcome == "passed", result.excerpt

    async def prepare_worktree(self, key):
        await self.executor.prepare_workspace(self.build_spec(key), SilentChannel())
        return self.environment.load_project().worktrees_dir / key

    def find_cached_paths(self, pattern):
        root = self.environment.load_project().worktrees_dir
        return list(Path(f"{root}.checks/setup").glob(f"*/{pattern}"))


@pytest.fixture
async def harness(environment, store):
    environment.configure(sandbox={"enabled": False})
    environment.commit_files({"manifest": "v1\n", "src/main.txt": "main\n", ".gitignore": "deps/\n.venv/\n"})
    project = environment.load_project()
    executor = LocalExecutor(Repository(project.root, project.data_dir), project.worktrees_dir, store)
    yield Harness(environment, executor)
    await executor.close()


async def test_writes_of_check_do_not_affect_later_run(harness):
    list_modes = "find . -path ./.git -prune -o -print | xargs ls -ld | cut -c1-10"
    listing = f"{{ {list_modes}; grep -r . *; git config -l; }}"
    expected_file = harness.environment.root / "expected"
    await harness.assert_passes(f"{listing} | sort > {expected_file}")
    for command in (
        "for f in deps/lib/module manifest; do cp -p $f old; echo v2 > $f; touch -r old $f; done",
        "touch deps/lib/extra src/extra; mkdir empty; chmod 500 deps/lib src; chmod +x manifest",
        f"rm -r deps src; ln -s {harness.environment.repo}/src deps; echo > src",
        "git config core.fsmonitor false; git update-index --skip-worktree manifest; rm manifest",
        "rm -rf .git ./*",
    ):
        await harness.assert_passes(command)
        await harness.assert_passes(
            f"{listing} | sort | diff {expected_file} - && git diff-index --quiet HEAD"
        )

    assert harness.setup_run_count == 1
    assert harness.environment.run_git("status", "--porcelain") == ""


async def test_concurrent_checks_and_base_run_share_no_ignored_file(harness, environment):
    marker = environment.tmp / "written"
    command = (
        f"touch deps/own.$$ {marker}.$$; until test $(ls {marker}.* | wc -l) -eq 3; do sleep 0.02; done; "
        'test "$(echo deps/own.*)" = deps/own.$$'
    )
    spec, check = harness.build_spec(), CheckSpec("check", command, 60)
    responses = await asyncio.gather(
        harness.executor.run_checks(ChecksRequest(spec, (check, check)), SilentChannel()),
        harness.executor.run_checks(ChecksRequest(spec, (check,), spec.tree), SilentChannel()),
    )

    assert [result.outcome for response in responses for result in response.results] == ["passed"] * 3
    assert harness.setup_run_count == 1


@pytest.mark.parametrize(("suffix", "expected_checkout_count"), [("", 2), ("\\0", 1)])
async def test_checkout_is_reset_between_checks(
    harness, environment, monkeypatch, suffix, expected_checkout_count
):
    """A binary file that contains its own path cannot be copied to another checkout."""
    monkeypatch.setattr(check_batch, "_MAX_CHECKOUT_COUNT", 2)
    harness.setup = SetupSpec(f"mkdir deps && printf '%s{suffix}' \"$PWD\" > deps/library")
    log = environment.tmp / "directories"
    checks = tuple(CheckSpec(name, f"mkdir deps/output && pwd >> {log}", 60) for name in "abc")
    response = await harness.executor.run_checks(ChecksRequest(harness.build_spec(), checks), SilentChannel())

    assert [(result.log.name[-5:], result.outcome) for result in response.results] == [
        (f"{name}.log", "passed") for name in "abc"
    ]
    assert (len(set(log.read_text().split())), harness.setup_run_count) == (expected_checkout_count, 1)


async def test_directory_of_previous_tree_is_not_preserved(harness, environment):
    await harness.assert_passes("test -d src")
    environment.run_git("rm", "-rq", "src")
    environment.run_git("commit", "-qm", "Remove src")
    harness.setup = SetupSpec("true")
    for _ in range(2):
        await harness.assert_passes("mkdir src ../output")


async def test_undeletable_checkout_is_replaced(harness, environment, monkeypatch):
    def remove_unless_protected(path):  # File modes do not restrict root or the owner.
        if any(path.rglob("protected")):
            raise PermissionError(path)
        remove_path(path)

    monkeypatch.setattr(clean_checkout, "remove_path", remove_unless_protected)
    await harness.assert_passes("mkdir -p output/protected")
    for _ in range(2):
        await harness.assert_passes("test ! -e output && grep main src/main.txt && grep v1 deps/lib/module")

    root = Path(f"{environment.load_project().worktrees_dir}.checks")
    assert len(list(root.glob("01/undeletable-*"))) == 1


async def test_unmodified_files_are_reused(harness):
    marker = harness.environment.root / "marker"
    await harness.assert_passes(f"touch {marker}")
    await harness.assert_passes(f'test -z "$(find deps src -type f -cnewer {marker})"')


async def test_intact_checkout_moves_to_another_tree(harness, environment):
    for _ in range(2):
        await harness.assert_passes("touch src/new.txt")
    environment.run_git("mv", "src/main.txt", "src/old.txt")
    environment.commit_files({"src/main.txt/file": "file\n", "src/new.txt": "new\n"})

    await harness.assert_passes('test -z "$(git status --porcelain)" && grep new src/new.txt')


async def test_early_scan_is_used_only_if_checkout_was_not_used_since(environment, monkeypatch, harness):
    monkeypatch.setattr(check_environments, "_MIN_SCAN_STATE_BYTES", 0)
    environments = harness.executor._environments
    await harness.assert_passes("touch first")
    environments.start_scan(None)
    await harness.assert_passes("test ! -e first")

    environments.start_scan("other")
    scanned_checkout = await environments._scans["other"]
    await harness.assert_passes("touch second")
    with environments._lease_checkout(scanned_checkout) as checkout:
        assert (checkout.directory / "second").exists()
        assert checkout is not scanned_checkout

    environments.renew_scan("other")
    renewed_checkout = await environments._scans["other"]
    environments.renew_scan("other")
    assert await environments._scans["other"] is renewed_checkout is not scanned_checkout


async def test_submodule_is_reset_and_its_unmodified_files_are_reused(harness, environment):
    library = add_submodule(environment, environment.repo, "lib", dict.fromkeys(("a", "b", "c"), "v1"))
    marker = environment.root / "marker"
    is_clean = 'test -z "$(git status --porcelain --ignore-submodules=none)"'
    await harness.assert_passes(f"{is_clean} && git -C lib log")
    await harness.assert_passes(f"touch {marker}; echo v2 > lib/a; rm lib/b lib/.git; touch lib/extra")
    await harness.assert_passes(f'{is_clean} && grep v1 lib/a && test -z "$(find lib/c -cnewer {marker})"')

    environment.run_git("mv", "a", "renamed", cwd=library)
    environment.run_git("commit", "-qm", "Rename", cwd=library)
    environment.run_git("commit", "-qam", "Upgrade")
    await harness.assert_passes(f"{is_clean} && test -f lib/renamed -a ! -e lib/a")
    environment.run_git("rm", "-q", "lib")
    environment.run_git("commit", "-qm", "Remove")
    await harness.assert_passes("test ! -e lib")


async def test_setup_runs_again_only_if_its_inputs_change(harness, environment):
    harness.setup = SetupSpec(f"git status && {INSTALL_COMMAND}")
    await harness.assert_passes("grep v1 deps/lib/module")
    environment.commit_files({"src/main.txt": "edited\n"})
    await harness.assert_passes("grep v1 deps/lib/module && grep edited src/main.txt")
    assert harness.setup_run_count == 1

    environment.commit_files({"manifest": "v2\n"})
    await harness.assert_passes("grep v2 deps/lib/module")
    environment.commit_files({"manifest": "v1\n"})
    await harness.assert_passes("grep v1 deps/lib/module")
    assert harness.setup_run_count == 2


@pytest.mark.parametrize("records_access_times", [True, False])
async def test_output_built_from_source_is_never_stale(
    harness, environment, monkeypatch, records_access_times
):
    if not records_access_times:
        monkeypatch.setattr(setup_inputs, "_has_access_times", lambda _: False)
    harness.setup = SetupSpec("mkdir deps && cat src/* > deps/bundle")
    await harness.assert_passes("grep main deps/bundle")
    environment.commit_files({"src/main.txt": "edited\n"})
    await harness.assert_passes("grep edited deps/bundle")
    environment.commit_files({"src/new.txt": "added\n"})
    await harness.assert_passes("grep added deps/bundle")


async def test_changed_copied_file_is_an_input(harness, environment):
    harness.setup = SetupSpec("mkdir deps && cp .env deps/ && echo appended >> .env", (".env",))
    for content in ("first", "second value"):
        environment.write_files({".env": f"{content}\n"})
        for _ in range(2):
            await harness.assert_passes(f"grep '{content}' deps/.env && test $(grep -c appended .env) = 1")

    assert harness.setup_run_count == 2


async def test_package_manager_variable_is_an_input_unless_it_is_a_credential(harness, monkeypatch):
    harness.setup = SetupSpec("mkdir deps && echo $NODE_ENV > deps/mode")
    for index, mode in enumerate(("production", "development", "development")):
        monkeypatch.setenv("NODE_ENV", mode)
        monkeypatch.setenv("NPM_TOKEN", f"rotated-token-{index}")
        await harness.assert_passes(f"grep {mode} deps/mode")

    assert harness.setup_run_count == 2


async def test_virtualenv_is_relocated_for_concurrent_checks_and_worktrees(harness, environment):
    create_command = f"{shlex.quote(sys.executable)} -m venv --without-pip .venv"
    script = """printf '#!%s/.venv/bin/python\\nimport sys; print(sys.prefix)\\n' "$PWD" > .venv/bin/prefix"""
    harness.setup = SetupSpec(
        f'{create_command} && {script} && chmod +x .venv/bin/prefix && ln -s "$PWD/src" deps'
    )
    marker = environment.tmp / "started"
    barrier = f"touch {marker}.$$; until test $(ls {marker}.* | wc -l) -eq 2; do sleep 0.02; done"
    command = f'{barrier}; test "$(prefix)" = "$PWD/.venv" && test "$(readlink deps)" = "$PWD/src"'
    await asyncio.gather(harness.assert_passes(command), harness.assert_passes(command))
    worktree = await harness.prepare_worktree("T-1-a")

    assert (worktree / ".venv/bin/prefix").read_text().startswith(f"#!{worktree}/.venv/")
    assert harness.setup_run_count == 1


@pytest.mark.parametrize("is_sandboxed", [pytest.param(True, marks=pytest.mark.sandboxed), False])
@pytest.mark.parametrize("uses_finder", [True, False])
async def test_editable_install_is_redirected_without_pythonpath(
    harness, environment, is_sandboxed, uses_finder
):
    environment.configure(sandbox={"enabled": is_sandboxed})
    environment.commit_files({"lib/shop/__init__.py": ""})
    environment.write_files({"lib/shop/__init__.py": "raise SystemExit('This is the checkout.')"})
    packages = create_virtualenv(virtualenv := environment.repo / ".venv")
    finder_source = EDITABLE_FINDER_SOURCE.format(path=str(environment.repo / "lib/shop"))
    (packages / "__editable___shop_finder.py").write_text(finder_source)
    (packages / "shop.pth").write_text(
        "import __editable___shop_finder" if uses_finder else str(environment.repo / "lib")
    )
    (virtualenv / "bin/shop").write_text(f"#!{virtualenv}/bin/python -E\nimport shop")
    (virtualenv / "bin/shop").chmod(0o755)
    commands = ["python -c 'import shop'", "python -I -c 'import shop'", "PYTHONPATH=. shop"]
    commands.append(
        f"env -i {virtualenv / 'bin/python' if is_sandboxed else '$(command -v python)'} -c 'import shop'"
    )
    spec = replace(harness.build_spec(), setup=None)
    request = ChecksRequest(spec, (CheckSpec("check", " && ".join(commands), 60),))
    [result] = (await harness.executor.run_checks(request, SilentChannel())).results

    assert result.outcome == "passed", result.excerpt
    assert "CRUCIBLE" not in (packages / "shop.pth").read_text()


@pytest.mark.parametrize(
    ("command", "files", "is_virtualenv", "is_reported"),
    [
        ("PREFIX/bin/python -I -c pass", {}, True, True),
        ("sh run.sh", {"run.sh": "PYTHONPATH=. PREFIX/bin/python -c pass"}, True, True),
        ("true", {"test_a.py": 'run([sys.executable, "-I", "a.py"])'}, False, True),
        ("PYTHONPATH=.:$PYTHONPATH PREFIX/bin/python -c pass", {"a.md": "python -I"}, False, False),
        ("python -I -c pass", {}, True, False),
    ],
)
async def test_editable_install_that_cannot_be_redirected_is_reported(
    harness, environment, command, files, is_virtualenv, is_reported
):
    environment.configure(sandbox={"enabled": False})
    packages = create_virtualenv(prefix := environment.root / "python")
    (packages / "shop.pth").write_text(str(environment.repo))
    if not is_virtualenv:
        (prefix / "pyvenv.cfg").unlink()
    environment.env["PATH"] = f"{prefix / 'bin'}:{environment.env['PATH']}"
    environment.commit_files(
        {path: text.replace("PREFIX", str(prefix)) for path, text in files.items()} | {"a": ""}
    )
    check = CheckSpec("check", command.replace("PREFIX", str(prefix)), 60)
    request = ChecksRequest(replace(harness.build_spec(), setup=None), (check,))
    [result] = (await harness.executor.run_checks(request, SilentChannel())).results

    assert (result.outcome, str(packages / "shop.pth") in result.summary) == ("passed", is_reported)


async def test_virtualenv_of_setup_reports_tests_without_pythonpath(harness, environment):
    environment.commit_files(
        {"test_a.py": "import unittest\nclass T(unittest.TestCase):\n def test(_): pass"}
    )
    harness.setup = SetupSpec(f"{shlex.quote(sys.executable)} -m venv --without-pip .venv")
    check = CheckSpec("tests", "PYTHONPATH=. python -m unittest", 60, collects_test_results=True)
    response = await harness.executor.run_checks(
        ChecksRequest(harness.build_spec(), (check,)), SilentChannel()
    )

    assert response.results[0].test_results, response.results[0].excerpt


async def test_modified_cache_is_not_used(harness):
    await harness.prepare_worktree("T-1-a")
    [cached_file] = harness.find_cached_paths("files/deps/lib/module")
    cached_file.write_text("v2\n")
    await harness.assert_passes("rm -r deps")

    await harness.assert_passes("grep v1 deps/lib/module")
    assert harness.setup_run_count == 2


async def test_second_worktree_takes_spare_copy(harness):
    harness.setup = SetupSpec(
        "mkdir deps && cd deps && seq 250 | xargs touch && pwd > location && seq 99999 > large"
    )
    await harness.prepare_worktree("T-1-a")
    [spare] = await wait_until(lambda: harness.find_cached_paths("spare"))
    inode = (spare / "deps/1").stat().st_ino
    worktree = await harness.prepare_worktree("T-2-a")

    assert (worktree / "deps/1").stat().st_ino == inode
    assert (worktree / "deps/large").read_text().endswith("\n99999\n")
    assert (worktree / "deps/location").read_text() == f"{worktree}/deps\n"


@pytest.mark.parametrize("has_spare", [True, False])
async def test_base_output_does_not_replace_tracked_paths(harness, environment, has_spare):
    harness.setup = SetupSpec(
        "grep v1 manifest && mkdir deps vendor && pwd > deps.lock && cd deps && seq 250 | xargs touch"
    )
    base = harness.build_spec().base
    if has_spare:
        await harness.prepare_worktree("T-1-a")
        await wait_until(lambda: harness.find_cached_paths("spare"))
    files = {"manifest": "v2\n", "deps.lock": "task\n", "vendor/patch": "task\n"}
    environment.commit_files(files)
    await harness.executor.prepare_workspace(replace(harness.build_spec("T-2-a"), base=base), SilentChannel())
    worktree = environment.load_project().worktrees_dir / "T-2-a"

    assert {path: (worktree / path).read_text() for path in files} == files
    assert (worktree / "deps/1").exists()


async def test_changed_attributes_apply_to_unchanged_files(harness, environment):
    await harness.assert_passes("test $(wc -c < src/main.txt) -eq 5")
    environment.commit_files({"src/.gitattributes": "*.txt text eol=crlf\n"})
    await harness.assert_passes("test $(wc -c < src/main.txt) -eq 6")


def test_reset_does_not_follow_sibling_link_to_moved_repository(environment):
    """With an absolute `data_directory`, a repository keeps its checkouts when it moves."""
    environment.commit_files({"manifest": "v1\n"})
    target = CheckoutTarget(*environment.run_git("rev-parse", "HEAD", "HEAD^{tree}").split(), "task", None)
    old_root, new_root = (environment.root / name / "project" for name in ("old", "new"))
    for root in (old_root, new_root):
        root.parent.mkdir()
    environment.repo.copy(old_root)
    (unrelated_file := new_root.with_name("notes.txt")).write_text("notes\n")
    data_directory, state_directory = environment.root / "data", environment.root / "checkout"
    CleanCheckout(Repository(old_root, data_directory), state_directory).reset_files(target, None)
    old_root.rename(new_root)
    (new_root / "untracked").write_text("draft\n")

    checkout = CleanCheckout(Repository(new_root, data_directory), state_directory)
    checkout.reset_files(target, None)

    assert unrelated_file.exists()
    assert (new_root / "untracked").exists()
    assert checkout.directory.resolve().is_relative_to(state_directory.resolve())


async def test_output_is_not_written_through_copied_symlink(harness, environment):
    (library := environment.root / "linked-library").mkdir()
    (library / "module").write_text("draft\n")
    (environment.repo / "deps").mkdir()
    (environment.repo / "deps" / "lib").symlink_to(library)
    harness.setup = SetupSpec(f"rm deps/lib && {INSTALL_COMMAND}", ("deps",))

    await harness.assert_passes("grep v1 deps/lib/module")

    assert (library / "module").read_text() == "draft\n"


def test_git_directory_without_refs_is_valid(tmp_path):
    template = GitDirectoryTemplate(tmp_path / "common", (), {})
    template.write_directory(tmp_path / ".git", {}, "unborn")

    assert Git(tmp_path)("for-each-ref") == ""
