"""Spawn agents and commands with their environment variables and sandbox, and prewarm agents."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from crucible.backends.agent_endpoints import find_agent_endpoints
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import LaunchSpec, SubprocessBackend
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.repository_trust import build_push_guard_env
from crucible.backends.requests import CommandRequest, ExecutionEnvironment
from crucible.backends.sandbox.confined_process import ConfinedProcess
from crucible.backends.sandbox.isolation import IsolatedProcess
from crucible.backends.sandbox.network.rules import AgentEndpoints, build_network_rules
from crucible.backends.sandbox.overlay_support import find_overlay_method
from crucible.backends.sandbox.policy import ProcessNeeds, build_sandbox_policy
from crucible.backends.sandbox.probe import SandboxProbeResult, probe_sandbox
from crucible.backends.sandbox.station_git import StationGitDirectory, find_station_git_directory
from crucible.backends.sandbox.variables import list_removed_variables, select_inherited_variables
from crucible.backends.settings import BackendSettings
from crucible.config.paths import expand_home
from crucible.processes import ChildProcess, register_inheritable_secret
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.redaction import register_secret

_EXIT_TIMEOUT_SECONDS = 3
type _AgentKey = tuple[str, str]  # A directory and a station's name.


@frozen_dataclass
class _AgentLaunch:
    """An agent process before it is confined."""

    argv: list[str]
    env: dict[str, str]
    spec: LaunchSpec
    credential_paths: Sequence[Path]


@frozen_dataclass
class _ProcessSpec:
    """Everything that determines an agent process. A prewarmed process is reused only for an equal spec."""

    command: ConfinedProcess
    directory_inode: int  # Detects a working directory that was replaced.
    station_git: StationGitDirectory | None


@frozen_dataclass
class _PrewarmedProcess:
    spec: _ProcessSpec
    process: IsolatedProcess
    stack: AsyncExitStack


class ProcessLauncher:
    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._probe_task: asyncio.Task[SandboxProbeResult] | None = None
        self._prewarmed: dict[_AgentKey, _PrewarmedProcess] = {}
        self._exit_tasks: dict[asyncio.Task[None], _AgentKey] = {}

    async def probe_sandbox(self) -> SandboxProbeResult:
        """Probe the sandbox once, and return the cached result afterwards."""
        self._probe_task = self._probe_task or asyncio.create_task(probe_sandbox(self._settings.sandbox))
        return await asyncio.shield(self._probe_task)

    async def prepare_command(self, request: CommandRequest) -> ConfinedProcess:
        env = select_inherited_variables(self._settings, is_setup=request.is_setup)
        for name in list_removed_variables(env):
            if os.environ[name] in request.env.values():  # The command receives it and may print it.
                register_inheritable_secret(os.environ[name])
        needs = ProcessNeeds(
            "setup" if request.is_setup else "check",
            has_network=self._settings.sandbox.has_network,
            command_words=[request.command, *request.env.values()],
        )
        argv, env = ["/bin/sh", "-c", request.command], env | request.environment.env | request.env
        process = await self._confine_process(argv, request.environment, env, request.env, needs)
        return replace(process, merge_stderr=True)

    @asynccontextmanager
    async def spawn_agent(
        self, backend: SubprocessBackend, config: AttemptConfig
    ) -> AsyncIterator[tuple[IsolatedProcess, dict[str, str]]]:
        """Yield the agent process and its environment variables, reusing a matching prewarmed process."""
        key = (config.environment.directory, config.station_name)
        await self._wait_for_exits(key.__eq__)  # It may resume the session that the last one is saving.
        spec = await self._build_process_spec(backend, config, self._build_launch(backend, config))
        if spec.station_git:
            spec.station_git.remove_stale_locks()
        async with AsyncExitStack() as stack:
            prewarmed = self._prewarmed.pop(key, None)
            if prewarmed:
                stack.push_async_exit(prewarmed.stack)
            if prewarmed and prewarmed.spec == spec and prewarmed.process.child.is_running:
                process = prewarmed.process
                if process.egress and spec.command.network:
                    process.egress.adopt_rules(spec.command.network)
            else:
                await stack.aclose()
                process = await stack.enter_async_context(spec.command.spawn_process())
            try:
                yield process, spec.command.env
            except AttemptError as error:
                if error.kind in ("crash", "not_logged_in") and not error.remedy:
                    error.remedy = " ".join(spec.command.describe_denials(error.detail))
                raise
            if backend.exits_on_stdin_close:
                stack.push_async_callback(_request_exit, process.child)
            # It cannot change its directory, so the next step need not wait for it to exit.
            if config.is_plan_mode and config.is_sandboxed and process.child.is_running:
                exit_task = asyncio.create_task(stack.pop_all().aclose())
                self._exit_tasks[exit_task] = key
                exit_task.add_done_callback(self._exit_tasks.pop)

    async def prewarm_agent(self, backend: SubprocessBackend, config: AttemptConfig) -> None:
        """Start the station's process unless one is waiting. `spawn_agent` replaces an outdated one."""
        key = (config.environment.directory, config.station_name)
        if key in self._prewarmed and self._prewarmed[key].process.child.is_running:
            return
        if not (launch := self._build_launch(backend, config)).spec.can_prewarm:
            return
        await self._wait_for_exits(key.__eq__)
        spec, stack = await self._build_process_spec(backend, config, launch), AsyncExitStack()
        process = await stack.enter_async_context(spec.command.spawn_process())
        stale, self._prewarmed[key] = self._prewarmed.get(key), _PrewarmedProcess(spec, process, stack)
        if stale:
            await stale.stack.aclose()

    async def stop_idle_agents(self, directory: str | None) -> None:
        """End the prewarmed and finished processes in `directory`, or all of them if it is None."""
        processes = [self._prewarmed.pop(key) for key in list(self._prewarmed) if directory in (None, key[0])]
        await asyncio.gather(*(process.stack.aclose() for process in processes))
        await self._wait_for_exits(lambda key: directory in (None, key[0]))

    async def close(self) -> None:
        await self.stop_idle_agents(None)
        if self._probe_task:
            with suppress(OSError):
                await self._probe_task

    async def _wait_for_exits(self, is_selected: Callable[[_AgentKey], bool]) -> None:
        if tasks := [task for task, key in self._exit_tasks.items() if is_selected(key)]:
            await asyncio.wait(tasks)

    def _build_launch(self, backend: SubprocessBackend, config: AttemptConfig) -> _AgentLaunch:
        station, environment = config.station, config.environment
        env = select_inherited_variables(self._settings) | environment.env
        account = backend.find_account(station, {**os.environ, **station.env})
        for name in account.key_variables if account else ():
            if value := os.environ.get(name):
                env[name] = value if value.startswith("/") else register_secret(value)
        env |= {"CRUCIBLE_STATION": config.station_name, **station.env}
        env |= build_push_guard_env(environment, env)
        launch_spec = backend.build_launch_spec(config, env)
        env |= launch_spec.env
        argv = [*_resolve_command(backend, config, env), *launch_spec.arguments]
        return _AgentLaunch(argv, env, launch_spec, account.credential_paths if account else ())

    async def _build_process_spec(
        self, backend: SubprocessBackend, config: AttemptConfig, launch: _AgentLaunch
    ) -> _ProcessSpec:
        station, environment, argv, env = config.station, config.environment, launch.argv, launch.env
        sandbox, station_git = (await self.probe_sandbox()).sandbox, None
        if sandbox and sandbox.can_mount:
            station_git = find_station_git_directory(environment, config.station_name)
        server_words = [*(server.command or "", *server.args) for server in config.mcp.values()]
        needs = ProcessNeeds(
            "station",
            can_write=not config.is_plan_mode,
            has_network=backend.calls_model or not config.is_offline,
            command_words=[*argv, *server_words, *station.env.values()],
            readable_paths=[*backend.list_readable_paths(env), *launch.credential_paths],
            state_directories=backend.get_state_directories(env) if sandbox else (),
            station_git=station_git,
        )
        endpoints = (
            find_agent_endpoints(backend.program, config, env) if sandbox and needs.has_network else None
        )
        process, _ = await asyncio.gather(
            self._confine_process(argv, environment, env, station.env, needs, endpoints),
            run_in_thread(station_git.update_from_worktree if station_git else lambda: None),
        )
        directory_inode = Path(environment.directory).stat().st_ino
        return _ProcessSpec(replace(process, stdin=launch.spec.stdin), directory_inode, station_git)

    async def _confine_process(
        self,
        argv: list[str],
        environment: ExecutionEnvironment,
        env: dict[str, str],
        configured_env: dict[str, str],
        needs: ProcessNeeds,
        endpoints: AgentEndpoints | None = None,
    ) -> ConfinedProcess:
        """`configured_env` is the part of `env` that the process's own `env` setting provides."""
        probe, policy, network = await self.probe_sandbox(), None, None
        if sandbox := probe.sandbox:
            network = build_network_rules(
                probe.network_mode, self._settings.sandbox, environment, env, endpoints
            )
            policy = await run_in_thread(
                build_sandbox_policy,
                environment,
                self._settings,
                needs,
                can_mount=sandbox.can_mount,
                find_overlay_method=partial(find_overlay_method, sandbox.path),
            )
            redirects = {name: value for name, value in policy.env.items() if name not in configured_env}
            env = {**env, **redirects, "CRUCIBLE_PATH": env.get("PATH", "")}
        return ConfinedProcess(
            argv,
            environment.directory,
            env,
            list_removed_variables(env),
            sandbox,
            policy,
            network,
            needs_temp_directory=not (sandbox and sandbox.can_mount) and "TMPDIR" not in configured_env,
        )


async def _request_exit(child: ChildProcess) -> None:
    """Close the agent's stdin, and let it save its session."""
    child.close_stdin()
    with suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_TIMEOUT_SECONDS):
            await child.wait()


def _resolve_command(backend: SubprocessBackend, config: AttemptConfig, env: dict[str, str]) -> list[str]:
    """Return the station's command with the program resolved to a path."""
    name, *arguments = config.station.command or (backend.program,)
    # A vendor's CLI is resolved on the operator's PATH: a build station can add programs to the worktree's.
    search_path = config.station.env.get("PATH") or (os.environ if backend.program else env).get("PATH")
    candidate = Path(config.environment.directory, expand_home(name)) if os.sep in name else name
    if (program := shutil.which(candidate, path=search_path)) is None:
        raise AttemptError("not_installed", f"The executable `{name}` was not found.")
    return [str(program), *arguments]
