import re
from pathlib import Path

import pytest

from crucible.analysis.check_log.parser import (
    classify_outcome,
    compute_failure_signature,
    extract_excerpt,
    summarize_log,
)
from tests.support.trees import run_check_command

RECORDED_RUNS = re.findall(
    r"(?ms)^@@ (.*?) \| .*? \| (\d+) \| (\w+)\n(.*?)(?=^@@|\Z)",
    Path(__file__).with_name("recorded_runs.txt").read_text(),
)
PYTEST_COMMAND = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest"
PASSING_TEST, FAILING_TEST = "def test_a(): pass\n", "def test_b(): assert 1 + 1 == 3\n"
SKIPPED_TEST = "import pytest\ndef test_c(): pytest.skip()\n"
UNITTEST_TEMPLATE = "import unittest\nclass T(unittest.TestCase):\n    def test(self): {}\n"
ARGPARSE_SCRIPT = "import argparse; argparse.ArgumentParser().parse_args()"
NODE_TEST_TEMPLATE = "const {{ test }} = require('node:test'); test('adds', (t) => {{ {} }})"


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("command", "files", "outcome", "expected_summary"),
    [
        ("true", {}, "passed", ""),
        ("absent --flag", {}, "cannot_start", "absent: not found"),
        ("./run.sh", {"run.sh": ""}, "cannot_start", "Permission denied"),
        ("sh absent.sh", {}, "cannot_start", "absent.sh"),
        ("python -m absent", {}, "cannot_start", "No module named absent"),
        ("python absent.py", {}, "cannot_start", "can't open file"),
        ("python a.py", {"a.py": "import absent"}, "failed", "No module named 'absent'"),
        ("echo 'user not found'; exit 1", {}, "failed", "user not found"),
        ("absent; echo 'wrong total'; exit 1", {}, "failed", ""),
        (
            PYTEST_COMMAND,
            {"test_a.py": PASSING_TEST + FAILING_TEST + SKIPPED_TEST},
            "failed",
            "1 failed, 1 passed, 1 skipped",
        ),
        (f"{PYTEST_COMMAND} -q --color=yes", {"test_a.py": PASSING_TEST}, "passed", "1 passed"),
        (PYTEST_COMMAND, {}, "no_tests", "no tests ran"),
        (PYTEST_COMMAND, {"test_a.py": SKIPPED_TEST}, "no_tests", "1 skipped"),
        (PYTEST_COMMAND, {"test_a.py": "import os\ndef test_a(): os._exit(0)"}, "no_tests", "no tests ran"),
        (PYTEST_COMMAND, {"test_a.py": "import absent"}, "failed", "1 failed"),
        (
            PYTEST_COMMAND,
            {"test_a.py": "import os\ndef test_a(): assert not os.system('absent')"},
            "failed",
            "1 failed",
        ),
        (f"{PYTEST_COMMAND} --absent", {}, "cannot_start", "unrecognized arguments"),
        ("python a.py --week", {"a.py": ARGPARSE_SCRIPT}, "failed", "unrecognized arguments: --week"),
        (
            "python -m unittest 2>&1 | cat",
            {"test_a.py": UNITTEST_TEMPLATE.format("1 / 0")},
            "failed",
            "1 failed",
        ),
        ("python -m unittest", {"test_a.py": UNITTEST_TEMPLATE.format("pass")}, "passed", "1 passed"),
        ("python -m unittest", {"test_a.py": UNITTEST_TEMPLATE.format("self.fail()")}, "failed", "1 failed"),
        (
            "python -m unittest",
            {"test_a.py": UNITTEST_TEMPLATE.format("self.skipTest('')")},
            "no_tests",
            "1 skipped",
        ),
        ("python -m unittest", {}, "no_tests", "no tests ran"),
        ("node --test", {"a.test.js": NODE_TEST_TEMPLATE.format("")}, "passed", "1 passed"),
        (
            "node --test --test-reporter spec",
            {"a.test.js": NODE_TEST_TEMPLATE.format("throw 1")},
            "failed",
            "1 failed",
        ),
        ("node --test", {"a.test.js": NODE_TEST_TEMPLATE.format("t.skip()")}, "no_tests", "1 skipped"),
        ("node --test", {}, "no_tests", "no tests ran"),
        ("npm test", {"package.json": "{}"}, "cannot_start", "Missing script"),
        ("npm test", {"package.json": '{"scripts": {"test": "absent"}}'}, "cannot_start", "absent"),
        ("make test", {"Makefile": "all:"}, "cannot_start", "No rule to make target"),
        ("make test", {"Makefile": "test:\n\tabsent"}, "cannot_start", "127"),
        ("make test", {"Makefile": "test:\n\tfalse"}, "failed", "Error 1"),
        ("make test", {"Makefile": "test: deleted.c"}, "failed", "deleted.c"),
        ("make test", {"Makefile": f"test:\n\t{PYTEST_COMMAND}"}, "no_tests", "no tests ran"),
        ("echo '12 files formatted in 0.3s'", {}, "passed", "12 files"),
    ],
)
def test_outcome_and_summary_of_real_runs(environment, command, files, outcome, expected_summary):
    environment.write_files(files)
    exit_code, log = run_check_command(
        environment, environment.repo, command, npm_config_update_notifier="false"
    )
    assert classify_outcome(exit_code, log) == outcome, log.read_text()
    assert expected_summary in summarize_log(log)


