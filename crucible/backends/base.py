"""The base classes of all backends. A subprocess backend only builds argv and parses events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path

from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.config.stations import AgentTool, Station
from crucible.processes import ChildProcess
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.json import Json, parse_jsonc

type EnvironmentVariables = Mapping[str, str]
type ToolTable = Mapping[str, tuple[AgentTool, ...]]  # What each of a CLI's own tools is equivalent to.


@frozen_dataclass
class BillingAccount:
    """The account that is billed for a CLI's model calls."""

    payer: str
    key_variables: tuple[str, ...] = ()  # Normally withheld variables that the CLI must receive.
    credential_paths: tuple[Path, ...] = ()  # Normally hidden paths that it must read.


@frozen_dataclass
class LaunchSpec:
    arguments: list[str]  # Without the program name.
    env: dict[str, str] = field(default_factory=dict)
    can_prewarm: bool = False  # Whether the process may start before the worktree has its final content.
    stdin: str | None = None  # Passed as a file, so that it is not truncated if Crucible exits.


class Backend:
    title: str
    unsupported_settings: tuple[str, ...] = ()
    login_hint = "Check the backend's credentials."


class InProcessBackend(Backend, ABC):
    """A backend that starts no child process."""

    @abstractmethod
    async def run_attempt(self, attempt: DispatchAttempt) -> None:
        """Record the reply in `attempt`, or raise `AttemptError`."""


class SubprocessBackend(Backend, ABC):
    program = ""  # Empty if the station's `command` supplies the program.
    install_hint = "Check the station's `command`."
    exits_on_stdin_close = True
    calls_model = True  # If true, the process needs network access even when its commands have none.

    def find_account(self, station: Station, env: EnvironmentVariables) -> BillingAccount | None:
        """Return the billed account, or None if there is no login or key. The CLI is started either way."""
        return BillingAccount("its own settings")

    def get_login_path(self, env: EnvironmentVariables) -> Path | None:
        """Return the file in which the CLI saves a refreshed token."""
        return None

    def list_readable_paths(self, env: EnvironmentVariables) -> list[Path]:
        """Return the CLI's settings outside its state directories."""
        return []

    def get_state_directories(self, env: EnvironmentVariables) -> list[StateDirectory]:
        return []

    @abstractmethod
    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec: ...

    @abstractmethod
    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        """Run the agent to completion and record its reply in `attempt`, or raise `AttemptError`."""


def find_api_key_account(env: EnvironmentVariables, *variable_names: str) -> BillingAccount | None:
    defined_names = tuple(name for name in variable_names if env.get(name))
    return BillingAccount(f"the API key in {defined_names[0]}", defined_names) if defined_names else None


def get_directory_from_env(env: EnvironmentVariables, variable_name: str, default_subpath: str) -> Path:
    """Return the directory in `variable_name`, or `default_subpath` under HOME if it is unset."""
    return Path(env.get(variable_name) or Path(env.get("HOME") or Path.home(), default_subpath))


def list_settings_paths(env: EnvironmentVariables, variable_prefix: str) -> list[Path]:
    """Return the shared skills, macOS's keychain, and the paths in variables with `variable_prefix`."""
    values = [
        value
        for name, value in env.items()
        if name.startswith(variable_prefix) and not name.endswith("_HOME") and value.startswith("/")
    ]
    return [Path.home() / ".agents", Path.home() / "Library/Keychains", *map(Path, values)]


def read_settings_file(path: Path) -> Json:
    """Read a CLI's JSONC settings. Returns `{}` if the file is unreadable or invalid."""
    try:
        return parse_settings(path.read_text("utf-8-sig"))
    except OSError, UnicodeError:
        return {}


def parse_settings(text: str) -> Json:
    """Parse a CLI's JSONC settings. Returns `{}` if `text` is invalid."""
    try:
        return parse_jsonc(text)
    except ValueError, RecursionError:
        return {}


def list_denied_tools(station: Station, tools_by_name: ToolTable) -> list[str]:
    """Return the names of a CLI's tools that `station.options.tools` excludes."""
    return [name for name, tools in tools_by_name.items() if not station.allows_any_tool(*tools)]


def format_flags(values: Mapping[str, object]) -> list[str]:
    """Format each non-None value as `--name=value`, so that a leading dash is not parsed as a flag."""
    return [f"--{name}={value}" for name, value in values.items() if value is not None]
