"""Detected checks follow a subproject that a change adds or moves."""

import json

import pytest

from crucible.errors import UntrustedError
from tests.support.scripted_project import get_reason_code
from tests.support.shell_stations import build_shell_station


async def test_checks_of_moved_subproject_run_in_new_directory(scripted_project, environment):
    package = json.dumps({"scripts": {"test": "test -f index.js"}})
    environment.commit_files({"web/package.json": package, "web/index.js": ""})
    environment.env["npm_config_update_notifier"] = "false"
    build = build_shell_station("mkdir apps; mv web apps/web; echo Moved.")
    environment.configure(checks={}, stations={**scripted_project.stations, "build": build})
    task = await scripted_project.run_new_task(route="quick", flags={"trust": True})

    assert get_reason_code(task) == "approval_required", task.reason
    assert ("removed_check", "web") in [(signal.kind, signal.path) for signal in task.risk_signals]
    results = [item for item in scripted_project.list_evidence() if item["kind"] == "check"]
    assert {item["name"]: item["outcome"] for item in results} == {"tests-apps-web": "passed"}


async def test_check_of_added_subproject_runs_and_is_not_sufficient_evidence(scripted_project, environment):
    package = json.dumps({"scripts": {"test": "test -f package.json"}})
    environment.env["npm_config_update_notifier"] = "false"
    build = build_shell_station(f"mkdir web; echo '{package}' > web/package.json; echo Added.")
    stations = {**scripted_project.stations, "build": build}
    environment.configure(checks={}, stations=stations, routes={"bare": ["build", "ship"]})
    task = await scripted_project.run_new_task(route="bare", flags={"trust": True})

    assert get_reason_code(task) == "no_evidence", task.reason
    results = [item for item in scripted_project.list_evidence() if item["kind"] == "check"]
    assert {item["name"]: item["outcome"] for item in results} == {"tests-web": "passed"}


async def test_check_of_added_subproject_requires_sandbox_or_trust(scripted_project, environment):
    package = json.dumps({"scripts": {"test": "true"}})
    build = build_shell_station(f"mkdir web; echo '{package}' > web/package.json; echo Added.")
    stations = {**scripted_project.stations, "build": build}
    environment.configure(checks={}, stations=stations, sandbox={"enabled": False})
    with pytest.raises(UntrustedError, match="crucible trust"):
        await scripted_project.run_new_task(route="quick")

    assert [item["kind"] for item in scripted_project.list_evidence()] == ["report"]
