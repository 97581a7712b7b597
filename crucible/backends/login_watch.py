"""Detect that another process refreshed a CLI's login, which invalidates the token of a running attempt."""

import asyncio
import os
from contextlib import suppress

from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import Backend, SubprocessBackend

_SAVE_TIMEOUT_SECONDS = 3  # The process that won a concurrent refresh may not have saved its token yet.
_POLL_INTERVAL_SECONDS = 0.05


class LoginWatch:
    """Compares the login file with its content at the time of construction."""

    def __init__(self, backend: Backend, config: AttemptConfig) -> None:
        env = {**os.environ, **config.station.env}
        self._path = backend.get_login_path(env) if isinstance(backend, SubprocessBackend) else None
        self._initial_content = self._read_content()

    async def wait_for_change(self) -> bool:
        """Return whether a login existed and has changed."""
        if self._initial_content:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SAVE_TIMEOUT_SECONDS):
                    while self._read_content() == self._initial_content:
                        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        return self._read_content() != self._initial_content

    def _read_content(self) -> bytes:
        with suppress(OSError):
            return self._path.read_bytes() if self._path else b""
        return b""
