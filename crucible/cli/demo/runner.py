"""Creates the demo project in a temporary directory, runs the demo, and prints the resulting commit."""

import os
import shlex
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path

from crucible.cli.engine_session import is_interactive_terminal, run_interruptibly
from crucible.cli.output import echo
from crucible.cli.run_prompt import PromptRequest, run_prompt
from crucible.config.paths import get_user_config_dir
from crucible.config.project import Flags, load_project
from crucible.git.command import Git
from crucible.providers.model_selection import SelectedModel
from crucible.supervisor.model_loader import ModelWarningCallback
from crucible.utils.json import Json, write_json
lazy from crucible.providers.llm import ProviderLlm
lazy from crucible.supervisor.demo_model import build_demo_llm

_DEMO_DIRECTORY = Path(__file__).parent
_STEP_DELAY_SECONDS = 1.5
_INTRODUCTION = """\
This is a demo. The model and the agents are scripted. The supervisor's loop,
the engine, git and the tests are real. Watch the builder report success while
a test fails."""
_CONCLUSION = "The sample project is now deleted. In your own repository, run: crucible"


def run_demo(*, yolo: bool, as_json: bool) -> int:
    """Run the demo and return the exit code."""
    script = tomllib.loads((_DEMO_DIRECTORY / "script.toml").read_text("utf-8"))
    is_interactive = is_interactive_terminal() and not as_json
    print_narration = partial(echo, err=as_json)
    print_narration(_INTRODUCTION)
    if not is_interactive:
        print_narration("This run is not interactive, so the demo approves the change itself.")
    print_narration(f"\n> {script['request']}\n")
    with tempfile.TemporaryDirectory(prefix="crucible-demo-") as temporary_directory:
        root = Path(temporary_directory).resolve()
        _isolate_environment(root / "home")
        _write_user_config(root / "home", script, _STEP_DELAY_SECONDS if is_interactive else 0)
        _create_repository(root / "bill", script["files"])
        project = load_project(Flags(cwd=root / "bill", yolo=yolo))
        request = PromptRequest(
            script["request"], as_json=as_json, approve=() if is_interactive else ("ship",)
        )
        git = Git(project.root)
        llm_factory = partial(_build_llm, script["supervisor"], git)
        exit_code = run_interruptibly(run_prompt(project, request, llm_factory))
        if exit_code == 0:
            print_narration(f"\n$ git show\n{git('show', '--no-color')}")
    print_narration(f"\n{_CONCLUSION}")
    return exit_code


def _build_llm(
    supervisor_script: Json, git: Git, model: SelectedModel, on_warning: ModelWarningCallback
) -> ProviderLlm:
    def has_shipped() -> bool:
        return int(git("rev-list", "--count", "HEAD")) > 1

    return build_demo_llm(model, on_warning, has_shipped=has_shipped, **supervisor_script)


def _isolate_environment(home: Path) -> None:
    """Change this process's environment, so that none of the user's files is read or written."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_", "CRUCIBLE_"))]:
        del os.environ[name]
    os.environ.update(HOME=str(home), GIT_CONFIG_NOSYSTEM="1")


def _write_user_config(home: Path, script: Json, delay_seconds: float) -> None:
    agent_command = [sys.executable, "-I", str(_DEMO_DIRECTORY / "agent.py")]
    free_model = {"id": "model", "cost_per_1m_in": 0, "cost_per_1m_out": 0}
    settings = {
        "providers": {"scripted": {"base_url": "http://scripted.invalid", "models": [free_model]}},
        "models": {"large": {"provider": "scripted"}},
        "stations": {
            name: {"backend": "command", "command": [*agent_command, name, str(delay_seconds)]}
            for name in script["stations"]
        },
        "checks": {"tests": f"{shlex.quote(sys.executable)} -B -m unittest"},
    }
    write_json(get_user_config_dir() / "crucible.json", settings)
    (home / ".gitconfig").write_text("[user]\nname = Demo\nemail = demo@example.com\n")


def _create_repository(directory: Path, files: dict[str, str]) -> None:
    directory.mkdir()
    for name, text in files.items():
        (directory / name).write_text(text)
    git = Git(directory)
    git("init", "--quiet", "--initial-branch=main")
    git("add", ".")
    git("commit", "--quiet", "--message=Split a bill")
