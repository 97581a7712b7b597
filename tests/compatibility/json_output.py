"""Runs every command that has `--json`, and reduces the output to key paths and value types."""

import json
from contextlib import suppress

from tests.compatibility.fixture_project import FIXTURE_DIRECTORY
from tests.support.modelserver import ModelServer, Reply, ToolCall, build_scripted_policy

JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
# They run in this order on one copy of the fixture, so those that modify it come last.
COMMANDS = (
    "task list",
    "task show shipped",
    "task show at-gate",
    "task show pr-open",
    "task show question",
    "task show queued",
    "task log shipped",
    "task diff at-gate",
    "task plan",
    "status",
    "audit shipped",
    "audit HEAD",
    "audit {fixtures}/task-bundle.tar.gz",
    "sessions",
    "sessions list",
    "sessions export {session}",
    "stats",
    "stations",
    "stations build",
    "models mock",
    "update-providers embedded",
    "dirs",
    "doctor",
    "install hook --status",
    "install skill claude --dry-run",
    "scan",
    "work --dry-run",
    "serve --alertmanager",
    "task add --lane new Goal",
    "task import {root}/plan.json --dry-run",
    "task import {root}/plan.json",
    "work --lane new --approve ship",
    "run --approve ship Request",
    "run --workspace {root} --include repo --command true",
    "projects",
    "logs",
    "init",
    "demo",
)


def collect_json_keys(project):
    """Return, for each of COMMANDS, a mapping from key path to JSON type name."""
    replies = build_scripted_policy(
        Reply(calls=[ToolCall("todos", {"todos": [{"text": "Start a task"}]})]),
        Reply(calls=[ToolCall("start_task", {"title": "New task", "goal": "Add a file."})]),
        "Finished.",
        when=lambda request: request.tools,
    )
    (project.root / "plan.json").write_text('[{"id": "imported", "goal": "Add a file."}]')
    [session] = project.run_cli_json("sessions")
    placeholders = {"root": project.root, "fixtures": FIXTURE_DIRECTORY, "session": session["id"]}
    with ModelServer(replies) as server:
        project.configure_model(server.url)
        return {
            command: _describe_documents(
                _run_command(project, [word.format(**placeholders) for word in command.split()])
            )
            for command in COMMANDS
        }


def _run_command(project, arguments):
    """Return the JSON documents that the command prints."""
    if arguments[0] != "serve":
        return _parse_documents(project.run_cli(*arguments, "--json", exit_codes=(0, 1, 3)))
    with project.start_cli(*arguments, "--json") as process:
        output = ""
        for line in process.stdout:
            output += line
            with suppress(json.JSONDecodeError):
                return [json.loads(output)]
    return []


def _parse_documents(output):
    try:
        return [json.loads(output)]
    except json.JSONDecodeError:
        return [json.loads(line) for line in output.splitlines()]


def _describe_documents(documents):
    """Merge the key paths of all documents. An event's paths include its type, as in `<task>.state`."""
    type_names = {}

    def visit_value(value, path):
        if isinstance(value, dict) and isinstance(value.get("type"), str):
            path += f"<{value['type']}>"
        if type_names.get(path, "null") == "null":
            type_names[path] = JSON_TYPE_NAMES[type(value)]
        if isinstance(value, dict):
            for key, child in value.items():
                visit_value(child, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                visit_value(item, f"{path}[]")

    for document in documents:
        visit_value(document, "")
    return dict(sorted(type_names.items()))
