"""Orders a session's database writes without blocking the code that requests them."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable

log = logging.getLogger(__name__)


class WriteQueue:
    """Runs writes one at a time, in submission order.

    A submitted write completes even if its caller is cancelled, so an interrupted turn cannot leave the
    in-memory history different from the stored one.
    """

    def __init__(self) -> None:
        self._pending_writes: deque[Awaitable[object]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    @property
    def is_empty(self) -> bool:
        return self._worker is None

    def submit_write(self, write: Awaitable[object]) -> None:
        """Queue `write` and return immediately. If the write fails, the next `flush` raises its error."""
        self._pending_writes.append(write)
        self._worker = self._worker or asyncio.create_task(self._run_writes())

    async def run_write(self, write: Awaitable[object]) -> None:
        self.submit_write(write)
        await self.flush()

    async def wait_until_empty(self) -> None:
        while self._worker:
            await asyncio.wait([self._worker])

    async def flush(self) -> None:
        """Wait until the queue is empty, then raise the first write error since the previous flush."""
        await self.wait_until_empty()
        error, self._error = self._error, None
        if error:
            raise error

    async def _run_writes(self) -> None:
        try:
            while self._pending_writes:
                try:
                    await self._pending_writes.popleft()
                except Exception as error:
                    log.exception("A session write failed")
                    self._error = self._error or error
        finally:
            self._worker = None
