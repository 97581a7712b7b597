"""A commit or push that skipped the git hooks."""

from typing import NamedTuple


class HookBypass(NamedTuple):
    """The field names are the keys of `install hook --status --json`."""

    time: float
    hook: str
    subject: str  # The branch that was committed to, or the ref that was pushed.
    tree: str
    who: str
    reason: str
