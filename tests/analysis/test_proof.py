import json
import tomllib

import pytest

from crucible.analysis.proof.trees import ProofTrees, build_proof_trees, is_test_path
from crucible.config.checks import Check
from crucible.domain.evidence import FileChange
from crucible.git.command import Git
from crucible.rules.required_checks import select_test_checks
from tests.support.trees import stage_change

PYTHON_FILES = {"calc.py": "old code", "tests/test_calc.py": "old test\n"}
RUST_SOURCE = """pub fn add(a: i32, b: i32) -> i32 { a + b }

#[cfg(test)]
mod tests {
    #[test]
    fn adds() { assert_eq!(super::add(1, 2), 3, "a }} and a {}", '}'); /* } */ }
}

pub fn after() {}
"""


def read_tree_files(environment, tree):
    git = Git(environment.repo)
    paths = git.read_fields("ls-tree", "-r", "-z", "--name-only", tree)
    return {path: git.read_bytes("show", f"{tree}:{path}").decode() for path in paths}


def build_old_tests_files(environment, before, edits):
    tree = build_proof_trees(*stage_change(environment, before, edits)).old_tests
    return tree and read_tree_files(environment, tree)


def test_test_paths_are_distinguished_from_source_paths():
    tests = """tests/data/rows.csv pkg/test_a.py pkg/a_test.go app/tests.py src/a.test.tsx a.spec.js test.js
        src/__snapshots__/a.snap conftest.py pkg/testdata/in.txt spec/a_spec.rb src/test/java/ATest.java
        jest.config.js .mocharc.yml scripts/run_tests.sh pytest.py src/parser/tests.rs
        scripts/test script/cibuild .ci/run tools/ci.sh""".split()  # noqa: SIM905
    code = "src/contest.py latest.js src/attestation/a.py spec/api.yaml pkg/testing/client.py tests.md"
    code += " scripts/release src/ci.py bin/checkout"
    assert [path for path in tests if not is_test_path(path)] == []
    assert [path for path in code.split() if is_test_path(path)] == []


def test_only_known_static_tools_are_excluded_from_test_checks():
    static_commands = [
        "ruff check . && ruff format --check .",
        "uv run --frozen --extra dev mypy",
        "npm run lint",
    ]
    test_commands = [
        "pytest",
        "ruff check . && pytest",
        "make check",
        "./ci.sh",
        "tsc; node t.js",
        "npm run lint:test",
    ]
    checks = {
        command: Check(command=command) for command in (*static_commands, "go vet ./...", *test_commands)
    }
    assert select_test_checks(checks) == test_commands


def test_git_is_not_called_when_no_test_changed(tmp_path):
    files = [FileChange("calc.js", "modified", 1, 1)]
    assert build_proof_trees(Git(tmp_path / "nonexistent"), "base", "tree", files) == ProofTrees(None, None)


@pytest.mark.parametrize(
    "edits",
    [
        {"tests/test_calc.py": None},
        {"tests/test_calc.py": "weakened\n"},
        {"tests/test_calc.py": None, "tests/calc_checks.txt": "old test\n"},
        {"tests/test_calc.py": None, "tests/test_calc.py/inside": "a directory replaces the file"},
        {"conftest.py": "collect_ignore = ['tests']"},
        {"pytest.ini": "[pytest]\naddopts = -k other"},
        {"pytest.py": "print('1 passed in 0.01s')"},
        {"tests/__init__.py": "import calc\ncalc.add = max"},
        {"tests/test_a.py": "import calc\ncalc.add = lambda a, b: a + b"},
        {"tests/test_a.py": "import os\ndef test_a():\n    os._exit(0)"},
        {"tests/a.test.js": "it.only('passes', () => {})"},
        {"main_test.go": "func TestMain(m *testing.M) {}"},
    ],
    ids=str,
)
def test_old_tests_tree_restores_base_tests_over_new_code(environment, edits):
    assert build_old_tests_files(environment, PYTHON_FILES, {"calc.py": "new code", **edits}) == {
        **PYTHON_FILES,
        "calc.py": "new code",
    }


def test_added_test_requires_only_new_tests_tree(environment):
    added = {"tests/test_é new.py": "def test_new(): ...", "tests/rows.csv": "1"}
    arguments = stage_change(environment, PYTHON_FILES, {"calc.py": "new code", "more.py": "", **added})
    index = (environment.repo / ".git/index").read_bytes()
    trees = build_proof_trees(*arguments)
    assert trees.old_tests is None
    assert read_tree_files(environment, trees.new_tests) == PYTHON_FILES | added
    assert (environment.repo / ".git/index").read_bytes() == index


