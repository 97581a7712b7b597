"""Detects a supervisor that repeats the same tool calls or never ends its turn."""

import json
from collections import deque
from collections.abc import Iterable

from crucible.errors import CrucibleError
from crucible.utils.json import Json

MAX_MODEL_CALLS = 500
_RECENT_REPLY_COUNT = 10
_REPEATS_BEFORE_WARNING = 3
_REPEATS_BEFORE_FAILURE = 5


class LoopDetector:
    """Counts consecutive replies whose tool calls and arguments equal those of a recent reply."""

    def __init__(self) -> None:
        self._recent_signatures: deque[str] = deque(maxlen=_RECENT_REPLY_COUNT)
        self._repeat_count = 0
        self._model_call_count = 0

    @property
    def is_looping(self) -> bool:
        """Whether the tool calls of the last reply must be rejected."""
        return self._repeat_count >= _REPEATS_BEFORE_WARNING

    def record_model_call(self) -> None:
        """Count a model call. Raises CrucibleError if it would exceed `MAX_MODEL_CALLS`."""
        if self._model_call_count == MAX_MODEL_CALLS:
            raise CrucibleError(
                f"The supervisor was stopped after {MAX_MODEL_CALLS} model calls since your last message.",
                "Send a message to continue.",
            )
        self._model_call_count += 1

    def record_reply(self, tool_calls: Iterable[tuple[str | None, Json | None]]) -> None:
        """Record the name and arguments of each call in a reply. Raises CrucibleError if a loop persists."""
        encoded_calls = sorted(json.dumps(call, sort_keys=True) for call in tool_calls)
        if not encoded_calls:
            self._recent_signatures.clear()
        signature = str(encoded_calls)
        self._repeat_count = self._repeat_count + 1 if signature in self._recent_signatures else 0
        self._recent_signatures.append(signature)
        if self._repeat_count >= _REPEATS_BEFORE_FAILURE:
            raise CrucibleError(
                f"The supervisor is in a loop: it repeated its tool calls {self._repeat_count} times.",
                "The turn was stopped. Send different instructions, or select another model.",
            )
