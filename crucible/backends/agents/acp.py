"""The backend for any Agent Client Protocol (ACP) agent. OpenCode, Gemini and Copilot extend it."""

from crucible.backends.agents.acp_profile import AcpProfile
from crucible.backends.agents.acp_session import AcpSession
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import EnvironmentVariables, LaunchSpec, SubprocessBackend
from crucible.processes import ChildProcess


class AcpBackend(SubprocessBackend):
    title = "The ACP agent"
    unsupported_settings: tuple[str, ...] = ("sandbox.network=false", "options.tools")
    exits_on_stdin_close = False
    profile = AcpProfile()

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        return LaunchSpec([])

    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        await AcpSession(child, attempt, self.profile).run_session()
