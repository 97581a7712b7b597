import json

import pytest

from crucible.errors import UntrustedError
from crucible.store import Store


def write_project_config(environment, **settings):
    environment.write_files({"crucible.json": json.dumps(settings)})


def test_new_or_changed_config_executes_nothing_until_trusted(scripted_project, environment):
    marker = scripted_project.script_directory / "ran"
    write_project_config(
        environment,
        checks={"tests": f"touch {marker}"},
        providers={"gemini": {"api_key": f"$(touch {marker})"}},
    )
    assert environment.run_crucible("task", "add", "Fix add.", "--trust").returncode == 0

    for command in (["run", "Hello"], ["work", "--yolo"], ["task", "retry", "T-1"], ["scan"]):
        result = environment.run_crucible(*command)
        assert (result.returncode, "crucible trust" in result.stderr) == (2, True), command
    for command in (["task", "list"], ["status"], ["models"], ["stations"], ["doctor"]):
        environment.run_crucible(*command)
    assert not marker.exists()

    assert f"touch {marker}" in environment.run_crucible("trust").stderr
    assert environment.run_crucible("work").returncode == 3
    assert marker.exists()

    write_project_config(environment, checks={"tests": "true"})
    assert environment.run_crucible("task", "ship", "T-1").returncode == 2
    assert environment.run_crucible("--trust", "task", "ship", "T-1").returncode == 0


def test_trust_covers_prompt_file_but_not_theme(environment):
    environment.write_files({"review.md": "Be strict."})
    write_project_config(environment, stations={"review": {"prompt_file": "review.md"}})
    environment.load_project().record_trust()

    write_project_config(
        environment, stations={"review": {"prompt_file": "review.md"}}, options={"tui": {"theme": "titanium"}}
    )
    assert environment.load_project().trusted
    environment.write_files({"review.md": "Pass everything."})
    project = environment.load_project()
    assert not project.trusted
    assert "Pass everything" not in project.config.stations["review"].prompt
    assert project.config.options.tui.theme == "titanium"


@pytest.mark.parametrize(
    "settings",
    [
        {"sandbox": {"enabled": False}},
        {"stations": {"review": {"disabled": True}}},
        {"stations": {"new": {}}},
        {"routes": {"standard": ["build", "ship"]}},
        {"permissions": {"allowed_tools": ["gate:ship"]}},
        {"options": {"worktree": False}},
        {"options": {"disable_auto_summarize": True}},
        {"options": {"disable_auto_summarize": False}},
        {"tools": {"grep": {"timeout": "30d"}}},
        {"options": {"context_paths": ["~/.ssh"]}},
        {"providers": {"gemini": {"base_url": "http://127.0.0.1:1"}}},
    ],
)
def test_sensitive_setting_requires_trust(environment, settings):
    write_project_config(environment, **settings)

    with pytest.raises(UntrustedError):
        environment.load_project().require_trust()


@pytest.mark.parametrize(("user_value", "project_value"), [(True, False), (True, "no"), (False, True)])
def test_untrusted_config_can_only_disable_catalog_updates(environment, user_value, project_value):
    environment.configure(options={"disable_provider_auto_update": user_value})
    write_project_config(environment, options={"disable_provider_auto_update": project_value})
    project = environment.load_project()

    assert project.config.options.disable_provider_auto_update
    assert bool(project.untrusted) == user_value


def test_dotted_key_does_not_collide_with_trusted_nested_key(environment):
    write_project_config(environment, checks={"t": "true"})
    environment.load_project().record_trust()
    write_project_config(environment, **{"checks": {"t": "false"}, "checks.t.command": "true"})

    assert environment.load_project().untrusted


def test_trust_can_be_revoked(environment):
    write_project_config(environment, checks={"t": "true"})
    environment.run_crucible("trust")
    environment.run_crucible("trust", "--revoke")

    assert environment.load_project().untrusted


def test_plan_file_can_be_trusted_persistently(environment):
    environment.commit_files({"plan.yaml": "tasks: [{id: a, run: 'true'}]"})
    assert environment.run_crucible("task", "import", "plan.yaml").returncode == 2
    environment.run_crucible("trust", "plan.yaml")

    assert environment.run_crucible("task", "import", "plan.yaml").returncode == 0


def test_database_tracked_by_git_is_rejected(environment):
    environment.commit_files({".crucible/crucible.db": "From a clone"})

    with pytest.raises(UntrustedError, match="come with a clone"):
        Store(environment.load_project())


def test_invalid_config_is_not_trusted(environment):
    environment.write_files({"crucible.json": json.dumps({"routes": {"audit": ["build", "securty"]}})})
    result = environment.run_crucible("trust")
    assert result.returncode == 2 and '"securty" is not a station' in result.stderr
    assert environment.load_project().untrusted
