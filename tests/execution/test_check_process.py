"""Running one check: its working directory, and the per-test results of real test runners."""

import json
import sys
from pathlib import Path

import pytest

from crucible.analysis.test_results.records import read_results
from crucible.backends.runner import BackendRunner
from crucible.backends.settings import build_backend_settings
from crucible.execution.check_process import CheckProcess
from crucible.execution.process_runner import build_execution_environment
from crucible.execution.requests import CheckSpec
from crucible.git.repository import Repository
from tests.support.required_programs import skip_or_fail

NODE_MODULES = Path(__file__).parents[1] / "runners" / "node_modules"
PYTHON_TESTS = """
import os, subprocess, sys, unittest
class T(unittest.TestCase):
    def test_pass(self): subprocess.run([sys.executable, "-m", "unittest", "nested"])
    def test_fail(self):
        with self.subTest(1): self.assertEqual(1, 2)
    def test_new(self): os.new_function()
    @unittest.skip("")
    def test_skip(self): pass
"""
PYTHON_FILES = {
    "test_a.py": PYTHON_TESTS,
    "test_b.py": "import unittest\nclass T(unittest.TestCase):\n    def test_b(self): pass",
}
PYTHON_STATUSES = {
    "test_pass": "passed",
    "test_fail": "failed",
    "test_new": "load_error",
    "test_skip": "skipped",
}
TOX_CONFIG = (
    f"[tox]\nno_package = true\n[testenv]\nallowlist_externals = *\ncommands = {sys.executable} -m unittest"
)
JAVASCRIPT_TESTS = """
describe('s', () => {
  it('pass', () => {})
  it('pass', () => {})
  it('fail', () => { throw new Error('wrong') })
  it('new', () => Math.newFunction())
  it.skip('skip', () => {})
})
"""
JUNIT_REPORT = """<testsuites><testcase name="top"/><testsuite name="s">
<testcase classname="a.ATest" name="pass"><system-out>text</system-out></testcase>
<testcase classname="a.ATest" name="skip"><skipped/></testcase>
</testsuite></testsuites>"""


class SilentChannel:
    def send(self, message):
        pass


@pytest.fixture
async def run_check(environment, store):
    """Return a function that runs a check on files, and returns its result and each test's status by id."""
    project = environment.load_project()
    runner = BackendRunner(build_backend_settings(project.config, yolo=False))
    environment.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "npm_config_update_notifier": "false"}

    async def run_check(command, files, **settings):
        environment.commit_files(files)
        repository = Repository(project.root, project.data_dir)
        result = await CheckProcess(store.artifacts, runner, SilentChannel(), "T-1").run_check(
            CheckSpec("tests", command, 240, collects_test_results=True, **settings),
            build_execution_environment(repository, environment.repo, trusted=True),
        )
        if result.test_results is None:
            return result, None
        tests = read_results(store.artifacts.get_path("T-1", result.test_results.name))
        return result, {test.id: test.status for test in tests.values()}

    yield run_check
    await runner.close()


@pytest.mark.parametrize(
    ("command", "separator"),
    [("make test", "::"), ("python -m unittest", "."), ("python -m tox -q --workdir $TMPDIR/tox", ".")],
    ids=["pytest", "unittest", "tox"],
)
async def test_python_runner_reports_each_test(run_check, command, separator):
    files = {**PYTHON_FILES, "Makefile": "test:\n\tpython -m pytest", "tox.ini": TOX_CONFIG}
    result, statuses = await run_check(command, files)

    expected = {f"test_a.py::T{separator}{name}": status for name, status in PYTHON_STATUSES.items()}
    assert statuses == {**expected, f"test_b.py::T{separator}test_b": "passed"}, result.excerpt
    assert "AssertionError: 1 != 2" in result.excerpt


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
async def test_python_runner_omits_unselected_files_in_cwd(run_check, runner):
    files = {f"api/{path}": text for path, text in PYTHON_FILES.items()}
    command = f"python -X warn_default_encoding -W error::EncodingWarning -m {runner}"
    result, statuses = await run_check(command, files, cwd="api", test_files=("api/test_b.py",))

    assert result.summary == "1 passed"
    assert [test_id.partition("::")[0] for test_id in statuses] == ["api/test_b.py"]


@pytest.mark.parametrize(
    "command",
    [
        "python -m coverage run -m unittest && python -m coverage report --fail-under=100",
        "node --test --experimental-test-coverage --test-coverage-lines=100",
    ],
)
async def test_reporters_do_not_lower_coverage(run_check, command):
    files = {
        "test_a.py": "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): import json.tool\n",
        "a.js": "exports.f = () => 1",
        "a.test.js": "require('node:test').test('a', () => require('./a.js').f())",
    }
    result, statuses = await run_check(command, files)

    assert (result.outcome, list(statuses.values())) == ("passed", ["passed"]), result.excerpt


async def test_exit_during_a_test_leaves_it_unfinished(run_check):
    tests = "import os\ndef test_a(): pass\ndef test_b(): os._exit(0)\ndef test_c(): pass"
    _, statuses = await run_check("python -m pytest", {"test_a.py": tests})

    assert list(statuses.values()) == ["passed", "unfinished", "unfinished"]


