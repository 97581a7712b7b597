import json
import sys

from tests.providers.test_mcp import FAULTY_SERVER_SCRIPT


def build_server_argv(environment):
    return [sys.executable, "-S", FAULTY_SERVER_SCRIPT, str(environment.tmp / "pids")]


def test_servers_are_added_listed_and_removed(environment):
    argv = build_server_argv(environment)
    assert (
        environment.run_crucible("mcp", "add", "notes", "--project", "-e", "A=b=c", "--", *argv).returncode
        == 0
    )
    assert environment.run_crucible("mcp", "add", "broken", "no-such-program").returncode == 0
    assert "already defines" in environment.run_crucible("mcp", "add", "notes", "other").stderr
    project = environment.load_project()
    assert (project.config.mcp["notes"].env, project.untrusted, project.trusted) == ({"A": "b=c"}, (), False)

    findings = {
        item["subject"]: item for item in json.loads(environment.run_crucible("doctor", "--json").stdout)
    }
    assert findings["mcp notes"]["detail"] == "8 tools"
    assert findings["mcp broken"]["status"] == "warning"

    assert environment.run_crucible("mcp", "remove", "broken").returncode == 0
    assert [(item["name"], item["state"]) for item in environment.run_json("mcp", "list")] == [
        ("notes", "ready")
    ]


def test_remove_does_not_trust_an_untrusted_config(environment):
    environment.write_files(
        {"crucible.json": json.dumps({"mcp": {"a": {"command": "a"}, "b": {"command": "b"}}})}
    )
    assert environment.run_crucible("mcp", "remove", "a").returncode == 0
    assert environment.load_project().untrusted


def test_mcp_json_starts_only_once_trusted_and_blocks_no_command(environment):
    command, *args = build_server_argv(environment)
    servers = {"my_notes": {"command": f"${{PYTHON_PATH:-{command}}}", "args": args}}
    environment.write_files({".mcp.json": json.dumps({"mcpServers": servers})})
    environment.configure(stations={"build": {"mcp": ["my-notes"]}})
    environment.load_project().require_trust()
    assert environment.run_json("mcp", "list")[0]["state"] == "disabled"
    assert not (environment.tmp / "pids").exists()

    assert "mcp.my-notes.command" in environment.run_crucible("trust").stderr
    assert environment.run_json("mcp", "list")[0]["state"] == "ready"

    environment.write_files({".mcp.json": json.dumps({"mcpServers": {"my_notes": {"command": "other"}}})})
    assert environment.load_project().config.mcp["my-notes"].disabled
