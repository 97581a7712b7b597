"""The event loop of the processes that run tasks: its clock, and the signals that stop it."""

import asyncio
import signal
import time
from collections.abc import Callable

_HEARTBEAT_SECONDS = 0.5
_MIN_SUSPENSION_SECONDS = 1.5


class SuspensionAwareLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock excludes the time for which the process was suspended.

    No timeout therefore expires during system sleep, a pause of the virtual machine or SIGSTOP. The
    monotonic clock excludes only the first of these, and not on every platform.
    """

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._suspended_seconds = 0.0
        super().__init__()
        self._schedule_heartbeat()

    def time(self) -> float:
        reading = time.monotonic()
        gap_seconds, self._last_reading = reading - self._last_reading, reading
        if gap_seconds > _MIN_SUSPENSION_SECONDS:
            self._suspended_seconds += gap_seconds - _HEARTBEAT_SECONDS
        return reading - self._suspended_seconds

    def _schedule_heartbeat(self) -> None:
        """Make an idle loop read its clock, so that a longer gap can only be a suspension."""
        self.call_later(_HEARTBEAT_SECONDS, self._schedule_heartbeat)


def handle_exit_signals(handler: Callable[[], object]) -> None:
    """Call `handler` on SIGINT, SIGTERM and SIGHUP. An ignored SIGHUP, as under `nohup`, stays ignored."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signal_number, handler)
