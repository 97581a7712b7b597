"""The executor that runs stations and checks on this machine."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from crucible.backends.requests import DispatchResult, ExecutionEnvironment
from crucible.backends.runner import BackendRunner
from crucible.backends.settings import BackendSettings
from crucible.config.schema import Config
from crucible.execution.cache_warmup import CacheWarmer
from crucible.execution.channel_callbacks import ChannelCallbacks
from crucible.execution.check_environments import CheckEnvironments
from crucible.execution.messages import ExecutionChannel
from crucible.execution.process_runner import (
    ProcessRunner,
    build_dispatch_request,
    build_execution_environment,
)
from crucible.execution.requests import (
    ActionRequest,
    ActionResponse,
    ChecksRequest,
    ChecksResponse,
    StationRequest,
    StationResponse,
    WorkspaceResult,
    WorkspaceSpec,
)
from crucible.execution.worktree_lifecycle import LocalWorkspace
from crucible.execution.worktree_snapshots import (
    create_patch_from_capture,
    list_differences,
    list_modified_paths,
)
from crucible.git.repository import Repository
from crucible.git.worktrees import WorktreeManager
from crucible.store import Store
from crucible.utils.concurrency import run_in_thread
from crucible.utils.redaction import redact
from crucible.utils.text import truncate_middle
lazy from crucible.execution.check_run import CheckRun, HookResult
lazy from crucible.execution.delivery_hooks import SandboxedHooks
lazy from crucible.execution.secret_masks import mask_station_environment
lazy from crucible.execution.temporary_worktrees import open_temporary_worktree
lazy from crucible.git.hooks import GitHooks

_MAX_HANDOFF_DIFF_CHARACTERS = 40_000


@dataclass
class _SharedWorkspace:
    """What the requests for one workspace key have in common."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    reader_count: int = 0
    reader_names: dict[str, None] = field(default_factory=dict)
    responses: dict[int, StationResponse] = field(default_factory=dict)  # By dispatch id.


async def _read_empty_diff() -> str:
    return ""