@pytest.mark.e2e
@pytest.mark.parametrize(
    "script", ["node --test --test-reporter=tap", "mocha *.test.js", "jest", "vitest run --globals"]
)
async def test_javascript_runner_reports_each_selected_test(run_check, environment, script):
    if not NODE_MODULES.exists():
        skip_or_fail("the JavaScript test runners are not installed; run `make test-packages`")
    environment.env["PATH"] += f":{NODE_MODULES / '.bin'}"
    imports = "const { describe, it } = require('node:test')\n" if script.startswith("node") else ""
    files = {
        "package.json": json.dumps({"scripts": {"test": script}}),
        "a.test.js": imports + JAVASCRIPT_TESTS,
        "b.test.js": f"{imports}it('unselected', () => {{}})",
    }
    files |= {
        "member/package.json": json.dumps({"name": "member", "scripts": {"test": script}}),
        "member/c.test.js": files["b.test.js"],
    }
    command = "(cd member && npm test) && npm test"  # A member with no selected file must not end the run.
    result, statuses = await run_check(command, files, test_files=("a.test.js",))

    for path in ("b.test.js", "member/c.test.js"):  # `node --test` reports a file without tests as one test.
        statuses.pop(path, None)
    expected = {
        "pass": "passed",
        "pass [2]": "passed",
        "fail": "failed",
        "new": "load_error",
        "skip": "skipped",
    }
    assert statuses == {f"a.test.js::s > {name}": status for name, status in expected.items()}, result.excerpt
    assert "wrong" in result.excerpt


@pytest.mark.e2e
async def test_jest_also_calls_results_processor_of_project(run_check, environment):
    if not NODE_MODULES.exists():
        skip_or_fail("the JavaScript test runners are not installed; run `make test-packages`")
    files = {
        "package.json": json.dumps({"jest": {"testResultsProcessor": "./own.mjs"}}),
        "own.mjs": "export default async (run) => ({ ...run, success: false })",
        "a.test.js": "it('a', () => {})",
    }
    result, statuses = await run_check(str(NODE_MODULES / ".bin/jest"), files)

    assert (result.outcome, statuses) == ("failed", {"a.test.js::a": "passed"}), result.excerpt


async def test_only_cargo_test_loses_its_quiet_flags(run_check, environment):
    (directory := environment.repo / "tools").mkdir()
    (directory / "cargo").write_text('#!/bin/sh\nprintf "<%s>" "$@"; echo " $(command -v cargo)"')
    (directory / "cargo").chmod(0o755)
    environment.env["PATH"] = f"{directory}:{environment.env['PATH']}"
    command = "cargo +stable -q test 'a b' -- --quiet && cargo run -q test && false"
    result, _ = await run_check(command, {"Cargo.toml": ""})

    assert result.excerpt.splitlines()[:2] == [
        "<+stable><test><a b><--> tools/cargo",
        "<run><-q><test> tools/cargo",
    ]


@pytest.mark.parametrize(
    ("directory", "settings"), [("out", {"junit_xml": "out/*.xml"}), ("core/target/surefire-reports", {})]
)
async def test_new_junit_reports_are_read(run_check, directory, settings):
    files = {"pom.xml": "", "template": JUNIT_REPORT, f"{directory}/TEST-old.xml": '<testcase name="old"/>'}
    result, statuses = await run_check(f"cp template {directory}/TEST-new.xml", files, **settings)

    assert result.outcome == "passed"
    assert statuses == {"top": "passed", "a.ATest::pass": "passed", "a.ATest::skip": "skipped"}


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("true", "matches no new file"),
        ("head -c 60 template > out.xml", "is unreadable"),
        ("sed s/skipped/failure/ template > out.xml", "reports failures: a.ATest::skip"),
    ],
)
async def test_configured_junit_report_overrides_exit_code_zero(run_check, command, problem):
    result, _ = await run_check(command, {"template": JUNIT_REPORT}, junit_xml="out.xml")

    assert result.outcome == "failed"
    assert problem in result.summary


async def test_unknown_runner_has_no_results(run_check):
    result, statuses = await run_check("python check.py && node -e 1", {"check.py": "import unittest.mock"})

    assert (result.outcome, statuses) == ("passed", None)


async def test_missing_cwd_cannot_start(run_check):
    result, _ = await run_check("true", {"a.txt": ""}, cwd="api")

    assert result.outcome == "cannot_start"


def test_worktree_inherits_mise_trust_of_checkout(environment):
    repository, worktree = Repository(environment.repo, environment.data_dir), environment.root / "worktree"
    link = Path.home() / ".local/state/mise/trusted-configs/repo"
    link.parent.mkdir(parents=True)

    for trusted_directory, expected_paths in ((environment.root, None), (environment.repo, str(worktree))):
        link.unlink(missing_ok=True)
        link.symlink_to(trusted_directory)
        env = build_execution_environment(repository, worktree, trusted=False).env
        assert env.get("MISE_TRUSTED_CONFIG_PATHS") == expected_paths
