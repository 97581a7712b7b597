"""Enforces `limits.jobs`. A task holds a slot while it works, but not at a gate or in the merge queue."""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

from crucible.utils.concurrency import ChangeSignal


class JobSlots:
    """A first-come, first-served semaphore whose limit can change."""

    def __init__(self, get_limit: Callable[[], int]) -> None:
        self._get_limit = get_limit
        self._holders: set[Hashable] = set()
        self._waiters: list[Hashable] = []
        self._changed = ChangeSignal()
        self.listeners: list[Callable[[], None]] = []  # Called when a slot may have become free.

    @property
    def limit(self) -> int:
        return self._get_limit()

    @property
    def has_free_slot(self) -> bool:
        return len(self._holders) + len(self._waiters) < self.limit

    async def acquire(self, holder: Hashable) -> None:
        if holder in self._holders:
            return
        self._waiters.append(holder)
        try:
            await self._changed.wait_until(
                lambda: self._waiters[0] == holder and len(self._holders) < self.limit
            )
            self._holders.add(holder)
        finally:
            self._waiters.remove(holder)
            self._changed.notify()

    def release(self, holder: Hashable) -> None:
        self._holders.discard(holder)
        self.notify_changed()

    def notify_changed(self) -> None:
        self._changed.notify()
        for listener in self.listeners:
            listener()

    @asynccontextmanager
    async def hold_anonymous_slot(self) -> AsyncIterator[None]:
        await self.acquire(holder := object())
        try:
            yield
        finally:
            self.release(holder)
