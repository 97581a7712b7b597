"""Per-test results from logs that `go test`, `cargo test` and ctest printed."""

import pytest

from crucible.analysis.test_results.collector import ResultCollector
from crucible.analysis.test_results.go_test import build_go_env, parse_go_results, remove_passing_output

CARGO_LOG = """\
     Running unittests src/lib.rs (target/debug/deps/calc-c6626fb655a8d231)

running 3 tests
test tests::panics - should panic ... ok
test tests::pass ... ok
test tests::skip ... ignored, slow

test result: ok. 2 passed; 0 failed; 1 ignored; 0 measured; 0 filtered out; finished in 0.99s

     Running tests/it.rs (target/debug/deps/it-b462ec70d69dbcd3)

running 2 tests
test a ... ok
test exits ...    Doc-tests calc

running 1 test
test src/lib.rs - add (line 1) ... ok

test result: ok. 1 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out; finished in 0.02s
"""
CTEST_LOG = """\
1/4 Test #1: pass .............................   Passed    0.01 sec
    Start 2: a b
2/4 Test #2: a b ..............................***Failed    0.02 sec
3/4 Test #3: off ..............................***Not Run (Disabled)   0.00 sec
4/4 Test #4: unbuilt ..........................***Not Run   0.00 sec
"""
GO_LOG = """\
# example.com/m/c [example.com/m/c.test]
c/c_test.go:3:27: undefined: New
=== RUN   TestPass
    a_test.go:3: noise
no newline--- PASS: TestPass (0.00s)
=== RUN   TestTable
=== RUN   TestTable/ok
=== PAUSE TestTable/ok
=== RUN   TestTable/bad_one
=== PAUSE TestTable/bad_one
=== CONT  TestTable/ok
=== CONT  TestTable/bad_one
    a_test.go:4: wrong
--- FAIL: TestTable (0.00s)
    --- PASS: TestTable/ok (0.00s)
    --- FAIL: TestTable/bad_one (0.00s)
=== RUN   TestSkip
    a_test.go:5:
--- SKIP: TestSkip (0.00s)
FAIL
FAIL\texample.com/m/a\t0.078s
ok  \texample.com/m/b\t0.127s
FAIL\texample.com/m/c [build failed]
FAIL
"""


def collect_statuses(tmp_path, log):
    (tmp_path / "log").write_text(log)
    results = ResultCollector(tmp_path, ".", tmp_path, None).collect_results(tmp_path / "log", 1)
    return {test.id: test.status for test in results.values()}


def test_cargo_results(tmp_path):
    assert collect_statuses(tmp_path, CARGO_LOG) == {
        "calc (src/lib.rs)::tests::panics": "passed",
        "calc (src/lib.rs)::tests::pass": "passed",
        "calc (src/lib.rs)::tests::skip": "skipped",
        "it (tests/it.rs)::a": "passed",
        "it (tests/it.rs)": "unfinished",
        "calc (doc)::src/lib.rs - add": "passed",
    }


def test_ctest_results(tmp_path):
    assert collect_statuses(tmp_path, CTEST_LOG) == {
        "ctest::pass": "passed",
        "ctest::a b": "failed",
        "ctest::off": "skipped",
        "ctest::unbuilt": "load_error",
    }


def test_go_results(tmp_path):
    assert collect_statuses(tmp_path, GO_LOG) == {
        "example.com/m/a::TestPass": "passed",
        "example.com/m/a::TestTable": "failed",
        "example.com/m/a::TestTable/ok": "passed",
        "example.com/m/a::TestTable/bad_one": "failed",
        "example.com/m/a::TestSkip": "skipped",
        "example.com/m/c": "load_error",
    }


def test_go_package_that_exits_in_init_has_empty_results(tmp_path):
    assert collect_statuses(tmp_path, "ok  \texample.com/m/b\t0.002s\n") == {}


def test_go_excerpt_omits_output_of_passing_tests():
    output = "\n".join(remove_passing_output(GO_LOG.splitlines(), parse_go_results(GO_LOG.splitlines())))

    assert "wrong" in output
    assert "undefined: New" in output
    assert "noise" not in output


def test_go_flags_keep_stored_flags(tmp_path):
    (tmp_path / "env").write_text("GOPROXY=off\nGOFLAGS=-mod=vendor\n")

    assert build_go_env({"GOENV": str(tmp_path / "env")}) == {"GOFLAGS": "-mod=vendor -test.v"}


@pytest.mark.parametrize(
    "log",
    [CARGO_LOG.replace("pass ... ok", "pass ... output\nok"), f"[… 9 characters omitted …]\n{CTEST_LOG}"],
    ids=["interleaved", "truncated"],
)
def test_incomplete_log_is_rejected(tmp_path, log):
    with pytest.raises(ValueError, match=r"interleaved|truncated"):
        collect_statuses(tmp_path, log)
