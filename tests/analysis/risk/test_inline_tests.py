"""Inline tests that test proof cannot restore raise a signal if they lose an assertion."""

import pytest

from tests.support.risk_signals import list_kinds

PYTHON_SOURCE = 'def add(a, b):\n    """\n    >>> add(1, 2)\n    3\n    """\n    return a + b\n'
RUST_FUNCTION = "pub fn add(a: u8, b: u8) -> u8 { assert!(a < 9); a + b }\n"
RUST_TESTS = "#[cfg(test)]\nmod tests {\n    #[test]\n    fn adds() { assert_eq!(add(1, 2), 3); }\n}\n"
RUST_DOCTEST = "/// ```\n/// assert_eq!(add(1, 2), 3);\n/// ```\n"


@pytest.mark.parametrize(
    ("path", "source", "other_edits", "new_path"),
    [
        ("a.py", PYTHON_SOURCE, {"a.py": None}, "b.py"),
        ("a.py", PYTHON_SOURCE, {"a.py": "from b import add\n"}, "b.py"),
        ("a.rs", RUST_FUNCTION + RUST_TESTS, {"a.rs": None}, "b.rs"),
        ("a.rs", RUST_DOCTEST + RUST_FUNCTION, {}, "a.rs"),
        ("README.md", RUST_DOCTEST.replace("/// ", ""), {}, "README.md"),
    ],
)
def test_assertion_may_move_but_not_change(environment, path, source, other_edits, new_path):
    moved_source = source.replace("a < 9", "a < 8").replace(", 3)", ",\t3,)") + "\n"
    assert list_kinds(environment, {path: source}, other_edits | {new_path: moved_source}) == []

    weakened_source = source.replace("3", "add(2, 1)")
    kinds = list_kinds(environment, {path: source}, other_edits | {new_path: weakened_source})
    assert kinds == ["lost_assertion"]


@pytest.mark.parametrize(("path", "source"), [("a.py", PYTHON_SOURCE), ("a.rs", RUST_TESTS)])
def test_edit_that_test_proof_restores_raises_no_signal(environment, path, source):
    assert list_kinds(environment, {path: source}, {path: source.replace("3", "4")}) == []
