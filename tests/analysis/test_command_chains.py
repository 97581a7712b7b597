"""Rewriting a chain of linters, so that the parts after a failure run too."""

import json
import subprocess

import pytest

from crucible.analysis.toolchains.base import open_manifests
from crucible.analysis.toolchains.commands.chains import build_exhaustive_command, ends_with_tests

SCRIPTS = {
    "prelint": "echo pre",
    "lint": "false && npm run style",
    "style": "echo 'a  *' && echo b",
    "single": "eslint .",
    "variable": "false && echo $npm_package_name",
    "loop": "false && npm run loop",
}
FILES = {
    "package.json": json.dumps({"scripts": SCRIPTS}),
    "web/package.json": json.dumps({"scripts": {"lint": "false && ls"}}),
    "Makefile": "TOOL = echo\nexport MODE = strict\n"
    "lint: first\n\t@$(TOOL) c\n\tprintenv MODE\nfirst:\n\tfalse\n",
    "justfile": "lint:\n  false\n  @echo d\n",
    "lint.sh": "set -e\nruff check\nmypy\n",
}


@pytest.fixture
def rewrite_command(environment):
    environment.commit_files(FILES)
    with open_manifests(environment.repo) as manifests:
        yield lambda command: build_exhaustive_command(manifests, command, ".")


def test_every_part_runs_and_each_failure_is_printed(rewrite_command, environment):
    expected_outputs = {
        "false && echo a": ["error: failed: false", "a"],
        "npm run lint": ["pre", "error: failed: false", "a  *", "b"],
        "cd web && pnpm lint": ["error: failed: cd web || exit; false", "package.json"],
        "make lint": ["error: failed: export MODE=strict; false", "c", "strict"],
        "just lint": ["error: failed: false", "d"],
    }

    def read_output(command):
        script = rewrite_command(command)
        return subprocess.check_output(["sh", "-c", script], cwd=environment.repo, text=True).splitlines()

    assert {command: read_output(command) for command in expected_outputs} == expected_outputs


def test_command_that_skips_nothing_is_unchanged(rewrite_command):
    commands = [
        "ruff check; mypy",
        "cd web && eslint .",
        "npm run single",
        "uv run mypy",
        "pre-commit run -a",
    ]
    assert [*map(rewrite_command, commands)] == commands


def test_inseparable_chain_has_no_rewrite(rewrite_command):
    commands = ["sh lint.sh", "set -e; a; b", "a && b || c", "export A=1 && a", "npm run lint -- --quiet"]
    commands += ["npm run variable", "npm run loop", "true; make lint"]
    assert {command: rewrite_command(command) for command in commands} == dict.fromkeys(commands)


@pytest.mark.parametrize(
    ("script", "is_expected"),
    [
        ("npm run covered", True),
        ("npm run covered && npx c8 check-coverage", True),
        ("cd api && uv run pytest --cov", True),
        ("/usr/bin/python3 -m coverage run -m unittest && python3 -m coverage report", True),
        ("c8 npm run typed", False),
        ("pytest --cov && pytest slow", False),
        ("ruff check; pytest --cov", False),
        ("./test.sh", False),
    ],
)
def test_coverage_threshold_hides_no_part_only_if_tests_are_last(environment, script, is_expected):
    scripts = {"test": "eslint . && mocha", "covered": "c8 --100 npm test", "typed": "mocha && tsd"}
    environment.commit_files({"package.json": json.dumps({"scripts": scripts})})

    with open_manifests(environment.repo) as manifests:
        assert ends_with_tests(manifests, script, ".") == is_expected