@pytest.mark.parametrize(
    ("name", "exit_code", "outcome", "output"), RECORDED_RUNS, ids=[run[0] for run in RECORDED_RUNS]
)
def test_outcome_and_summary_of_recorded_runs(tmp_path, name, exit_code, outcome, output):
    (log := tmp_path / "log").write_text(output.replace("\n", "\r\n"))
    assert classify_outcome(int(exit_code), log) == outcome
    if name.endswith((" pass", " fail")):
        assert f"1 {outcome}" in summarize_log(log)
        assert classify_outcome(0, log) == outcome  # As with `| tee`, or if the tested code exits with 0.


@pytest.mark.parametrize(
    ("output", "outcome"),
    [
        ("1 failed, 9 passed in 0.5s\n1 passed in 0.1s\n", "passed"),
        ("9 passed in 0.5s\n1 failed in 0.1s\n", "failed"),
        ("FAIL\tshop/a\t0.1s\nok  \tshop/b\t0.1s\n", "failed"),
        ("Ran 2 tests in 0.1s\n\nOK (expected failures=1)\n", "passed"),
    ],
)
def test_exit_code_zero_passes_unless_last_summary_reports_failure(tmp_path, output, outcome):
    (log := tmp_path / "log").write_text(output)
    assert classify_outcome(0, log) == outcome


def test_timeout_is_classified_as_failed(tmp_path):
    (log := tmp_path / "log").write_text("1 passed in 0.01s\n")
    assert classify_outcome(None, log) == "failed"


def test_excerpt_includes_failure_from_middle_of_large_log(environment):
    print_loop = "    for n in range(60_000): print('connected to replica', n)\n"
    environment.write_files(
        {"test_a.py": f"def test_total():\n{print_loop}    total = 41\n    assert total == 42\n"}
    )
    _, log = run_check_command(environment, environment.repo, f"{PYTEST_COMMAND}; seq 200000; echo the end")
    text = extract_excerpt(log)
    assert log.stat().st_size > 2_000_000
    assert len(text) <= 6000
    for expected_text in ("test_total", "assert 41 == 42", "1 failed", "the end"):
        assert expected_text in text


def test_excerpt_shows_each_failure_once_without_passing_tests(environment):
    source = "import pytest\n@pytest.mark.parametrize('n', range(200))\ndef test_n(n):\n    assert n < 194\n"
    environment.write_files({"test_a.py": source})
    _, log = run_check_command(environment, environment.repo, f"{PYTEST_COMMAND} -vv")
    text = extract_excerpt(log)
    assert [text.count(f"E       assert {n} < 194") for n in range(194, 200)] == [1] * 6
    assert "test_a.py:4: AssertionError" in text and "PASSED" not in text and "6 failed" in text


@pytest.mark.parametrize(
    "content", [b"x" * 5_000_000, b"\xff\x1b[31m\0\n" * 9999, b"error: again\n" * 9999], ids=len
)
def test_excerpt_is_bounded_and_printable(tmp_path, content):
    (log := tmp_path / "log").write_bytes(content)
    text = extract_excerpt(log, 1000)
    assert 0 < len(text) <= 1000
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("command", "name", "source", "prefix"),
    [
        (
            PYTEST_COMMAND,
            "test_a.py",
            "def test_b(tmp_path): assert (object(), __file__, tmp_path) == 1\n",
            PASSING_TEST,
        ),
        ("node --test", "a.test.js", NODE_TEST_TEMPLATE.format("throw Error(__filename + ' is 1')"), "\n"),
    ],
)
def test_signature_is_equal_only_for_same_failure(environment, command, name, source, prefix):
    def run_and_compute_signature(directory, text):
        environment.write_files({f"{directory}/{name}": text})
        return compute_failure_signature(
            run_check_command(environment, environment.repo / directory, command)[1],
            environment.repo / directory,
        )

    base_signature = run_and_compute_signature("base", source)
    assert run_and_compute_signature("a-longer-worktree", prefix + source) == base_signature
    assert run_and_compute_signature("other", source.replace("1", "2")) != base_signature


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("[INFO] BUILD FAILURE\n{}\n[ERROR] [Help 1] http://help\n", "[ERROR] Failed to execute goal on a"),
        ("FAILURE: Build failed.\n* What went wrong:\n{}\nBUILD FAILED\n", "Could not resolve a:b:1."),
    ],
    ids=["maven", "gradle"],
)
def test_summary_of_jvm_build_names_cause(tmp_path, template, cause):
    (log := tmp_path / "log").write_text(template.format(cause))
    assert summarize_log(log) == cause


def test_summary_names_a_missed_coverage_threshold(tmp_path):
    (log := tmp_path / "log").write_text(
        "===== 3 passed in 0.10s =====\nCoverage failure: total of 80 is less than fail-under=90\n"
    )
    assert summarize_log(log) == "3 passed, coverage is below its threshold"


def test_summary_skips_a_final_separator(tmp_path):
    (log := tmp_path / "log").write_text("Tests passed: 344\n##########\n")
    assert summarize_log(log) == "Tests passed: 344"