class LocalExecutor:
    """Implements `Executor`. `get_local_config` serves the `model` backend, which needs provider keys."""

    def __init__(
        self,
        repository: Repository,
        worktrees_directory: Path,
        store: Store,
        get_local_config: Callable[[], Config | None] = lambda: None,
    ) -> None:
        self._repository = repository
        self._worktrees = WorktreeManager(repository, worktrees_directory)
        self._environments = CheckEnvironments(repository, worktrees_directory)
        self._cache_warmer = CacheWarmer(self._environments)
        self._store = store
        self._get_local_config = get_local_config
        self._backend_runners: list[tuple[tuple[BackendSettings, Config | None], BackendRunner]] = []
        self._shared_workspaces: dict[str | None, _SharedWorkspace] = defaultdict(_SharedWorkspace)

    async def is_sandboxed(self, settings: BackendSettings) -> bool:
        return await self._get_backend_runner(settings).is_sandboxed()

    async def get_sandbox_problem(self, settings: BackendSettings) -> str:
        return (await self._get_backend_runner(settings).probe_sandbox()).problem

    async def has_private_ports(self, settings: BackendSettings) -> bool:
        return (await self._get_backend_runner(settings).probe_sandbox()).has_private_ports

    async def prepare_workspace(self, workspace: WorkspaceSpec, channel: ExecutionChannel) -> None:
        processes = self._create_process_runner(workspace, channel)
        await self._open_workspace(processes).prepare()
        if workspace.setup:
            self._environments.prewarm_checkout(processes, workspace.setup)

    async def capture_workspace(self, workspace: WorkspaceSpec, channel: ExecutionChannel) -> WorkspaceResult:
        return await self._open_workspace(self._create_process_runner(workspace, channel)).recover()

    async def prewarm_station(self, request: StationRequest) -> None:
        spec = request.workspace
        if directory := self._find_directory(spec):
            environment = build_execution_environment(
                self._repository, directory, spec.is_trusted, rules_directory=spec.rules_directory
            )
            environment = await self._mask_secrets(environment, spec.settings)
            self._get_backend_runner(spec.settings).prewarm(build_dispatch_request(request, environment))

    async def stop_prewarmed_stations(self, workspace: WorkspaceSpec) -> None:
        self._environments.discard_scan(workspace.key)
        if directory := self._find_directory(workspace):
            for _, backend_runner in self._backend_runners:
                await backend_runner.release(str(directory))

    async def run_dispatch(self, request: StationRequest, channel: ExecutionChannel) -> StationResponse:
        spec = request.workspace
        self._environments.discard_scan(spec.key)
        responses = self._shared_workspaces[spec.key].responses if spec.key else {}
        if request.dispatch_id not in responses:
            processes = self._create_process_runner(spec, channel)
            if request.access == "write":
                responses[request.dispatch_id] = await self._run_writer(request, processes)
            elif spec.key is None or spec.in_place:
                responses[request.dispatch_id] = await self._run_reader_in_temporary_worktree(
                    request, processes
                )
            else:
                responses[request.dispatch_id] = await self._run_reader(request, processes)
        return responses[request.dispatch_id]

    async def run_checks(self, request: ChecksRequest, channel: ExecutionChannel) -> ChecksResponse:
        processes = self._create_process_runner(request.workspace, channel)
        async with self._cache_warmer.pause_warmup():
            response = await self._create_check_run(processes).run_checks(request)
            for check, result in zip(request.checks, response.results, strict=False):
                self._cache_warmer.add_check(processes, check, result.contacted_hosts)
        return response

    async def run_action(self, request: ActionRequest, channel: ExecutionChannel) -> ActionResponse:
        self._environments.discard_scan(request.workspace.key)
        processes = self._create_process_runner(request.workspace, channel)
        workspace = self._open_workspace(processes)
        await workspace.prepare(masks_secrets=False)
        result, log = await processes.run_action(request, workspace.directory)
        return ActionResponse(
            result.exit_code, log, await workspace.capture(), result.exceeded_limit, result.denied_hosts
        )

    async def run_git_hook(
        self, spec: WorkspaceSpec, channel: ExecutionChannel, hooks: GitHooks, hook_name: str
    ) -> HookResult:
        """Run one of the operator's hooks in a clean checkout, with the snapshot staged."""
        processes = self._create_process_runner(spec, channel)
        async with self._cache_warmer.pause_warmup():
            return await self._create_check_run(processes).run_git_hook(hooks, hook_name)

    def create_hook_runner(
        self, spec: WorkspaceSpec, channel: ExecutionChannel, hooks: GitHooks
    ) -> SandboxedHooks:
        return SandboxedHooks(self._environments, self._create_process_runner(spec, channel), hooks)

    async def release_workspace(self, workspace: WorkspaceSpec, channel: ExecutionChannel) -> None:
        await self.stop_prewarmed_stations(workspace)
        await self._open_workspace(self._create_process_runner(workspace, channel)).remove()
        self._shared_workspaces.pop(workspace.key, None)
        await run_in_thread(self._environments.remove_idle_checkouts)

    async def close(self) -> None:
        await self._cache_warmer.close()
        await self._environments.close()
        for _, backend_runner in self._backend_runners:
            await backend_runner.close()

    async def _run_writer(self, request: StationRequest, processes: ProcessRunner) -> StationResponse:
        workspace = self._open_workspace(processes)

        async def read_diff() -> str:
            tree = await workspace.capture_tree()
            diff = await run_in_thread(self._repository.get_diff, request.workspace.base, tree)
            return truncate_middle(redact(diff), _MAX_HANDOFF_DIFF_CHARACTERS)

        await workspace.prepare()
        if await processes.backend_runner.is_sandboxed():  # It cannot write to a checkout.
            self._environments.start_scan(request.workspace.key)
        result = await self._run_station(request, processes, workspace.directory, read_diff)
        self._environments.renew_scan(request.workspace.key)
        return StationResponse(result, await workspace.capture())

    async def _run_reader(self, request: StationRequest, processes: ProcessRunner) -> StationResponse:
        """Share the worktree with concurrent readers. The last one to finish reverts any edits."""
        shared = self._shared_workspaces[request.workspace.key]
        async with shared.lock:
            workspace = self._open_workspace(processes)
            if not shared.reader_count:
                shared.reader_names.clear()
                await workspace.prepare()
                await workspace.set_pending_operation("reading")
            shared.reader_count += 1
            shared.reader_names[request.name] = None
        try:
            result = await self._run_station(request, processes, workspace.directory)
            await shared.lock.acquire()
        finally:  # After an error the operation stays pending, for `capture_workspace` to complete.
            shared.reader_count -= 1
        try:
            needs_scan = request.station.role == "judge" or not shared.reader_count
            changes = await workspace.list_differences() if needs_scan else ()
            if changes and not shared.reader_count:
                await workspace.restore(" or ".join(shared.reader_names))
            elif not shared.reader_count:
                await workspace.set_pending_operation("")
        finally:
            shared.lock.release()
        return StationResponse(
            result, replace(workspace.unchanged_result, modified_paths=list_modified_paths(changes))
        )

    async def _run_reader_in_temporary_worktree(
        self, request: StationRequest, processes: ProcessRunner
    ) -> StationResponse:
        spec = request.workspace
        setup = spec.setup if request.station.mode == "act" else None
        async with open_temporary_worktree(
            self._worktrees, self._environments, processes, spec.tree, setup
        ) as temporary:
            directory, index = temporary.worktree.directory, temporary.worktree.private_index
            result = await self._run_station(request, processes, directory)
            changes = await run_in_thread(
                list_differences, self._repository, index, spec.tree, temporary.excluded_paths
            )
            if changes and spec.task_id:
                patch = await run_in_thread(create_patch_from_capture, self._repository, index, spec.tree)
                processes.save_patch("set-aside", patch)
        return StationResponse(
            result, WorkspaceResult(str(directory), spec.snapshot, list_modified_paths(changes))
        )

    async def _run_station(
        self,
        request: StationRequest,
        processes: ProcessRunner,
        directory: Path,
        read_diff: Callable[[], Awaitable[str]] = _read_empty_diff,
    ) -> DispatchResult:
        environment = await self._mask_secrets(
            processes.build_environment(directory), processes.spec.settings
        )
        dispatch_request = replace(
            build_dispatch_request(request, environment),
            log_path=str(processes.create_artifact(f"{request.name}.log")),
        )
        callbacks = ChannelCallbacks(processes.channel, str(directory), request.budget_usd, read_diff)
        receiver = asyncio.create_task(callbacks.receive_messages())
        try:
            return await processes.backend_runner.run_dispatch(dispatch_request, callbacks)
        finally:
            receiver.cancel()

    async def _mask_secrets(
        self, environment: ExecutionEnvironment, settings: BackendSettings
    ) -> ExecutionEnvironment:
        if not settings.copy_patterns:
            return environment
        return await run_in_thread(mask_station_environment, environment, self._worktrees.root, settings)

    def _create_check_run(self, processes: ProcessRunner) -> CheckRun:
        lock = self._shared_workspaces[processes.spec.key].lock
        return CheckRun(self._environments, processes, lambda: self._open_workspace(processes), lock)

    def _get_backend_runner(self, settings: BackendSettings) -> BackendRunner:
        """Keep one runner for each config, so that a running dispatch survives a config reload."""
        key = (settings, self._get_local_config())
        for known_key, backend_runner in self._backend_runners:
            if known_key == key:
                return backend_runner
        self._backend_runners.append((key, backend_runner := BackendRunner(*key)))
        return backend_runner

    def _create_process_runner(self, spec: WorkspaceSpec, channel: ExecutionChannel) -> ProcessRunner:
        backend_runner = self._get_backend_runner(spec.settings)
        return ProcessRunner(self._repository, self._store.artifacts, backend_runner, spec, channel)

    def _open_workspace(self, processes: ProcessRunner) -> LocalWorkspace:
        return LocalWorkspace(self._store, self._worktrees, self._environments, processes)

    def _find_directory(self, spec: WorkspaceSpec) -> Path | None:
        state = self._store.workspaces.find(spec.key) if spec.key and not spec.in_place else None
        return Path(state.directory) if state else None
