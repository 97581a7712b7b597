"""Detaches a forked process from the terminal and the shell that started it."""

import os
from contextlib import suppress


def leave_terminal_session() -> None:
    """Start a new session, and close the descriptors above stderr that were inherited from the shell.

    A caller that waits for the end of such a pipe, as sshd does, would otherwise wait for this process.
    """
    os.setsid()
    with suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with suppress(OSError):  # The directory's own descriptor is already closed.
                if descriptor > 2 and os.get_inheritable(descriptor):
                    os.close(descriptor)


def discard_standard_streams() -> None:
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null_descriptor, descriptor)
    if null_descriptor > 2:
        os.close(null_descriptor)
