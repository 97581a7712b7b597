"""A read-only agent exits in the background, and nothing that needs its saved session starts earlier."""

import asyncio

import pytest

from crucible.backends import launcher
from tests.backends.runner_harness import install_fake_cli

# It replies with the number of saved sessions, and saves its own only when the test allows that.
SLOWLY_EXITING_CLI = """
import os, pathlib
directory = pathlib.Path(os.environ["SESSION_DIRECTORY"])
reply = str(len(list(directory.glob("saved-*"))))
sys.stdin.readline()
print(json.dumps({"type": "result", "subtype": "success", "result": reply}), flush=True)
sys.stdin.read()
while not (directory / "may-exit").exists():
    time.sleep(0.01)
(directory / f"saved-{reply}").touch()
"""


@pytest.mark.sandboxed
async def test_next_dispatch_and_release_wait_for_exit_of_read_only_agent(
    runner_harness, environment, monkeypatch
):
    monkeypatch.setattr(launcher, "_EXIT_TIMEOUT_SECONDS", 600)
    (directory := environment.root / "sessions").mkdir()
    environment.configure(sandbox={"writable": [str(directory)]})
    install_fake_cli(environment, "claude", SLOWLY_EXITING_CLI)
    station = {"backend": "claude", "role": "judge", "env": {"SESSION_DIRECTORY": str(directory)}}

    try:
        first_result = await runner_harness.run_dispatch(station)
        second_dispatch = asyncio.create_task(runner_harness.run_dispatch(station))
    finally:
        (directory / "may-exit").touch()
    second_result = await second_dispatch
    await runner_harness.runner.release(str(runner_harness.worktree))

    assert (first_result.text, second_result.text) == ("0", "1")
    assert sorted(path.name for path in directory.glob("saved-*")) == ["saved-0", "saved-1"]
