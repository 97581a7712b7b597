"""A project that is driven only through the CLI, so that the same tests run on any version of Crucible."""

import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).with_name("v1")
ORIGINAL_ROOT = Path("/tmp/crucible-v1-fixture")
UNREACHABLE_REF_PREFIX = "refs/unreachable/"
STATION_SCRIPT = Path(__file__).with_name("station.sh").read_text()


class FixtureProject:
    def __init__(self, root):
        self.root = root
        self.command = [sys.executable, "-m", "crucible"]
        self.home = root / "home"
        self.checkout = root / "repo"
        self.user_data_directory = self.home / ".local/share/crucible"
        binary_directory = root / "bin"
        for directory in (self.home / ".config/crucible", self.checkout, binary_directory):
            directory.mkdir(parents=True)
        (binary_directory / "git").symlink_to(shutil.which("git"))
        (self.home / ".gitconfig").write_text("[user]\nname = Operator\nemail = operator@example.com\n")
        self.environment = {
            "HOME": str(self.home),
            "USER": "operator",
            "PATH": os.pathsep.join([str(binary_directory), "/usr/bin", "/bin"]),
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
            "CRUCIBLE_DISABLE_PROVIDER_AUTO_UPDATE": "1",
            "NO_GCE_CHECK": "true",
        }
        self.run_git("init", "--quiet", "--initial-branch=main")
        stations = {
            name: {"backend": "command", "command": ["sh", "-c", STATION_SCRIPT, name]}
            for name in ("build", "review", "verify", "ship")
        }
        stations["verify"]["gate"] = True
        self._user_config = {}
        self.configure(
            stations=stations,
            routes={"standard": ["build", "review", "ship"]},
            limits={"rounds": 1},
            delivery={"mode": "merge"},
            sandbox={"enabled": False},
        )

    @property
    def database_path(self):
        migrated_path = self.checkout / ".git/crucible/crucible.db"
        return migrated_path if migrated_path.exists() else self.checkout / ".crucible/crucible.db"

    def configure(self, **settings):
        """Set top-level keys of the user config."""
        self._user_config |= settings
        (self.home / ".config/crucible/crucible.json").write_text(json.dumps(self._user_config))

    def configure_model(self, server_url):
        model = {"id": "scripted", "context_window": 200_000, "cost_per_1m_in": 10, "cost_per_1m_out": 100}
        self.configure(
            providers={"mock": {"type": "openai-compat", "base_url": f"{server_url}/v1", "models": [model]}},
            models={"large": {"provider": "mock"}, "small": {"provider": "mock"}},
        )

    def run_git(self, *arguments):
        result = subprocess.run(
            ["git", *arguments], cwd=self.checkout, env=self.environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    @contextmanager
    def start_cli(self, *arguments):
        """Yield the running process, and send it SIGKILL on exit."""
        with subprocess.Popen(
            [*self.command, *arguments],
            cwd=self.checkout,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run_cli(self, *arguments, exit_codes=(0,)):
        with self.start_cli(*arguments) as process:
            stdout, stderr = process.communicate()
        assert process.returncode in exit_codes, f"{arguments}: {stdout}{stderr}"
        return stdout

    def run_cli_json(self, *arguments):
        return json.loads(self.run_cli(*arguments, "--json"))

    def get_task(self, task_id):
        return self.run_cli_json("task", "show", task_id)

    def get_task_states(self):
        return {task["id"]: task["state"] for task in self.run_cli_json("task", "list")}

    def read_last_brief(self, station, task_id):
        return (self.home / f"{station}.{task_id}.brief").read_text()

    def execute_sql(self, statement, *parameters):
        with closing(sqlite3.connect(self.database_path, autocommit=True)) as connection:
            return connection.execute(statement, parameters).fetchall()


def restore_v1_project(root):
    """Unpack the fixture under `root`, without running Crucible."""
    project = FixtureProject(root.resolve())
    for line in project.run_git("bundle", "unbundle", FIXTURE_DIRECTORY / "repository.bundle").splitlines():
        object_id, ref = line.split()
        if not ref.startswith(UNREACHABLE_REF_PREFIX):
            project.run_git("update-ref", ref, object_id)
    with tarfile.open(FIXTURE_DIRECTORY / "project.tar.xz") as archive:
        archive.extractall(project.root, filter="data")
    _relocate_paths(project)
    project.run_git("update-index", "-q", "--refresh")
    # `status` and `stats` report only recent rows.
    project.execute_sql("UPDATE tasks SET updated = ?", time.time())
    project.execute_sql("UPDATE usage SET time = ?", time.time())
    return project


def wait_until(condition):
    """Poll `condition`. The test's timeout bounds the wait."""
    while not condition():
        time.sleep(0.05)


def _relocate_paths(project):
    """Replace ORIGINAL_ROOT in task rows, in git's worktree links and in the names derived from it."""
    original_checkout = ORIGINAL_ROOT / "repo"
    [old_worktrees] = (project.user_data_directory / "worktrees").iterdir()
    worktrees = old_worktrees.rename(
        old_worktrees.with_name(f"repo-{_compute_sha256(str(project.database_path.parent))[:10]}")
    )
    links = [*worktrees.glob("*/.git"), *project.checkout.glob(".git/worktrees/*/gitdir")]
    for old, new in ((str(ORIGINAL_ROOT), str(project.root)), (old_worktrees.name, worktrees.name)):
        project.execute_sql("UPDATE tasks SET data = replace(data, ?, ?)", old, new)
        for link in links:
            link.write_text(link.read_text().replace(old, new))
    for trust_file in list((project.user_data_directory / "trust").iterdir()):
        old_path = json.loads(trust_file.read_text())["path"]
        new_path = old_path.replace(str(original_checkout), str(project.checkout))
        content_digest = trust_file.name.partition("-")[2]
        trust_file.rename(trust_file.with_name(f"{_compute_sha256(json.dumps(new_path))}-{content_digest}"))


def _compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()
