"""The requests that `BackendRunner` accepts and the results that it returns. Both are plain data."""

from dataclasses import field
from pathlib import Path
from typing import Literal, Protocol

from crucible.config.providers import McpServer
from crucible.config.stations import Station
from crucible.domain.events import Activity, Answer
from crucible.domain.usage import Usage
from crucible.utils.frozen import frozen_dataclass

DispatchFailureKind = Literal[
    "not_installed",
    "not_logged_in",
    "unsupported",  # The station has a setting that its backend does not support.
    "rate_limit",
    "no_credit",
    "budget",
    "unpriced",
    "context",
    "max_turns",
    "frozen",  # The idle timeout expired.
    "looping",
    "timeout",
    "resource_limit",
    "crash",
    "unanswered",  # Operator input was required in a non-interactive session.
]


@frozen_dataclass
class DispatchFailure:
    kind: DispatchFailureKind
    cause: str
    remedy: str = ""


@frozen_dataclass
class ExecutionEnvironment:
    """The working directory of a process, and the paths that it must not write."""

    directory: str  # A worktree, or the checkout for an in-place task.
    checkout: str  # The operator's checkout. Read-only unless it equals `directory`.
    protected: tuple[str, ...] = ()  # Read-only even inside `directory`: git's data.
    trusted: bool = False  # Whether agents may load the repository's hooks and settings.
    env: dict[str, str] = field(default_factory=dict)  # Variables that the worktree needs, such as PATH.
    writable: tuple[str, ...] = ()  # Additional writable paths, such as a directory for test reports.
    owns_git_directory: bool = False  # Whether `directory/.git` is disposable, and therefore writable.
    hidden: tuple[str, ...] = ()  # Crucible's data. Unreadable, except for paths with their own rule.
    readable: tuple[str, ...] = ()  # Additional readable paths, such as a hook's directory.
    symlinks: tuple[str, ...] = ()  # These remain, although they are in a hidden directory.
    masked_files: dict[str, str] = field(default_factory=dict)  # The text to show for a path in `checkout`.
    base: str = ""  # The commit whose lock files and package manager config name the project's registries.
    setup_tree: str = ""  # The tree that setup ran on, whose package cache layer applies. "" is the base.
    cache_scope: str = "project"  # The checks with one scope share what its warm-ups download.
    is_cache_warmup: bool = False  # A check on the base that runs only for its downloads.
    allowed_hosts: tuple[str, ...] = ()  # Patterns of hosts to allow besides those in `sandbox.network`.
    rules_directory: str = ""  # In a review, a copy of the base: the only source of agent instructions.

    @property
    def instructions_root(self) -> Path:
        return Path(self.rules_directory or self.checkout).resolve()


@frozen_dataclass
class DispatchRequest:
    name: str  # The station's name.
    station: Station
    environment: ExecutionEnvironment
    brief: str = ""
    log_path: str = ""  # Receives a bounded, redacted, human-readable transcript.
    resume_token: str | None = None  # From an earlier `DispatchResult`.
    follow_up: str = ""  # Replaces `brief` if the session is resumed successfully.
    mcp: dict[str, McpServer] = field(default_factory=dict)
    idle_timeout_seconds: float = 600
    budget_usd: float | None = None  # The remaining budget.


@frozen_dataclass
class DispatchResult:
    backend: str  # The backend that ran last, which may be a fallback.
    text: str = ""  # The final reply. It may be partial after a failure.
    failure: DispatchFailure | None = None
    model: str = ""
    usage: Usage = field(default_factory=Usage)  # For this dispatch only, even if the CLI reports totals.
    resume_token: str | None = None  # Opaque. A later dispatch can pass it to resume this session.
    denied_hosts: tuple[str, ...] = ()


@frozen_dataclass
class ToolPermission:
    """An agent's request for permission to call a tool."""

    tool: str
    detail: str = ""
    command: str | None = None  # Set if the tool is a shell.
    host: str | None = None  # Set if the request is for a connection to this host.


class DispatchCallbacks(Protocol):
    """The operations that a running dispatch needs from its caller."""

    def report_activity(self, activity: Activity) -> None: ...

    def is_budget_exhausted(self) -> bool:
        """Return whether all dispatches together, including concurrent ones, have reached the budget."""

    async def request_permission(self, permission: ToolPermission) -> Answer | None:
        """Return the operator's decision.

        Returns None in a non-interactive session; the dispatch then fails as `unanswered`.
        """

    async def request_manual_step(self, brief: str) -> Answer | None:
        """Ask the operator to perform a `manual` step. Returns None in a non-interactive session."""

    async def receive_note(self) -> str:
        """Wait for the operator's next note. Only backends that can forward it immediately call this."""

    async def get_diff(self) -> str:
        """Return a size-limited diff of the current changes, for the hand-off to a new process."""


@frozen_dataclass
class CommandRequest:
    """A request to run a check, a setup command or a `run` task."""

    command: str  # Passed to `sh -c`.
    environment: ExecutionEnvironment
    log_path: str  # Receives stdout and stderr, merged, bounded and redacted.
    timeout_seconds: float
    env: dict[str, str] = field(default_factory=dict)
    is_setup: bool = False  # Setup alone receives the credentials of package managers.


@frozen_dataclass
class CommandResult:
    exit_code: int | None  # None if the command timed out or exceeded a limit.
    seconds: float
    exceeded_limit: str = ""  # A clause that names the setting.
    denied_hosts: tuple[str, ...] = ()
    contacted_hosts: tuple[str, ...] = ()
    unforwarded_ports: tuple[int, ...] = ()  # The host's listening ports that the settings deny.
