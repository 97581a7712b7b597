"""Findings are compared with the base's by file and message."""

import subprocess
import sys

import pytest

from crucible.analysis.lint_findings import find_new_findings, parse_lint_output
from crucible.domain.evidence import FileChange

PATHS = ("src/old.js", "src/new.js", "web/src/old.js")
OLD_FINDING = "src/old.js:1:1: unused\n"
FORMATS = {
    "gcc": "{path}:{line}:5: W0612 {message} from line {line}\n",
    "tsc": "{path}({line},5): error TS2322: {message}\n",
    "pyright": "{root}/{path}\n  {root}/{path}:{line}:5 - error: {message}\n",
    "eslint": "\n{root}/{path}\n  {line}:5  error  {message}  no-undef\n",
    "clippy": "error: {message}\n  --> {path}:{line}:5\n   |\n{line} | let error = {line};\n   | ^^^\n",
    "oxlint": "  x eslint(no-undef): {message}\n   ,-[{path}:{line}:5]\n {line} | code\n",
    "biome": "{path}:{line}:5 lint/{message} ━━━━━━\n",
    "shellcheck": "In {path} line {line}:\necho $a\n     ^-- SC2086 (info): {message}\n",
    "rustfmt": "Diff in {root}/{path}:{line}:\n-a\n+b\n",
    "black": "would reformat {root}/{path}\n",
    "prettier": "[warn] {path}\n",
    "gofmt": "{path}\n",
}


def list_new_findings(output, base_output, files=(), paths=PATHS):
    report, base_report = (parse_lint_output(text, paths) for text in (output, base_output))
    assert report.findings and base_report.findings
    return find_new_findings(report, base_report, files)[1]


@pytest.mark.parametrize("template", FORMATS.values(), ids=FORMATS)
def test_moved_finding_is_not_new_and_added_finding_is(template):
    base_output = template.format(root="/checks/1", path="src/old.js", line=3, message="a is unused")
    moved_output = template.format(root="/checks/b", path="src/old.js", line=120, message="a is unused")
    added_output = template.format(root="/checks/b", path="src/new.js", line=3, message="a is unused")

    assert list_new_findings(moved_output, base_output) == []
    assert [item.path for item in list_new_findings(moved_output + added_output, base_output)] == [
        "src/new.js"
    ]


@pytest.mark.parametrize(
    ("arguments", "old_source", "new_source"),
    [
        ("ruff check --isolated --no-cache --select F", "import os\n", "import sys\n"),
        (
            "ruff check --isolated --no-cache --select F --output-format concise",
            "import os\n",
            "import sys\n",
        ),
    ],
)
def test_real_linter_output(tmp_path, arguments, old_source, new_source):
    def run_linter(source):
        (tmp_path / "module.py").write_text(source)
        command = [sys.executable, "-m", *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    base_output = run_linter(old_source)
    assert list_new_findings(run_linter(f"error = 1\n{old_source}"), base_output, paths=["module.py"]) == []
    (finding,) = list_new_findings(run_linter(f"\n{new_source}"), base_output, paths=["module.py"])
    assert (finding.path, finding.line) == ("module.py", 2)


@pytest.mark.parametrize(
    ("output", "base_output"),
    [
        (OLD_FINDING + "src/old.js:9:1: unused\n", OLD_FINDING),
        (OLD_FINDING + "check-yaml.........Failed\n", OLD_FINDING + "check-yaml.........Passed\n"),
        (OLD_FINDING + "Traceback (most recent call last):\n", OLD_FINDING),
        (OLD_FINDING + "generated/schema.ts:4:1: unused\n", OLD_FINDING),
        (OLD_FINDING + "Found 31 errors.\n", OLD_FINDING + "Found 30 errors.\n"),
        (OLD_FINDING, OLD_FINDING + "Found 30 errors.\n"),
    ],
    ids=["repeated", "other tool", "crash", "untracked file", "omitted by the tool", "ended early"],
)
def test_any_additional_failure_is_new(output, base_output):
    assert list_new_findings(output, base_output)


def test_fixed_finding_and_renamed_file_are_not_new():
    files = [FileChange("src/old.js", "deleted"), FileChange("src/new.js", "added")]
    base_output = f"{OLD_FINDING}src/old.js:2:1: undefined\nFound 2 errors in 1 file (checked 9 files)\n"

    assert list_new_findings("src/new.js:1:1: unused\nFound 1 error in 1 file\n", base_output, files) == []


def test_number_of_cargo_targets_that_failed_does_not_matter():
    base_output = f"{OLD_FINDING}error: could not compile `a` (lib) due to 1 previous error\n"
    output = f"{base_output}error: could not compile `a` (lib test) due to 1 previous error\n"

    assert list_new_findings(output, base_output) == []


def test_path_is_relative_to_cwd():
    assert [item.path for item in parse_lint_output(OLD_FINDING, PATHS, "web").findings] == ["web/src/old.js"]


@pytest.mark.parametrize(
    "output",
    ["", "error: invalid config\n", "12:30:45 started\n", f"{OLD_FINDING}[… 1,000 characters omitted …]\n"],
)
def test_unknown_or_truncated_output_has_no_findings(output):
    assert parse_lint_output(output, PATHS).findings == ()
