"""The live region at the bottom of the terminal: the input and the rows around it.

Finished output is written above the live region, to the terminal's own scrollback.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

from prompt_toolkit.application import create_app_session, in_terminal
from prompt_toolkit.application.current import set_app
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import Dimension, Layout
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor, TabsProcessor
from prompt_toolkit.styles import BaseStyle, DynamicStyle

from crucible.ui.render.lines import FAINT, LABEL, StyledLine, measure_line
from crucible.ui.terminal.draft import InputDraft
from crucible.ui.terminal.host import Terminal
from crucible.ui.terminal.rendering import (
    FrameCachedBufferControl,
    InlineApplication,
    LiveRegion,
    UnstyledWindow,
)
from crucible.ui.terminal.word_wrap import WordWrapProcessor


class InlineContent:
    """The content of an `InlineTerminal`. This base class displays only the input."""

    def render_above_input(self, width: int, height: int) -> list[StyledLine]:
        return [[]]

    def render_prompt(self) -> StyledLine:
        return [(LABEL, "❯ ")]

    def get_placeholder(self) -> str:
        return ""

    def render_below_input(self, width: int, height: int) -> list[StyledLine]:
        return []


class InlineTerminal:
    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
        self.content = InlineContent()
        self.style: BaseStyle | None = None
        self.draft = InputDraft()
        self.keys = KeyBindings()
        self.display = terminal.output
        self.is_suspended = False
        self.closed = asyncio.Event()
        self._pending_lines: list[StyledLine] = []
        placeholder = AfterInput(lambda: [(FAINT, self.content.get_placeholder())])
        processors = [
            TabsProcessor(4, " ", " "),
            WordWrapProcessor(lambda: measure_line(self.content.render_prompt())),
            ConditionalProcessor(placeholder, Condition(lambda: not self.draft.text)),
        ]
        input_window = UnstyledWindow(
            FrameCachedBufferControl(self.draft.buffer, processors),
            height=lambda: Dimension(min=1, max=max(1, self.display.get_size().rows * 3 // 5)),
            wrap_lines=True,
            get_line_prefix=self._get_line_prefix,
        )
        self._region = LiveRegion(input_window)
        self.app = InlineApplication(
            Layout(self._region),
            style=DynamicStyle(lambda: self.style),
            include_default_pygments_style=False,
            erase_when_done=True,
            terminal_size_polling_interval=None,
            max_render_postpone_time=None,
            before_render=self._compute_layout,
            input=terminal.create_input(),
            output=self.display,
        )
        # Esc is distinguished from an escape sequence only after a timeout, when a screen may have opened.
        self.app.use_key_bindings(ConditionalKeyBindings(self.keys, Condition(lambda: not self.is_suspended)))
        self.app.ttimeoutlen, self.app.timeoutlen = 0.05, 0.05
        self.keys.add(Keys.BracketedPaste)(lambda event: self.draft.paste_text(event.data))
        self.keys.add("c-j")(self._insert_newline)
        self.keys.add("escape", "enter")(self._insert_newline)

    @property
    def width(self) -> int:
        """One column less than the window, because a terminal may treat a full row as a wrapped one."""
        return max(self.display.get_size().columns - 1, 20)

    @asynccontextmanager
    async def run_application(self) -> AsyncIterator[None]:
        """Paint the input, then run the block. The terminal's modes are restored however the block exits."""
        started = asyncio.Event()

        async def run_until_exit() -> None:
            try:
                with suppress(EOFError):  # The terminal was closed.
                    await self.app.run_async(started.set, set_exception_handler=False, handle_sigint=False)
            finally:
                started.set()
                self.close()

        application_task = asyncio.create_task(run_until_exit())
        try:
            await started.wait()
            yield
        finally:
            if self.app.is_running and not self.app.is_done:
                self.app.exit()
            await application_task

    def close(self) -> None:
        """Set `closed`, which tells the caller of `run_application` to exit its block."""
        self.closed.set()

    def write_lines(self, lines: list[StyledLine]) -> None:
        """Append `lines` to the scrollback and redraw the live region, without leaving raw mode."""
        self._pending_lines += lines
        if self.is_suspended:
            return
        if not self._pending_lines:
            self.app.invalidate()
            return
        lines, self._pending_lines = self._pending_lines, []
        self.app.print_above(lines)

    @asynccontextmanager
    async def suspend_rendering(self, *, raw: bool = True) -> AsyncIterator[None]:
        """Release the terminal to a screen or, with `raw=False`, to an external program.

        Scrollback output is buffered until the block exits.
        """
        self.is_suspended = True
        try:
            with set_app(self.app):
                async with in_terminal():
                    # Use a separate input: the pending Esc timeout of this one would consume a screen's Esc.
                    screen_input = self.terminal.create_input()
                    with (
                        create_app_session(screen_input, self.display),
                        screen_input.raw_mode() if raw else nullcontext(),
                    ):
                        yield
        finally:
            self.is_suspended = False
            self.write_lines([])

    def _compute_layout(self, _: object) -> None:
        """Keep the live region shorter than the window, because a row that scrolls off cannot be erased."""
        columns, rows = self.display.get_size().columns, self.display.get_size().rows - 1
        region = self._region
        region.input_height = region.input_window.preferred_height(columns, rows).preferred
        rows -= region.input_height
        region.lines_below = self.content.render_below_input(self.width, rows)[: max(rows, 0)]
        rows -= len(region.lines_below)
        region.lines_above = self.content.render_above_input(self.width, rows)[-rows:] if rows > 0 else []

    def _get_line_prefix(self, line_number: int, wrap_count: int) -> Any:
        prompt = self.content.render_prompt()
        return [("", " " * measure_line(prompt))] if line_number or wrap_count else prompt

    def _insert_newline(self, _: KeyPressEvent) -> None:
        self.draft.buffer.insert_text("\n")
