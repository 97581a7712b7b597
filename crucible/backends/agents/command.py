"""The `command` backend: any program that reads the brief from stdin and writes its reply to stdout."""

from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import EnvironmentVariables, LaunchSpec, SubprocessBackend
from crucible.backends.failure_classifier import classify_exit
from crucible.processes import ChildProcess


class CommandBackend(SubprocessBackend):
    title = "The command"
    unsupported_settings = ("mcp", "options.tools")
    calls_model = False

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        station = config.station
        settings = {
            "CRUCIBLE_MODE": station.mode,
            "CRUCIBLE_MODEL": station.model,
            "CRUCIBLE_EFFORT": station.options.effort,
            "CRUCIBLE_MAX_TURNS": station.options.max_turns,
        }
        variables = {name: str(value) for name, value in settings.items() if value}
        return LaunchSpec([], variables, stdin=config.brief)

    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        async for chunk in child.read_text():
            attempt.record_text(chunk)
        if exit_code := await child.wait():
            raise classify_exit(exit_code, child.stderr_tail.strip() or attempt.reply[-2000:])
