"""The errors that users see: a cause, a remedy and no traceback."""

from crucible.actions import SuggestedAction, format_with_actions


class CrucibleError(Exception):
    """The base class of every expected failure. `str()` renders its actions as shell commands."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "", *, actions: tuple[SuggestedAction, ...] = ()) -> None:
        self.cause = cause
        self.remedy = remedy
        self.actions = actions
        super().__init__(format_with_actions(self.message, actions))

    @property
    def message(self) -> str:
        """The cause and the remedy, without the actions."""
        separator = "" if self.cause.endswith("\n") else " "
        return f"{self.cause}{separator}{self.remedy}".strip()


class UsageError(CrucibleError):
    """An argument from the operator or a model is invalid."""

    exit_code = 2


class ConfigError(UsageError):
    """A config, station or plan file is invalid."""


class UntrustedError(ConfigError):
    """The operation would run a config or a command that the operator has not trusted."""


class RefusedError(CrucibleError):
    """The engine's rules forbid the operation. The cause names the unmet condition."""


class BusyError(CrucibleError):
    """Another process holds the lock on the task or the session."""


class BudgetExhaustedError(CrucibleError):
    """The cost has reached a limit."""


class NoWorkerError(CrucibleError):
    """No live worker can run a step, or the workers' server is unreachable."""


class WorkerLostError(CrucibleError):
    """A worker did not finish a step, which can be run again."""

    MAX_COUNT_PER_STEP = 5  # The step may be what kills the workers.

    may_have_started = True