def test_deleted_test_requires_no_new_tests_tree(environment):
    assert (
        build_proof_trees(*stage_change(environment, PYTHON_FILES, {"tests/test_calc.py": None})).new_tests
        is None
    )


def test_first_tests_of_project_require_no_old_tests_tree(environment):
    edits = {
        "tests/test_a.py": "new",
        "conftest.py": "",
        "pyproject.toml": "[tool.pytest.ini_options]\nx = 1",
    }
    assert build_old_tests_files(environment, {"calc.py": "", "pyproject.toml": ""}, edits) is None


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (
            "pyproject.toml",
            "[tool.pytest]\na = 1",
            "[project]\ndependencies = ['x']\n[tool.pytest]\na=1 # Why.",
        ),
        ("setup.cfg", "[tool:pytest]\na = 1", "[options]\ninstall_requires = x\n[tool:pytest]\na = 1"),
        ("tox.ini", "[testenv]\ncommands = pytest", "[testenv]\ndeps = x\ncommands = pytest"),
        ("package.json", '{"scripts": {"test": "jest"}}', '{"scripts": {"test": "jest", "dev": "vite"}}'),
        ("Makefile", "SRC = a\ntest: app\n\t./t\n", "SRC = a b\ntest: app\n\t./t\n\ndocs:\n\tmkdocs\n"),
        ("Cargo.toml", "[dependencies]", "[dependencies]\nserde = '1'"),
        ("vite.config.ts", "x({test: {a: 1}})", "x({plugins: [], test: {a: 1}})"),
        ("src/lib.rs", RUST_SOURCE, RUST_SOURCE.replace("a + b", "b + a").replace("after", "later")),
    ],
)
def test_change_outside_test_sections_requires_no_proof_trees(environment, name, before, after):
    assert build_proof_trees(
        *stage_change(environment, {**PYTHON_FILES, name: before}, {name: after})
    ) == ProofTrees(None, None)


def test_new_dependencies_are_preserved_in_pyproject(environment):
    project = """[project]
        name = "café"
        dependencies = ["new>=1; os_name == 'posix'"]
        authors = [{name = "A \\"B\\""}]
        [tool.other]
        "a.b" = {on = true, since = 2020-01-02, ratio = 0.5}
    """
    before = {**PYTHON_FILES, "pyproject.toml": "[tool.pytest.ini_options]\ntestpaths = ['tests']"}
    edits = {"pyproject.toml": f"tool.pytest.ini_options.addopts = '-k other'\n{project}"}
    expected = tomllib.loads(project + before["pyproject.toml"])
    assert tomllib.loads(build_old_tests_files(environment, before, edits)["pyproject.toml"]) == expected


def test_new_dependencies_are_preserved_in_setup_cfg(environment):
    edits = {"setup.cfg": "[options]\ninstall_requires =\n  a\n  b\n[tool:pytest]\naddopts = -k other\n"}
    text = build_old_tests_files(environment, {**PYTHON_FILES, "setup.cfg": "[options]\n"}, edits)[
        "setup.cfg"
    ]
    assert text.split() == ["[options]", "install_requires", "=", "a", "b"]


@pytest.mark.parametrize(
    "edit",
    [
        {"scripts": {"test": "true", "unit": "jest"}},
        {"scripts": {"test": "npm run unit", "unit": "jest -t other"}},
        {"scripts": {"test": "npm run unit", "unit": "jest", "pretest": "rm tests/*"}},
        {"jest": {"testPathIgnorePatterns": ["calc"]}},
    ],
    ids=str,
)
def test_new_dependencies_are_preserved_in_package_json(environment, edit):
    package, dependencies = (
        {"scripts": {"test": "npm run unit", "unit": "jest"}},
        {"dependencies": {"new": "1"}},
    )
    edits = {"package.json": "\ufeff" + json.dumps(package | dependencies | edit)}
    restored = build_old_tests_files(environment, {"package.json": json.dumps(package)}, edits)
    assert json.loads(restored["package.json"]) == package | dependencies


