"""The entry point of this package: run dispatches and shell commands."""

import asyncio
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from crucible.backends.agents import AGENT_CLI_NAMES, load_backend
from crucible.backends.attempt_config import AttemptConfig, expand_server_variables, expand_station_variables
from crucible.backends.base import SubprocessBackend
from crucible.backends.bounded_log import HeadTailBuffer, open_log
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.launcher import ProcessLauncher
from crucible.backends.progress_reporter import ProgressReporter
from crucible.backends.requests import (
    CommandRequest,
    CommandResult,
    DispatchCallbacks,
    DispatchRequest,
    DispatchResult,
)
from crucible.backends.resume_token import parse_resume_token
from crucible.backends.retry import RetryingDispatch
from crucible.backends.sandbox.probe import SandboxProbeResult
from crucible.backends.settings import BackendSettings
from crucible.config.schema import Config
from crucible.config.stations import Station
from crucible.errors import CrucibleError
from crucible.processes import ChildProcess
from crucible.processes.resource_limits import ResourceLimitError, enforce_resource_limits
from crucible.utils.concurrency import run_until_first_completes
from crucible.utils.redaction import sanitize_output
lazy from crucible.analysis.check_log.parser import SANDBOX_NOTICE_PREFIX

_MAX_DIAGNOSED_CHARACTERS = 500_000
_BACKENDS_REQUIRING_COMMAND = {"command", "acp"}
_INSTALL_INSTRUCTIONS = """Install one and log in:
  npm install -g @anthropic-ai/claude-code    then: claude auth login
  npm install -g @openai/codex                then: codex login
OpenCode, Gemini CLI and Copilot CLI also work. To try Crucible without an agent, run: crucible demo"""


def resolve_backend(station: Station) -> str:
    """Return `station.backend`, or infer it from `station.command` or the installed agent CLIs."""
    if station.backend:
        return station.backend
    if station.command and not _BACKENDS_REQUIRING_COMMAND & set(station.fallback):
        program = Path(station.command[0]).name
        return program if program in AGENT_CLI_NAMES else "command"
    if installed_name := next(filter(shutil.which, AGENT_CLI_NAMES), None):
        return installed_name
    raise CrucibleError("No agent CLI is installed, and stations require one.", _INSTALL_INSTRUCTIONS)


