"""Which checks get a warm-up, and how often one delays an exit."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from crucible.backends.runner import BackendRunner
from crucible.backends.settings import BackendSettings
from crucible.config.sandbox import Sandbox
from crucible.execution import cache_warmup
from crucible.execution.messages import SilentChannel
from crucible.execution.process_runner import ProcessRunner
from crucible.execution.requests import CheckSpec, WorkspaceSpec
from crucible.git.repository import Repository

pytestmark = pytest.mark.sandboxed


@pytest.fixture
def queue_check(environment, monkeypatch):
    """Return a function that queues a check in a new warmer. `run_check` replaces the check's process."""
    base = environment.commit_files({"README.md": ""})
    environment.env["PIP_INDEX_URL"] = "https://index.test/simple"
    monkeypatch.setattr(cache_warmup, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(cache_warmup, "_CLOSE_TIMEOUT_SECONDS", None)

    async def create_warmer(run_check, command="pytest", hosts=("index.test",), network=()):
        monkeypatch.setattr(ProcessRunner, "run_check", run_check)
        settings = BackendSettings(sandbox=Sandbox(network=network))
        repository = Repository(environment.repo, environment.root / "data")
        spec = WorkspaceSpec(None, None, base, base, "", settings)
        processes = ProcessRunner(repository, None, BackendRunner(settings), spec, SilentChannel())
        warmer = cache_warmup.CacheWarmer(SimpleNamespace(open_checkout=lambda *_: nullcontext()))
        async with warmer.pause_warmup():
            warmer.add_check(processes, CheckSpec("tests", command, 60, is_configured=True), hosts)
        return warmer

    return create_warmer


@pytest.mark.parametrize(
    ("command", "hosts", "network", "expected_count"),
    [
        ("pytest", ("index.test",), (), 1),
        ("uvx pytest", ("staging.test", "localhost:8000"), (), 0),
        ("pytest", (), True, 0),
        ("uvx pytest", (), True, 1),
    ],
)
async def test_only_a_download_causes_one_warmup(queue_check, command, hosts, network, expected_count):
    calls = []

    async def record_call(*arguments, **_):
        calls.append(arguments)

    for _ in range(2):
        await (await queue_check(record_call, command, hosts, network)).close()

    assert len(calls) == expected_count


async def test_long_warmup_is_repeated_but_delays_only_one_exit(queue_check, monkeypatch):
    has_started = asyncio.Event()

    async def run_forever(*_, **__):
        has_started.set()
        await asyncio.Event().wait()

    for close_timeout_seconds in (0, None):  # With None, `close` would hang if it waited.
        monkeypatch.setattr(cache_warmup, "_CLOSE_TIMEOUT_SECONDS", close_timeout_seconds)
        has_started.clear()
        warmer = await queue_check(run_forever)
        await has_started.wait()
        await warmer.close()

        assert not asyncio.all_tasks() - {asyncio.current_task()}
