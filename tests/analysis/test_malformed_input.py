"""Malformed reports, logs and manifests, of the kinds that `benchmarks.fuzz` generates."""

import pytest

from crucible.analysis.check_log.result_counts import count_results
from crucible.analysis.coverage.collector import CoverageCollector
from crucible.analysis.documents import parse_json, parse_yaml
from crucible.analysis.lint_findings import parse_lint_output
from crucible.analysis.proof.section_merge import get_section_merger
from crucible.analysis.public_symbols import find_public_symbols
from crucible.analysis.risk import lock_formats
from crucible.analysis.syntax import SourceFile, iterate_ancestors
from crucible.analysis.test_results.go_test import parse_go_results
from crucible.analysis.test_results.junit_xml import read_junit_report
from crucible.analysis.test_results.reporter_files import read_report_file
from crucible.analysis.todo_comments import parse_todo_comments
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.pre_commit import CONFIG_FILE_NAME, list_hook_commands
from crucible.analysis.toolchains.commands.shell import Command, parse_script
from crucible.analysis.toolchains.detect import detect_project
from crucible.git.command import Git
from crucible.utils.credentials import remove_credentials
from tests.support.risk_signals import list_kinds

LONG_NUMBER = "9" * 5000  # More digits than `int` converts.
LONG_WORD = "a" * 1_000_000  # A quadratic pattern would exceed the test's timeout.


def test_summary_with_a_long_number_is_counted():
    assert count_results([f"{LONG_NUMBER} failed, 1 passed in 0.1s"])["passed"] == 1


def test_results_of_the_wrong_type_or_depth_are_ignored(tmp_path):
    assert list(parse_go_results(['{"Time":"","Action":"pass","Package":1,"Test":"TestAdd"}'])) == []
    (tmp_path / "report").write_text("[" * 1_000_000)
    assert list(read_report_file(tmp_path / "report", tmp_path)) == []


@pytest.mark.parametrize("statements", ["[]", '{"0": {"start": {"line": 1e999}}}'])
def test_coverage_report_with_wrong_types_is_ignored(tmp_path, statements):
    collector = CoverageCollector(tmp_path, ".", ["a.js"])
    (tmp_path / "lcov.info").write_text(f'{{"a.js": {{"statementMap": {statements}}}}}')
    assert collector.collect_untested_lines() == ()


def test_coverage_of_a_path_with_many_components_is_ignored(tmp_path):
    collector = CoverageCollector(tmp_path, ".", ["a.go"])
    (tmp_path / "c.out").write_text(f"mode: set\n{'a/' * 200_000}a.go:1.2,2.10 1 0\n")
    assert collector.collect_untested_lines() == ()


def test_todo_before_a_long_run_of_spaces_is_found():
    [todo] = parse_todo_comments("a.js", "/* TODO: retry\nlater */ a" + " " * 1_000_000 + "b")
    assert todo.text == "retry"


def test_long_chain_of_credential_assignments_is_reported(environment):
    assert list_kinds(environment, {}, {"a.sh": "TOKEN=a1b2c3d4e5f6g7h8" * 40_000 + " ;"}) == ["secret"]


def test_json_with_many_unterminated_comments_or_strings_is_invalid():
    for text in ("/* " * 300_000, '"' + '\\"' * 300_000):
        assert parse_json(f'{{"a": 1}} {text}') == {}


def test_detected_commands_have_no_invalid_utf8_or_nul(environment):
    environment.write_files({"tests/test_a.py": ""})
    config = b"[testenv]\ndeps = pytest\xff\nsetenv = A = b\xff\ncommands = pytest -k a\0\xff"
    (environment.repo / "tox.ini").write_bytes(config)
    project = detect_project(environment.repo)
    check = project.checks["tests"]
    assert "a\ufffd\ufffd" in check.command and check.env == {"A": "b\ufffd"} and project.setup.isprintable()


def test_cargo_manifest_with_wrong_types_is_compared():
    manifest = f'[dependencies]\njson = {{package = {{}}}}\nlibc = "{LONG_NUMBER}"\n'
    lock = '[[package]]\nname = "libc"\nversion = "1.0.0"\n'
    assert lock_formats.compare_cargo(lock_formats.LockedManifest(manifest, lock, ".", manifest)) == []


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("Cargo.toml", "a." * 2000 + "a = 1"),
        ("Cargo.toml", f"a = {LONG_NUMBER}"),
        ("package.json", "[" * 1_000_000),
    ],
    ids=["long_key", "long_number", "deep_json"],
)
def test_unparsable_manifest_is_replaced_by_the_base_version(path, text):
    assert get_section_merger(path)(text, "{}") == "{}"


