"""Selects the operator's messages that the brief of a new task quotes as its request."""

import re
import uuid
from collections.abc import Sequence

from crucible.domain.task import OPEN_STATES, Task
from crucible.utils.text import truncate_middle

_MAX_MESSAGE_COUNT = 4
_MAX_CHARACTERS = 20_000


class OperatorRequest:
    """The latest message, after the earlier ones that cannot be about another task."""

    def __init__(self) -> None:
        self.id = ""
        self._messages: list[str] = []
        self._task_count = 0
        self._may_concern_other_task = False

    @property
    def text(self) -> str:
        return truncate_middle("\n\n".join(self._messages[-_MAX_MESSAGE_COUNT:]), _MAX_CHARACTERS)

    def add_message(self, text: str, session_tasks: Sequence[Task]) -> None:
        if not self._messages or self._may_concern_other_task or len(session_tasks) != self._task_count:
            self.id, self._messages = uuid.uuid4().hex, []
        self._messages.append(text)
        self._task_count = len(session_tasks)
        words = set(re.findall(r"[\w-]+", text.lower()))
        self._may_concern_other_task = any(
            task.state in OPEN_STATES or task.id.lower() in words for task in session_tasks
        )
