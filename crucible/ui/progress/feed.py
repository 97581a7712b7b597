"""Converts events to scrollback lines, in order and exactly once."""

from collections import deque

from crucible.domain.events import (
    Event,
    OperatorMessage,
    Question,
    QuestionClosed,
    SupervisorDelta,
    SupervisorMessage,
    TaskChanged,
    ToolUsed,
    TurnChanged,
)
from crucible.ui.progress.passed_checks import PassedCheckBuffer
from crucible.ui.progress.state import ProgressState
from crucible.ui.render.entries import build_answer_entry
from crucible.ui.render.lines import LineRenderer, StyledLine
from crucible.ui.render.markdown_stream import MarkdownStream
from crucible.ui.render.scrollback import render_entry, render_event
from crucible.utils.redaction import redact

_REPLY_CHUNK_CHARACTERS = 2000  # The maximum rendered per frame, so that key presses are not delayed.


class ScrollbackQueue:
    def __init__(self, state: ProgressState | None = None, *, is_interactive: bool = True) -> None:
        self._is_interactive = is_interactive
        self.state = state or ProgressState()
        # Each item is reply text, a (kind, renderer) block, or None for the end of a reply.
        self._queue: deque[str | tuple[str, LineRenderer] | None] = deque()
        self._deferred_blocks: list[tuple[str, LineRenderer]] = []
        self._reply_deltas: list[str] = []  # The text of the reply that is still streaming.
        self._stream = MarkdownStream()
        self._last_kind = ""
        self._passed_checks = PassedCheckBuffer()

    @property
    def has_pending_output(self) -> bool:
        return bool(self._queue)

    def handle_event(self, event: Event, now: float) -> None:
        """Apply `event` to the state, and queue its output if it has any."""
        question = self.state.questions.get(event.id) if isinstance(event, QuestionClosed) else None
        is_new = self.state.apply_event(event, now)
        if self._passed_checks.try_add(event, len(self.state.running_task_ids)):
            return
        if summary := self._passed_checks.pop_summary_before(event):
            self.append_event(summary)
        match event:
            case SupervisorDelta(thinking=False) if event.text:
                self._reply_deltas.append(event.text)
                self._append_reply_text(event.text)
            case QuestionClosed() if is_new:
                self.append_block(
                    lambda width: render_entry(build_answer_entry(event, question), event.task_id, width)
                )
            case Question():
                pass
            case TaskChanged(state="waiting") if event.at and self._is_interactive:
                pass  # The task is at a gate, which the dialog displays.
            case _ if is_new:
                self.append_event(event)

    def append_event(self, event: Event) -> None:
        """Queue the output of `event` without changing the state, as when a session is replayed."""
        match event:
            case SupervisorMessage():
                streamed_text, full_text = redact("".join(self._reply_deltas)).strip(), event.text.strip()
                if full_text.startswith(streamed_text):
                    self._append_reply_text(full_text[len(streamed_text) :])
                elif not streamed_text.endswith(full_text):
                    self.flush_reply()
                    self._append_reply_text(full_text)
                self.flush_reply()
            case OperatorMessage():
                self._queue.append(("operator", lambda width: render_event(event, width)))
            case _:
                if isinstance(event, TurnChanged):
                    self.flush_reply()
                self.append_block(
                    lambda width: render_event(event, width),
                    "tool" if isinstance(event, ToolUsed) else "entry",
                )

    def append_block(self, render: LineRenderer, kind: str = "entry") -> None:
        """Queue a block, deferred until a streaming reply ends. A blank line separates different kinds."""
        (self._deferred_blocks if self._reply_deltas else self._queue).append((kind, render))

    def pop_lines(self, width: int) -> list[StyledLine]:
        """Remove and return the next scrollback lines. `has_pending_output` tells whether more remain."""
        lines: list[StyledLine] = []
        remaining_characters = _REPLY_CHUNK_CHARACTERS
        while self._queue and remaining_characters > 0:
            item = self._queue.popleft()
            if isinstance(item, str):
                self._stream.append_text(item)
                remaining_characters -= len(item)
                continue
            lines += self._add_separator("reply", self._stream.pop_lines(width, final=item is None))
            if item is None:
                self._stream = MarkdownStream()
                self._last_kind = self._last_kind.replace("reply", "ended")
            else:
                lines += self._add_separator(item[0], item[1](width))
        return lines + self._add_separator("reply", self._stream.pop_lines(width))

    def render_tail(self, width: int) -> list[StyledLine]:
        """Render the part of the current reply that is not in the scrollback yet."""
        lines = [] if self.has_pending_output else self._stream.render_tail(width)
        return [[], *lines] if lines and lines[0] and self._last_kind not in ("", "reply") else lines

    def _append_reply_text(self, text: str) -> None:
        self._queue += (
            text[start : start + _REPLY_CHUNK_CHARACTERS]
            for start in range(0, len(text), _REPLY_CHUNK_CHARACTERS)
        )

    def flush_reply(self) -> None:
        self._queue += [None, *self._deferred_blocks]
        self._reply_deltas, self._deferred_blocks = [], []

    def _add_separator(self, kind: str, lines: list[StyledLine]) -> list[StyledLine]:
        if not lines:
            return []
        previous_kind, self._last_kind = self._last_kind, kind
        is_same_group = previous_kind in ("", kind) and not (
            previous_kind == kind and kind in ("operator", "block")
        )
        return lines if is_same_group or not lines[0] else [[], *lines]