def test_junit_report_with_an_unknown_encoding_is_invalid(tmp_path):
    (tmp_path / "report.xml").write_text('<?xml version="1.0" encoding="unknown"?><testsuite/>')
    with pytest.raises(ValueError, match="not valid XML"):
        list(read_junit_report(tmp_path / "report.xml", tmp_path, tmp_path))


def test_function_with_many_markers_is_one_stub(environment):
    source = "def add():\n" + "    raise NotImplementedError  # TODO\n" * 10_000
    assert list_kinds(environment, {}, {"a.py": source}) == ["stub"]


def test_recipe_above_the_command_limit_is_no_check(environment):
    environment.write_files({"Makefile": "test:\n" + "\ttrue\n" * 3000})
    assert detect_project(environment.repo).checks == {}


def test_noxfile_is_parsed_once_for_all_steps(environment):
    script = "\\n".join(f"nox -s test -- {index % 500}" for index in range(5000))
    padding = "".join(f"def helper_{index}(): return [1, 2, 3]\n" for index in range(10_000))
    environment.write_files(
        {
            ".github/workflows/ci.yml": f'on: push\njobs: {{test: {{steps: [{{run: "{script}"}}]}}}}',
            "noxfile.py": f"{padding}@nox.session\ndef test(session): session.run('pytest', 'unit')",
            "pyproject.toml": "",
        }
    )
    assert detect_project(environment.repo).checks["tests"].command == "python3 -m pytest unit"


def test_long_lines_are_parsed():
    assert count_results([f"Ran 3 tests in 0.1s\n\nFAILED (failures=1, {LONG_WORD})"])["failed"] == 1
    assert parse_lint_output(" " * 1_000_000 + "a", []).findings == ()
    manifest = "\n" * 1_000_000 + "a." * 500_000
    assert lock_formats.compare_go(lock_formats.LockedManifest(manifest, "", ".", manifest)) == []
    assert remove_credentials(f'a = {{token = "secret", {LONG_WORD} = 1}}') == f"a = {{ {LONG_WORD} = 1}}"


def test_local_hook_after_many_blank_lines_is_detected(tmp_path):
    config = "repos:" + "\n" * 500_000 + "- {repo: local, hooks: [{id: mypy, entry: mypy}]}"
    (tmp_path / CONFIG_FILE_NAME).write_text(config)
    manifests = ProjectManifests(tmp_path, Git(tmp_path), frozenset([CONFIG_FILE_NAME]))
    [command] = list_hook_commands(manifests, Command(("pre-commit", "run")))
    assert command.argv == ("mypy",)


def test_python_that_overflows_the_parser_stack_has_only_names():
    source = "def add(): pass\nvalue = " + "-" * 100_000 + "1  # >>>"
    assert find_public_symbols("a.py", source) == {("add", "")}
    assert get_section_merger("a.py")(source, source) is None


def test_submodule_before_many_blank_lines_is_listed(tmp_path):
    (tmp_path / ".gitmodules").write_text("\tpath = lib\n[other]" + "\n" * 1_000_000)
    manifests = ProjectManifests(tmp_path, Git(tmp_path), frozenset([".gitmodules", "lib"]))
    assert manifests.list_submodules() == ["lib"]


def test_nesting_is_bounded():
    assert parse_yaml("a: " + "[" * 100_000) == {}
    assert len(parse_yaml("a: [" + "[], " * 1000 + "]")["a"]) == 1000
    source = SourceFile("a.js", b"a" + b" + a" * 300)
    assert len(list(iterate_ancestors(source.get_node(0)))) < 300


def test_long_operator_chain_is_reported_as_not_inspected(environment):
    source = "value = " + '"PYTEST_CURRENT_TEST" in os.environ and ' * 5000 + "1\n"
    assert list_kinds(environment, {}, {"a.py": source}) == ["signal_limit"]


def test_exponentially_growing_variable_is_unknown():
    [command] = parse_script("A=a\n" + "A=$A$A\n" * 100 + "pytest $A", Command(()))
    assert command.argv[0] == "pytest" and not command.is_resolved
