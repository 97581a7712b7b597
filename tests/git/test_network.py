"""Timeouts, cancellation and rejected refs in the git commands that contact a remote."""

import asyncio

import psutil
import pytest

from crucible.errors import CrucibleError
from crucible.git import network
from crucible.git.command import Git
from crucible.utils.concurrency import run_in_thread
from tests.support.scripted_project import wait_until


def build_git_with_transport(environment, script):
    """Return a `Git` that runs `script` instead of ssh, so that it opens no connection."""
    environment.run_git("remote", "add", "origin", "git@example.test:tool.git")
    return Git(environment.repo, {"GIT_SSH_COMMAND": f"{script} #", "GIT_SSH_VARIANT": "simple"})


def test_unresponsive_remote_times_out(environment, monkeypatch):
    monkeypatch.setitem(network.TIMEOUT_SECONDS_BY_SUBCOMMAND, "ls-remote", 0.2)
    with pytest.raises(CrucibleError, match="git ls-remote timed out"):
        build_git_with_transport(environment, "exec sleep 1000")("ls-remote", "origin")


async def test_cancellation_terminates_fetch_and_its_transport(environment):
    pid_path = environment.tmp / "pid"
    git = build_git_with_transport(environment, f"echo $$ > {pid_path}; exec sleep 1000")
    fetch = asyncio.create_task(run_in_thread(git, "fetch", "origin"))
    transport = psutil.Process(int(await wait_until(lambda: pid_path.exists() and pid_path.read_text())))

    fetch.cancel()

    with pytest.raises(asyncio.CancelledError):
        await fetch

    def has_exited():
        try:
            return transport.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await wait_until(has_exited)


def test_authentication_error_has_remedy(environment):
    git = build_git_with_transport(environment, "echo 'Permission denied (publickey).' >&2; exit 255")
    with pytest.raises(CrucibleError, match="ssh-add"):
        git("fetch", "origin")
