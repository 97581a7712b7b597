"""Child process management. No process started here outlives its `async with` block or Crucible."""

from crucible.processes.child import ChildProcess, spawn_process, wrap_with_reaper
from crucible.processes.environment import (
    get_environment_without_keys,
    register_credentials,
    register_inheritable_secret,
)

__all__ = [
    "ChildProcess",
    "get_environment_without_keys",
    "register_credentials",
    "register_inheritable_secret",
    "spawn_process",
    "wrap_with_reaper",
]
