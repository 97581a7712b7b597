"""The terminal that the UI runs on: this process's own, or that of a client attached to a session server."""

import asyncio
import os
import sys
import termios
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

from prompt_toolkit.application import create_app_session
from prompt_toolkit.data_structures import Size
from prompt_toolkit.input import Input
from prompt_toolkit.output.flush_stdout import flush_stdout

from crucible.ui.terminal.device import LocalInput, TerminalOutput

_current_terminal: ContextVar[Terminal] = ContextVar("current_terminal")


class Terminal(ABC):
    def __init__(self, descriptor: int, environment: Mapping[str, str]) -> None:
        self.descriptor = descriptor
        self.environment = environment  # That of the process that the operator started in this terminal.
        self.is_running_program = False
        self.output = TerminalOutput(self.write_output, self.get_size, environment)

    def get_size(self) -> Size:
        columns = rows = 0
        with suppress(OSError):  # The window was closed.
            columns, rows = os.get_terminal_size(self.descriptor)
        return Size(rows or 24, columns or 80)

    def get_erase_character(self) -> bytes:
        """Return what Backspace sends, according to the terminal's modes."""
        try:
            return bytes(termios.tcgetattr(self.descriptor)[6][termios.VERASE])
        except termios.error:  # The window was closed.
            return b"\x7f"

    @contextmanager
    def activate_terminal(self) -> Iterator[None]:
        """Make this the terminal of `get_terminal` and of new applications, in the current context."""
        with _current_terminal.set(self), create_app_session(self.create_input(), self.output):
            yield

    @abstractmethod
    def create_input(self) -> Input:
        """Return a new key parser. Only the most recently attached one receives input."""

    @abstractmethod
    def write_output(self, text: str) -> None:
        """Write `text`, or discard it if the terminal is closed."""

    @abstractmethod
    async def run_program(self, argv: Sequence[str], cwd: Path | None = None) -> int:
        """Run `argv` in the foreground, and return its exit code. Raises OSError if it cannot start."""


class LocalTerminal(Terminal):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream.fileno(), os.environ)
        self._stream = stream

    def create_input(self) -> Input:
        return LocalInput()

    def write_output(self, text: str) -> None:
        try:
            flush_stdout(self._stream, text)
        except OSError:
            if self._stream.isatty():
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.descriptor)  # The window was closed.

    async def run_program(self, argv: Sequence[str], cwd: Path | None = None) -> int:
        process = await asyncio.create_subprocess_exec(*argv, cwd=cwd)
        try:
            return await process.wait()
        except asyncio.CancelledError:
            process.terminate()
            await process.wait()
            raise


def get_terminal() -> Terminal:
    """Return the active terminal of the current context. The default is this process's own."""
    return _current_terminal.get(None) or LocalTerminal(sys.__stderr__ or sys.stderr)