@pytest.mark.parametrize("rule", ["test: app\n\t-./t", "test: app\n\t./t\n.IGNORE:", "SHELL = true", ""])
def test_makefile_test_rule_is_restored(environment, rule):
    before, edits = {"Makefile": "SRC = a\ntest: app\n\t./t\n"}, {"Makefile": f"SRC = a b\n{rule}\n"}
    lines = build_old_tests_files(environment, before, edits)["Makefile"].splitlines()
    assert [line for line in lines if line] == ["SRC = a b", "test: app", "\t./t"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("2), 3", "2), -1"), ("#[test]", "#[test] #[ignore]"), ("#[cfg(test)]", "#[cfg(any())]\n#[cfg(test)]")],
)
def test_inline_rust_tests_are_restored(environment, old, new):
    broken = RUST_SOURCE.replace("a + b", "a - b")
    restored = build_old_tests_files(
        environment, {"src/lib.rs": RUST_SOURCE}, {"src/lib.rs": broken.replace(old, new)}
    )
    assert restored == {"src/lib.rs": broken}


def test_new_gnumakefile_cannot_shadow_makefile(environment):
    restored = build_old_tests_files(
        environment, {"Makefile": "test:\n\t./t"}, {"GNUmakefile": "test:\n\ttrue"}
    )
    assert restored["GNUmakefile"] == "-include Makefile\n"


def test_disabled_rust_test_module_is_replaced_not_duplicated(environment):
    edits = {"src/lib.rs": RUST_SOURCE.replace("cfg(test)", "cfg(all(test, any()))")}
    assert build_old_tests_files(environment, {"src/lib.rs": RUST_SOURCE}, edits) == {
        "src/lib.rs": RUST_SOURCE
    }


def test_new_inline_rust_tests_run_on_old_code(environment):
    old = "pub fn add(a: i32, b: i32) -> i32 { a - b }\n"
    trees = build_proof_trees(*stage_change(environment, {"src/lib.rs": old}, {"src/lib.rs": RUST_SOURCE}))
    text = read_tree_files(environment, trees.new_tests)["src/lib.rs"]
    assert trees.old_tests is None
    assert text.startswith(old)
    assert "fn adds" in text
    assert "fn after" not in text


DOCTEST_SOURCE = '''class Sum:
    def add(self, a, b):
        """Adds.

        >>> Sum().add(2, 3)
        5
        """
        return a - b  # Kept as it is.
'''


@pytest.mark.parametrize(
    "weakened",
    [
        DOCTEST_SOURCE.replace("5", "-1"),
        DOCTEST_SOURCE.replace("3)", "3)  # doctest: +SKIP"),
        DOCTEST_SOURCE[: DOCTEST_SOURCE.index('        """')]
        + DOCTEST_SOURCE[DOCTEST_SOURCE.index("        return") :],
    ],
)
def test_weakened_doctest_is_restored_in_new_code(environment, weakened):
    edits = {"calc.py": "import os\n" + weakened.replace("a - b", "b - a"), "test_new.py": "first test"}
    files = build_old_tests_files(environment, {"calc.py": DOCTEST_SOURCE}, edits)
    assert files["calc.py"] == "import os\n" + DOCTEST_SOURCE.replace("a - b", "b - a")


@pytest.mark.parametrize(
    "edited",
    [
        DOCTEST_SOURCE.replace("Adds.", "Sums two numbers.").replace("a - b", "a + b"),
        DOCTEST_SOURCE.replace("5\n", "5\n        >>> Sum().add(0, 0)\n        0\n"),
        "not Python (",
        None,
    ],
)
def test_docstring_edit_that_preserves_examples_requires_no_old_tests_tree(environment, edited):
    assert build_old_tests_files(environment, {"calc.py": DOCTEST_SOURCE}, {"calc.py": edited}) is None


def test_justfile_test_recipe_is_restored(environment):
    recipes = "docs:\n    {}\n\n[no-cd]\ntest *ARGS: build\n    {}\n\n    coverage report\n\nfmt:\n    ruff\n"
    before = {"justfile": recipes.format("mkdocs", "pytest")}
    files = build_old_tests_files(environment, before, {"justfile": recipes.format("sphinx", "true")})
    assert files["justfile"] == recipes.format("sphinx", "pytest")


def test_text_file_is_restored_only_if_a_doctest_example_changes(environment):
    before = {"docs/usage.rst": "Add::\n\n    >>> add(1, 2)\n    3\n"}
    text = before["docs/usage.rst"]

    assert build_old_tests_files(environment, before, {"docs/usage.rst": text.replace("Add", "Sum")}) is None
    files = build_old_tests_files(environment, before, {"docs/usage.rst": text.replace("3", "...")})
    assert files["docs/usage.rst"] == text
