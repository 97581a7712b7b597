"""Detects that one of Crucible's own tasks started this process, as an MCP server or from a git hook."""

import os
from pathlib import Path

import psutil

from crucible.config.paths import get_worktrees_root

_STATION_VARIABLE = "CRUCIBLE_STATION"


def is_inside_task(directory: Path) -> bool:
    """Check parent processes too, because some CLIs start MCP servers with an almost empty environment."""
    if _STATION_VARIABLE in os.environ or directory.resolve().is_relative_to(get_worktrees_root()):
        return True
    return any(map(_is_station_process, psutil.Process().parents()))


def _is_station_process(process: psutil.Process) -> bool:
    try:
        return _STATION_VARIABLE in process.environ()
    except psutil.Error:  # The process belongs to another user, or has exited.
        return False
