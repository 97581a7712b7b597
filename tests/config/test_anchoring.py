"""Settings that depend on a directory: `checks.NAME.cwd`, path patterns and the repository layout."""

import json

import pytest

from crucible.config import trust
from crucible.config.project import Flags, load_project
from crucible.errors import ConfigError, UsageError
from crucible.utils.globs import filter_matching_paths
from tests.support.scripted_project import FIXED


def load_with_config(environment, directory, **settings):
    environment.write_files({f"{directory}/crucible.json": json.dumps(settings)})
    return load_project(Flags(cwd=environment.repo / directory, trust=True))


def test_check_directory_is_relative_to_defining_config_file(environment):
    environment.configure(checks={"user": "true"})
    load_with_config(environment, ".", checks={"root": "true", "replaced": {"command": "a", "cwd": "web"}})
    checks = {"own": "true", "root": {"timeout": 9}, "replaced": "b", "up": {"command": "c", "cwd": "../"}}

    project = load_with_config(environment, "services/api", checks=checks)

    assert {name: check.cwd for name, check in project.config.checks.items()} == {
        "user": ".",
        "root": ".",
        "replaced": "services/api",
        "own": "services/api",
        "up": "services",
    }
    assert "checks.own.cwd" not in trust.get_sensitive_settings(project.layers[-1])


@pytest.mark.parametrize("cwd", ["..", "a/../../b", "/tmp", "a\\b"])
def test_check_directory_outside_repository_is_rejected(environment, cwd):
    with pytest.raises(ConfigError, match=r"checks\.tests\.cwd"):
        load_with_config(environment, ".", checks={"tests": {"command": "true", "cwd": cwd}})


async def test_subdirectory_config_runs_its_own_scripts(scripted_project, environment):
    settings = {"checks": {"api": "sh check.sh"}, "workspace": {"setup": "sh setup.sh"}}
    environment.commit_files(
        {
            "check.sh": "exit 1",
            "setup.sh": "exit 1",
            "services/api/check.sh": "true",
            "services/api/setup.sh": "true",
            "services/api/crucible.json": json.dumps(settings),
        }
    )
    environment.repo /= "services/api"

    assert (await scripted_project.run_new_task(route="quick", flags={"trust": True})).state == "shipped"


@pytest.mark.parametrize(
    "pattern",
    [
        "{root}/keys/prod.pem",
        "{link}/keys/",
        "keys\\prod.pem",
        ".\\keys\\*",
        " keys/prod.pem",
        "*.lock, keys/**",
        "*.{{a,b}},{root}/keys",
        "keys//prod.pem",
        "/keys/prod.pem",
    ],
)
def test_forbidden_pattern_matches_intended_path(environment, pattern):
    link = environment.root / "link"
    link.symlink_to(environment.repo)
    workspace = {"forbidden_paths": pattern.format(root=environment.repo, link=link)}
    patterns = load_with_config(environment, ".", workspace=workspace).config.workspace.forbidden_paths
    assert filter_matching_paths(patterns, ["keys/prod.pem", "calc.py"]) == ["keys/prod.pem"]


@pytest.mark.parametrize(
    "pattern", ["/home/other/repo/keys", "../keys", "C:\\repo\\keys", "~/keys", "a, /usr/bin/x"]
)
def test_forbidden_pattern_outside_repository_is_rejected(environment, pattern):
    with pytest.raises(ConfigError) as error:
        load_with_config(environment, ".", workspace={"forbidden_paths": [pattern]})
    assert f'workspace.forbidden_paths: "{pattern}"' in error.value.cause


def test_subdirectory_pattern_matches_relative_to_its_file_and_to_root(environment):
    project = load_with_config(environment, "api", workspace={"forbidden_paths": ["keys/*", "../shared/*"]})
    paths = ["keys/a", "api/keys/a", "shared/a"]
    assert filter_matching_paths(project.config.workspace.forbidden_paths, [*paths, "web/keys/a"]) == paths


async def test_absolute_forbidden_path_of_task_is_enforced(scripted_project, environment):
    scripted_project.script_station("build", {"write": {"calc.py": FIXED, "keys.txt": "x"}})
    environment.configure(limits={"rounds": 0})

    task = await scripted_project.run_new_task(
        route="quick", forbidden_paths=[f"{environment.repo}/keys.txt"]
    )

    assert task.state == "stuck"
    with pytest.raises(UsageError, match=r"forbidden_paths: \"\.\./keys"):
        await scripted_project.run_new_task(forbidden_paths=["../keys"])


@pytest.mark.parametrize("git_directory", [".bare", ".git", "."])
def test_root_of_bare_repository_layout_is_rejected(environment, git_directory):
    layout = environment.root / "layout"
    environment.commit_files({"calc.py": FIXED})
    environment.run_git("clone", "-q", "--bare", str(environment.repo), str(layout / git_directory))
    if git_directory == ".bare":
        (layout / ".git").write_text("gitdir: ./.bare\n")
    environment.run_git("worktree", "add", "-q", "topic", cwd=layout)

    assert load_project(Flags(cwd=layout / "topic")).root == layout / "topic"
    environment.repo = layout
    result = environment.run_crucible("doctor")
    assert result.returncode != 0
    assert "bare-repository layout" in result.stdout + result.stderr
