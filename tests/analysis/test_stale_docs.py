import pytest

from crucible.analysis.stale_docs import find_changed_symbols, find_stale_docs
from tests.support.trees import stage_change

SOURCE = "def parse(text):\n    return 1\n"
RENAME_EDITS = {"dates.py": SOURCE.replace("parse", "read")}


@pytest.mark.parametrize(
    ("path", "before", "after", "expected_names"),
    [
        ("a.py", SOURCE, SOURCE.replace("1", "2"), []),
        ("a.py", SOURCE, SOURCE.replace("(text)", "(\n    text: str,\n) -> int"), []),
        ("a.py", SOURCE, SOURCE + "def more(): ...", []),
        ("a.py", "def _hidden(a): ...", "", []),
        ("tests/helpers.py", SOURCE, "", []),
        ("a.py", SOURCE, SOURCE.replace("text", "text, strict"), ["parse"]),
        ("a.py", SOURCE, None, ["parse"]),
        ("a.py", "class Cart:\n  def __init__(s, a): ...", "class Cart:\n  def __init__(s): ...", ["Cart"]),
        ("a.py", "MAX_ROWS = 5", "MAX_ROWS = 6", ["MAX_ROWS"]),
        ("a.py", "p.add_argument('--dry-run')", "p.add_argument('--preview')", ["--dry-run"]),
        ("a.py", "type X = int\ndef f[T](a: T): ...", "type X = int", ["f"]),
        ("a.ts", "export function f(a) { 1 }", "export function f(\n  a,\n) { 2 }", []),
        ("a.ts", "export const f = async (a) => 1", "export const f = async (a, b) => 1", ["f"]),
        ("a.js", "function f(a) {}\nfunction g() {}\nmodule.exports = { f }", "", ["f"]),
        ("a.js", "cli.option('-q, --quiet <x>')", "", ["--quiet"]),
        ("a.go", "func (c *C) Get(a int) error {\n}\nfunc low() {}", "func (c *C) Get() error {\n}", ["Get"]),
        ("a.go", 'flag.Bool("dry-run", false, "")', "", ["--dry-run"]),
        ("a.rs", "pub fn f(a: u8) -> u8 {}\npub(crate) fn g() {}", "pub fn f(a: u8) -> u16 {}", ["f"]),
    ],
)
def test_only_public_signature_changes_are_reported(environment, path, before, after, expected_names):
    assert find_changed_symbols(*stage_change(environment, {path: before}, {path: after})) == expected_names


def test_moved_definition_is_not_reported(environment):
    assert (
        find_changed_symbols(*stage_change(environment, {"a.py": SOURCE}, {"a.py": None, "b.py": SOURCE}))
        == []
    )


def test_docs_that_reference_symbol_as_code_are_stale(environment):
    docs = {
        "README.md": "\ufeffCall `parse`.\r\n",
        "docs/api.rst": ":func:`~dates.parse`",
        "docs/Example.MD": "```\nparse('2020')\n```",
        "docs/prose.md": "We parse dates, and `reparse` them.",
        "CHANGELOG.md": "Added `parse`.",
        "docs/releases/1.0.md": "Added `parse`.",
        "vendor/dep/README.md": "`parse`",
    }
    stale_docs = find_stale_docs(*stage_change(environment, {"dates.py": SOURCE, **docs}, RENAME_EDITS), {})
    assert stale_docs == ("README.md", "docs/Example.MD", "docs/api.rst")


def test_modified_doc_is_excluded(environment):
    arguments = stage_change(
        environment,
        {"dates.py": SOURCE, "README.md": "`parse`"},
        {**RENAME_EDITS, "README.md": "Was `parse`"},
    )
    assert find_stale_docs(*arguments, {"*.py": ["README.md"]}) == ()


def test_flag_does_not_match_longer_flag(environment):
    before = {"cli.py": "option('--out')", "a.md": "tool --out=x", "b.md": "tool --out-dir x"}
    assert find_stale_docs(*stage_change(environment, before, {"cli.py": ""}), {}) == ("a.md",)


def test_flag_passed_to_another_program_is_ignored(environment):
    before = {"cli.py": "run(['git', 'push', '--force'])", "a.md": "git push --force"}
    assert find_stale_docs(*stage_change(environment, before, {"cli.py": ""}), {}) == ()


def test_routes_accept_files_globs_directories_and_missing_files(environment):
    before = {"api/a.sql": "1", "docs/api/a.md": "", "docs/b.md": "", "docs/ui.md": "", "guide/c.md": ""}
    routes = {
        "api/**": ["docs/api/*.md", "./docs/b.md", "guide", "docs/new.md", "none/*"],
        "ui/": ["docs/ui.md"],
    }
    stale_docs = find_stale_docs(*stage_change(environment, before, {"api/a.sql": "2"}), routes)
    assert stale_docs == ("docs/api/a.md", "docs/b.md", "docs/new.md", "guide/c.md")
