"""Commands and cancellations that overlap, which is possible because every write is asynchronous."""

import asyncio
import threading

import pytest

from crucible.config.task_spec import TaskSpec
from crucible.domain.events import Notice
from crucible.errors import RefusedError
from crucible.utils.concurrency import run_in_thread
from tests.support.scripted_project import FIX, FIXED, create_and_advance_task

SPEC = TaskSpec(goal="Fix add.")


async def test_cancel_wins_over_concurrent_ship(scripted_project):
    async with scripted_project.create_client() as client:
        await create_and_advance_task(client, SPEC)
        _, task = await asyncio.gather(client.ship_task("T-1"), client.cancel_task("T-1"))

    assert (task.canceled, task.status_reason.code) == (True, "canceled")
    assert scripted_project.list_commit_subjects() == ["Start"]


async def test_two_concurrent_ships_deliver_once(scripted_project):
    async with scripted_project.create_client() as client:
        await create_and_advance_task(client, SPEC)
        tasks = await asyncio.gather(client.ship_task("T-1"), client.ship_task("T-1"))

    assert [task.state for task in tasks] == ["shipped", "shipped"]
    assert len(scripted_project.list_commit_subjects()) == 2


async def test_waiver_is_rejected_if_tree_changes_while_it_is_queued(scripted_project):
    scripted_project.script_station("build", FIX, {"write": {"calc.py": f"{FIXED}# unseen\n"}})
    async with scripted_project.create_client() as client:
        await create_and_advance_task(client, SPEC)
        build = asyncio.create_task(client.call_station("build", "Add a comment.", "T-1"), eager_start=True)
        with pytest.raises(RefusedError, match="changed after"):
            await client.skip_step("T-1", "review", "It is trivial.")
        await build

    assert "waiver" not in [item["kind"] for item in scripted_project.list_evidence()]


async def test_canceled_write_returns_its_result_and_starts_no_further_work(store):
    steps, may_commit = [], threading.Event()

    def append_many_events():
        may_commit.wait()
        for _ in range(500):
            store.events.append(Notice("text"))
        return "written"

    async def write_then_push():
        steps.append(await store.write(append_many_events))
        await run_in_thread(steps.append, "pushed")

    with store.feed.subscribe(lambda _: None):
        task = asyncio.create_task(write_then_push(), eager_start=True)
        task.cancel()
        may_commit.set()
        await asyncio.wait([task])

    assert task.cancelled()
    assert steps == ["written"]
