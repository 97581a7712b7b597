"""Reports progress for commands other than the chat, as live cards, plain lines or JSON."""

import json
import logging
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from crucible.domain.events import (
    Event,
    Notice,
    OperatorMessage,
    Question,
    QuestionClosed,
    SupervisorDelta,
    SupervisorMessage,
)
from crucible.ui.progress.state import ProgressState
from crucible.ui.render.entries import build_answer_entry, is_redundant_event
from crucible.ui.render.plain_text import format_entry_line, format_event_line
from crucible.utils.redaction import redact_free_text
lazy from crucible.engine.client import EngineClient
lazy from crucible.ui.progress.monitor import open_monitor
lazy from crucible.ui.questions.line_prompts import prompt_for_answers


@asynccontextmanager
async def show_progress(client: EngineClient, *, as_json: bool, quiet: bool) -> AsyncIterator[None]:
    """Report progress on stderr, or as JSON on stdout, while the block runs.

    Supervisor replies are not displayed: the caller prints the result afterwards. An interactive client
    prompts for answers even if `quiet` is set.
    """
    quiet = quiet or not client.config.options.progress
    async with AsyncExitStack() as stack:
        if (
            not as_json
            and not quiet
            and _can_draw_cards()
            and (sys.stdin.isatty() or not client.is_interactive)
        ):
            display_event = await stack.enter_async_context(open_monitor(client))
        else:
            display_event = _PlainProgressPrinter(quiet or as_json).print_event
            if client.is_interactive:
                await stack.enter_async_context(prompt_for_answers(client))

        def handle_event(event: Event) -> None:
            if as_json:
                _print_json(event)
            elif not isinstance(event, OperatorMessage | SupervisorDelta | SupervisorMessage):
                display_event(event)

        stack.enter_context(client.subscribe_to_local_events(handle_event))
        yield


def _can_draw_cards() -> bool:
    if not sys.stderr.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    if any(type(handler) is logging.StreamHandler for handler in logging.root.handlers):
        return False  # Log records also go to stderr, and would corrupt the cards.
    try:  # A background process that changes the terminal's modes gets SIGTTOU.
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:
        return True


def _print_json(event: Event) -> None:
    with suppress(BrokenPipeError):  # The reader exited, as `head` does. The tasks continue.
        print(json.dumps(redact_free_text(event.to_json())), flush=True)


class _PlainProgressPrinter:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._state = ProgressState()

    def print_event(self, event: Event) -> None:
        question = self._state.questions.get(event.id) if isinstance(event, QuestionClosed) else None
        if (
            not self._state.apply_event(event, time.monotonic())
            or is_redundant_event(event)
            or isinstance(event, Question)
        ):
            return
        if self._quiet and not (isinstance(event, Notice) and event.level == "error"):
            return
        if isinstance(event, QuestionClosed):
            line: str | None = format_entry_line(build_answer_entry(event, question), event.task_id)
        else:
            line = format_event_line(event)
        if line:
            with suppress(OSError):  # The pipe or the terminal was closed. The tasks continue.
                print(line, file=sys.stderr, flush=True)
