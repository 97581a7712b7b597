import asyncio
from contextlib import closing

import pytest

from crucible.domain.events import Notice
from crucible.store import Store


async def test_listener_receives_only_committed_events(store):
    def append_then_fail():
        store.events.append(Notice("rolled back"))
        raise KeyError

    entries = []
    with store.feed.subscribe(entries.append):
        with pytest.raises(KeyError):
            await store.write(append_then_fail)
        await store.write(store.events.append, Notice("committed"))

    assert [(entry.event.text, entry.is_local) for entry in entries] == [("committed", True)]


async def test_listener_receives_events_from_another_connection(environment, store):
    entries = asyncio.Queue()
    with store.feed.subscribe(entries.put_nowait), closing(Store(environment.load_project())) as other_store:
        await other_store.write(other_store.events.append, Notice("remote"), "session-1")
        entry = await entries.get()

    assert (entry.event.text, entry.session_id, entry.is_local) == ("remote", "session-1", False)


async def test_listener_receives_events_after_latest_session_is_deleted(store):
    """The deletion removes the newest rows, whose sequence numbers the listener has already passed."""
    entries = []
    with store.feed.subscribe(entries.append):
        await store.write(store.sessions.add, "session-1", "Title", "mock/model")
        await store.write(store.events.append, Notice("before"), "session-1")
        await store.write(store.sessions.delete, "session-1")
        await store.write(store.events.append, Notice("after"))

    assert [entry.event.text for entry in entries] == ["before", "after"]


async def test_write_on_event_loop_thread_is_rejected(store):
    with pytest.raises(RuntimeError, match="event loop"):
        store.events.append(Notice("blocking"))