class BackendRunner:
    """Runs dispatches and commands on this machine.

    Only the `model` backend uses `local_config`. That backend always runs on the operator's machine.
    """

    def __init__(self, settings: BackendSettings, local_config: Config | None = None) -> None:
        self._settings = settings
        self._local_config = local_config
        self._launcher = ProcessLauncher(settings)
        self._prewarm_directories: dict[asyncio.Task[None], str] = {}  # By pending prewarm task.

    async def probe_sandbox(self) -> SandboxProbeResult:
        return await self._launcher.probe_sandbox()

    async def can_mount(self) -> bool:
        sandbox = (await self.probe_sandbox()).sandbox
        return sandbox is not None and sandbox.can_mount

    async def is_sandboxed(self) -> bool:
        return (await self.probe_sandbox()).sandbox is not None

    async def run_dispatch(self, request: DispatchRequest, callbacks: DispatchCallbacks) -> DispatchResult:
        """Run a station. Agent failures are returned in the result; config errors raise `CrucibleError`."""
        await self._wait_for_prewarm_tasks(request.environment.directory)
        backend_configs = await self._build_backend_configs(request)
        with open_log(request.log_path) as log:
            reporter = ProgressReporter(callbacks, log)
            result = await RetryingDispatch(request, self._launcher, reporter).run_attempts(backend_configs)
            if request.budget_usd is not None and result.usage.input and result.usage.cost is None:
                model = result.model or "(unknown)"
                reporter.report_notice(
                    f"The budget excludes this dispatch: model {model} has no known price."
                )
            if result.failure:
                log.write(f"\n[failed] {result.failure.cause}\n")
        return result

    async def run_command(self, request: CommandRequest) -> CommandResult:
        exit_code: int | None = None

        async def wait_for_exit(child: ChildProcess) -> None:
            nonlocal exit_code
            child.close_stdin()
            async for chunk in child.read_text():
                log.write(chunk)
                output.feed(chunk)
            exit_code = await child.wait()

        command = await self._launcher.prepare_command(request)
        output = HeadTailBuffer(0, _MAX_DIAGNOSED_CHARACTERS)
        start_time, exceeded_limit = time.monotonic(), ""
        with open_log(request.log_path) as log:
            async with command.spawn_process() as process:
                try:
                    async with asyncio.timeout(request.timeout_seconds):
                        await run_until_first_completes(
                            wait_for_exit(process.child),
                            enforce_resource_limits(process.child.pid, self._settings.limits),
                        )
                except ResourceLimitError as error:
                    exceeded_limit = str(error)
                    log.write(f"\n[sandbox] The command was {exceeded_limit}.\n")
                except TimeoutError:
                    pass
            if exit_code != 0:
                denials = await asyncio.to_thread(
                    command.describe_denials, sanitize_output(output.get_tail())
                )
                log.write("".join(f"\n{SANDBOX_NOTICE_PREFIX}{denial}\n" for denial in denials))
        result = CommandResult(exit_code, time.monotonic() - start_time, exceeded_limit)
        if egress := process.egress:
            return replace(
                result,
                denied_hosts=tuple(egress.denied_hosts),
                contacted_hosts=tuple(egress.contacted_hosts),
                unforwarded_ports=egress.list_unforwarded_ports() if exit_code != 0 else (),
            )
        return result

    def prewarm(self, request: DispatchRequest) -> None:
        """Start the agent for an expected dispatch in the background, if it can idle without using tokens."""
        task = asyncio.create_task(self._prewarm_agent(request))
        self._prewarm_directories[task] = request.environment.directory
        task.add_done_callback(self._prewarm_directories.pop)

    async def release(self, directory: str) -> None:
        """Stop the prewarmed agents in `directory`, and wait for those that are exiting."""
        await self._wait_for_prewarm_tasks(directory)
        await self._launcher.stop_idle_agents(directory)

    async def close(self) -> None:
        await self._wait_for_prewarm_tasks(None)
        await self._launcher.close()

    async def _prewarm_agent(self, request: DispatchRequest) -> None:
        with suppress(CrucibleError, AttemptError, OSError):  # The dispatch reports the same error later.
            backend_name, config = (await self._build_backend_configs(request))[0]
            if isinstance(backend := load_backend(backend_name), SubprocessBackend):
                token = parse_resume_token(request.resume_token, backend_name, config.environment.directory)
                await self._launcher.prewarm_agent(backend, config.apply_resume_token(token))

    async def _wait_for_prewarm_tasks(self, directory: str | None) -> None:
        """Wait for the prewarm tasks in `directory`, or for all of them if `directory` is None."""
        if tasks := [task for task, path in self._prewarm_directories.items() if directory in (None, path)]:
            await asyncio.wait(tasks)

    async def _build_backend_configs(self, request: DispatchRequest) -> list[tuple[str, AttemptConfig]]:
        """Return the name and the config of the primary backend, then of each fallback."""
        primary_name = resolve_backend(request.station)
        backend_names = list(dict.fromkeys([primary_name, *request.station.fallback]))
        station, servers = await asyncio.to_thread(  # Expanding `$(command)` blocks.
            lambda: (
                expand_station_variables(request.name, request.station),
                expand_server_variables(request.mcp),
            )
        )
        is_sandboxed = await self.is_sandboxed()
        names_using_command = _BACKENDS_REQUIRING_COMMAND & set(backend_names) or {primary_name}
        backend_configs = []
        for name in backend_names:
            overrides: dict[str, object] = {} if name in names_using_command else {"command": ()}
            if name != primary_name:  # The values of `model` and `effort` are specific to one backend.
                overrides |= {"model": None, "options": station.options.model_copy(update={"effort": None})}
            config = AttemptConfig(
                request.name,
                station.model_copy(update=overrides),
                request.environment,
                self._settings,
                is_sandboxed,
                servers,
                budget_usd=request.budget_usd,
                local_config=self._local_config,
            )
            backend_configs.append((name, config))
        return backend_configs
