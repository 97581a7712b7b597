"""Detect an agent that is idle or that repeats the same tool calls."""

import asyncio
import os
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

lazy import psutil

from crucible.processes import ChildProcess

_MIN_ACTIVE_CPU_FRACTION = 0.05  # Of one core. The timers of an idle agent use less.
_MAX_POLL_INTERVAL_SECONDS = 15
_LOOP_REPEAT_COUNT = 10
_MAX_CYCLE_LENGTH = 4
_POLLING_CALL_PATTERN = re.compile(r"\bsleep\b|^(TaskOutput|BashOutput|Monitor|write_stdin|read_bash|wait)\b")


class RepeatedCallDetector:
    """Detects a cycle of tool calls that repeats `_LOOP_REPEAT_COUNT` times with identical results."""

    def __init__(self) -> None:
        self._call_hashes: deque[int] = deque(maxlen=_LOOP_REPEAT_COUNT * _MAX_CYCLE_LENGTH)

    def record_call(self, call: str, result: str) -> None:
        if _POLLING_CALL_PATTERN.search(call[:500]):  # Polling is legitimate, and the timeout bounds it.
            self._call_hashes.clear()
        else:
            self._call_hashes.append(hash((call, result)))

    def is_looping(self) -> bool:
        hashes = list(self._call_hashes)
        return bool(hashes) and any(
            hashes[-length * _LOOP_REPEAT_COUNT :] == hashes[-length:] * _LOOP_REPEAT_COUNT
            for length in range(1, _MAX_CYCLE_LENGTH + 1)
        )


async def wait_until_idle(
    child: ChildProcess,
    timeout_seconds: float,
    *,
    watched_directory: str | None,
    is_cpu_use_expected: Callable[[], bool],
    is_paused: Callable[[], bool],
) -> None:
    """Return when `child` has had no activity for `timeout_seconds`.

    Activity is output, CPU use while `is_cpu_use_expected()`, or a file change in `watched_directory`.
    The timer resets while `is_paused()`.
    """
    interval_seconds = min(timeout_seconds / 4, _MAX_POLL_INTERVAL_SECONDS)
    loop = asyncio.get_running_loop()  # Its clock excludes system sleep, unlike a file's timestamp.
    last_activity_time, byte_count, cpu_seconds = loop.time(), 0, 0.0
    clock_offset = time.time() - last_activity_time
    while True:
        await asyncio.sleep(interval_seconds)
        previous_byte_count, byte_count = byte_count, child.bytes_received
        previous_cpu_seconds, cpu_seconds = cpu_seconds, _get_tree_cpu_seconds(child.pid)
        has_used_cpu = cpu_seconds - previous_cpu_seconds > _MIN_ACTIVE_CPU_FRACTION * interval_seconds
        now = loop.time()
        if is_paused() or byte_count != previous_byte_count or (is_cpu_use_expected() and has_used_cpu):
            last_activity_time, clock_offset = now, time.time() - now
        elif now - last_activity_time >= timeout_seconds:
            if watched_directory:
                latest_ctime = await asyncio.to_thread(_get_latest_ctime, watched_directory)
                last_activity_time = min(latest_ctime - clock_offset, now)
                clock_offset = time.time() - loop.time()
            if now - last_activity_time >= timeout_seconds and child.bytes_received == byte_count:
                return


def _get_tree_cpu_seconds(root_pid: int) -> float:
    total_seconds = 0.0
    with suppress(psutil.Error):
        root = psutil.Process(root_pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total_seconds += sum(process.cpu_times()[:4])  # Includes the CPU time of reaped children.
    return total_seconds


def _get_latest_ctime(root_directory: str) -> float:
    latest_ctime = 0.0
    for directory, subdirectory_names, file_names in os.walk(root_directory):
        subdirectory_names[:] = [name for name in subdirectory_names if name not in (".git", ".crucible")]
        for name in (".", *file_names):
            with suppress(OSError):
                latest_ctime = max(latest_ctime, os.lstat(f"{directory}/{name}").st_ctime)
    return latest_ctime
