"""Formats timestamps and durations for display."""

from datetime import datetime


def format_local_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"


def format_iso_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds")


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{int(seconds)}s"
    minutes, remaining_seconds = divmod(int(seconds), 60)
    return f"{minutes}m{remaining_seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
