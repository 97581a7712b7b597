import json

import pytest
import yaml

from crucible.config.interpolation import (
    find_variable_names,
    interpolate_argv,
    interpolate_text,
    interpolate_values,
)
from crucible.config.layers import read_layer, read_mcp_layer
from crucible.config.stations import split_front_matter
from crucible.errors import ConfigError

SUBAGENT_TEXT = """\
---
name: auditor
description: Use when: the code changed. Examples:

<example>
Context: a new endpoint
user: "Check it"
</example>
tools: Read, Grep, Bash
model: inherit
maxTurns: 5
color: red
---
Audit the change.
"""


def test_timeout_beyond_the_range_of_a_float_is_an_error(tmp_path):
    (tmp_path / ".mcp.json").write_text(
        json.dumps({"mcpServers": {"a": {"command": "a", "timeout": 10**400}}})
    )
    with pytest.raises(ConfigError, match="timeout"):
        read_mcp_layer(tmp_path / ".mcp.json")


def test_deeply_nested_front_matter_is_an_error():
    with pytest.raises(yaml.YAMLError, match="nesting depth"):
        split_front_matter(f"---\ntools: {'[' * 200_000}\n---\n")


def test_variable_default_is_expanded(environment):
    environment.env.update(HOST="set", EMPTY="")
    text = "${HOST:-a} ${EMPTY:-b} ${UNSET:-http://c:80/${HOST}} [${UNSET:-}] ${env:HOST}"
    assert interpolate_text(text, "key") == "set b http://c:80/set [] set"
    assert find_variable_names("${A:-a} $B", include_optional=False) == {"B"}


def test_pasted_mcp_servers_are_converted(environment):
    servers = {
        "team_wiki": {"type": "streamable-http", "url": "https://wiki.test", "timeout": 30000},
        "search": {"httpUrl": "https://search.test", "alwaysAllow": ["find"]},
        "crucible": {"command": "/usr/bin/crucible", "args": ["mcp"]},
    }
    environment.configure(mcpServers=servers)
    project = environment.load_project()
    assert {name: (server.type, server.timeout) for name, server in project.config.mcp.items()} == {
        "team-wiki": ("http", 30),
        "search": ("http", 15),
    }
    assert not project.warnings


def test_mcp_file_keeps_its_meaning(environment):
    environment.env["TOKEN"] = "value"
    literal_text = "pa$word $$ $(false)"
    servers = {
        "database": {
            "command": "sh",
            "args": ["-c", "exec server $port", "${workspaceFolder}/data"],
            "env": {"PASSWORD": literal_text, "TOKENS": "$TOKEN ${TOKEN}", "PORT": 5432, "DEBUG": True},
            "disabledTools": ["drop"],
            "headers": None,
        },
        "team calendar": {"type": "http", "url": ""},
        "legacy": {"command": "legacy", "enabled": False},
    }
    environment.write_files({".mcp.json": json.dumps(servers)})
    database, *others = environment.load_project(trust=True).config.mcp.values()
    assert interpolate_argv(database.args, "key") == ["-c", "exec server $port", "./data"]
    assert [*interpolate_values(database.env, "key").values()] == [
        literal_text,
        "value value",
        "5432",
        "true",
    ]
    assert (database.disabled_tools, [server.disabled for server in others]) == (("drop",), [True, True])


@pytest.mark.parametrize(("backend", "expected_model"), [("claude", "sonnet"), ("codex", None)])
def test_claude_model_alias_in_subagent_file_applies_only_to_claude(environment, backend, expected_model):
    environment.write_files({"audit.md": SUBAGENT_TEXT.replace("inherit", "sonnet")})
    environment.configure(
        stations={"audit": {"prompt_file": f"{environment.repo}/audit.md", "backend": backend}}
    )
    assert environment.load_project().config.stations["audit"].model == expected_model


@pytest.mark.parametrize(
    ("tools", "expected_role"),
    [("Read, Grep, Bash", "advise"), ("[Edit]", "write"), ("['search', 'edit/editFiles']", "write")],
)
def test_subagent_file_is_a_station(environment, tools, expected_role):
    config = json.dumps({"stations": {"audit": {"prompt_file": "audit.md"}}})
    environment.write_files(
        {"audit.md": SUBAGENT_TEXT.replace("Read, Grep, Bash", tools), "crucible.json": config}
    )
    project = environment.load_project(trust=True)
    station = project.config.stations["audit"]
    assert station.description.startswith("Use when: the code") and station.description.endswith("</example>")
    assert (station.prompt, station.role) == ("Audit the change.", expected_role)
    assert (station.model, station.options.max_turns, project.warnings) == (None, 5, ())


@pytest.mark.parametrize(
    ("front_matter", "expected_tools", "expected_entries"),
    [
        ("tools: Read, Edit, TodoWrite", "read edit", None),
        ("tools: [search, edit, 'execute/runInTerminal']", "grep glob edit write shell", None),
        ("tools: []", "", None),
        ("tools: Read, Bash(git diff, log), web2/fetch", "read", "Bash(git diff, log), web2/fetch"),
        ("tools: Read, Bash\ndisallowedTools: Bash(rm *)", "read", "Bash(rm *)"),
        ("disallowedTools: Write, Edit, WebFetch", "read grep glob shell web_search skill", None),
        ("tools: Read\noptions: {effort: low}", "read", None),
        ("tools: ['*']", None, None),
        ("color: red", None, None),
    ],
)
def test_subagent_tool_lists_become_an_option(tmp_path, front_matter, expected_tools, expected_entries):
    (tmp_path / "audit.md").write_text(f"---\nname: audit\n{front_matter}\n---\nAudit the change.")
    (tmp_path / "crucible.json").write_text(json.dumps({"stations": {"audit": {"prompt_file": "audit.md"}}}))
    layer = read_layer(tmp_path / "crucible.json")
    tools = layer.values["stations"]["audit"].get("options", {}).get("tools")

    assert (None if tools is None else " ".join(tools)) == expected_tools
    assert [f": {expected_entries}. " in warning for warning in layer.warnings] == [True] * bool(
        expected_entries
    )
