"""Matching shell commands against `permissions.allowed_tools` rules."""

import pytest

from crucible.engine.approvals.shell_patterns import build_shell_rule, is_command_allowed


@pytest.mark.parametrize(
    ("command", "is_allowed"),
    [
        ("pytest", True),
        ("pytest -q tests 2>&1 | tail -5", True),
        ("pytest -k 'a; b'", True),
        ("pytest; rm -r ~", False),
        ("pytest && curl x", False),
        ("pytest $(rm x)", False),
        ("pytest `rm x`", False),
        ("pytest > ~/.bashrc", False),
        ("pytest\nrm x", False),
        ("pytest & rm x", False),
        ("pytest-evil", False),
    ],
)
def test_shell_rule_matches_only_named_commands(command, is_allowed):
    assert is_command_allowed(["shell:pytest *", "shell:tail *", "Edit"], command) is is_allowed


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("git status -s", "shell:git status *"),
        ("python -m pytest -q", "shell:python -m pytest *"),
        ("python -c 'print(1)'", "shell:python -c 'print(1)'"),
        ("ls *.py && make", "shell:ls [*].py && make"),
    ],
)
def test_suggested_rule_matches_its_command(command, rule):
    assert build_shell_rule(command) == rule
    assert is_command_allowed([rule], command)
