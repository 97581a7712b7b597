"""Runs one request's checks or hook in clean checkouts, and decides which of their edits the task keeps."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from crucible.domain.evidence import EvidenceOutcome
from crucible.execution.check_environments import CheckEnvironments
from crucible.execution.clean_checkout import CleanCheckout
from crucible.execution.hook_process import HookFailure, run_hook
from crucible.execution.ignored_files import list_hidden_paths
from crucible.execution.process_runner import ProcessRunner, SetupError
from crucible.execution.provision import list_modified_submodules
from crucible.execution.requests import CheckResult, CheckSpec, ChecksRequest, ChecksResponse, WorkspaceResult
from crucible.execution.worktree_lifecycle import LocalWorkspace
from crucible.execution.worktree_snapshots import select_edits_to_own_files
from crucible.git.hooks import GitHooks
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.text import truncate_to_line
lazy from crucible.execution.check_batch import CheckBatch


@frozen_dataclass
class HookResult:
    failure: HookFailure | None
    workspace: WorkspaceResult
    lacks_dependencies: bool = False  # It failed without a dependency directory that the workspace has.


@frozen_dataclass
class CheckRun:
    environments: CheckEnvironments
    processes: ProcessRunner
    open_workspace: Callable[[], LocalWorkspace]
    workspace_lock: asyncio.Lock  # Concurrent requests for one task share its workspace.

    async def run_checks(self, request: ChecksRequest) -> ChecksResponse:
        spec = request.workspace
        is_on_snapshot = spec.key is not None and request.alternate_tree is None
        if is_on_snapshot and (submodules := await self._list_modified_submodules()):
            return ChecksResponse((), self.open_workspace().unchanged_result, modified_submodules=submodules)
        try:
            return await self._run_in_clean_checkout(request, is_on_snapshot)
        except SetupError as error:
            if spec.key is None:
                raise
            outcome: EvidenceOutcome = "failed" if is_on_snapshot else "cannot_start"
            summary = truncate_to_line(f"setup failed: {error.command}", 200)
            result = CheckResult(outcome, summary, error.log, 0, error.cause, denied_hosts=error.denied_hosts)
            return ChecksResponse((result,) * len(request.checks), self.open_workspace().unchanged_result)

    async def run_git_hook(self, hooks: GitHooks, hook_name: str) -> HookResult:
        tree = self.processes.spec.tree
        async with self.environments.open_checkout(self.processes, tree, is_staged=True) as checkout:
            await run_in_thread(checkout.copy_hooks)
            failure = await run_hook(self.processes, hooks, hook_name, checkout)
            workspace = await self._update_workspace(checkout.capture_tracked_files)
            return HookResult(failure, workspace, bool(failure) and self._lacks_dependencies(checkout))

    async def _run_in_clean_checkout(self, request: ChecksRequest, is_on_snapshot: bool) -> ChecksResponse:
        spec, tree = request.workspace, request.alternate_tree or request.workspace.tree
        hidden_paths: tuple[str, ...] = ()
        async with self.environments.open_checkout(self.processes, tree) as checkout:
            results, get_edited_tree = await self._run_isolated_checks(
                request.checks, checkout, needs_edits=is_on_snapshot or request.reports_modified_paths
            )
            has_failure = any(result.outcome != "passed" for result in results)
            lacks_dependencies = has_failure and self._lacks_dependencies(checkout)
            if is_on_snapshot:
                workspace = await self._update_workspace(get_edited_tree)
                if has_failure:
                    index = self.open_workspace().get_index()
                    hidden_paths = await run_in_thread(list_hidden_paths, index, checkout.directory)
            else:
                workspace = WorkspaceResult(str(checkout.directory), spec.snapshot)
                if request.reports_modified_paths:
                    paths = await run_in_thread(self._list_edited_paths, get_edited_tree, tree)
                    workspace = replace(workspace, modified_paths=paths)
        return ChecksResponse(results, workspace, hidden_paths, lacks_dependencies=lacks_dependencies)

    async def _run_isolated_checks(
        self, checks: Sequence[CheckSpec], checkout: CleanCheckout, *, needs_edits: bool
    ) -> tuple[tuple[CheckResult, ...], Callable[[], str]]:
        """Return the results, and a blocking function that returns the tree with the checks' edits."""
        if len(checks) == 1:
            return (await self.processes.run_check(checks[0], checkout),), checkout.capture_tracked_files
        batch = CheckBatch(self.environments, self.processes, checkout, checks, needs_edits=needs_edits)
        results = await batch.run_checks()
        edited_tree = await batch.combine_edits()
        return results, lambda: edited_tree

    async def _list_modified_submodules(self) -> tuple[str, ...]:
        if self.processes.spec.in_place:
            return ()
        async with self.workspace_lock:
            workspace = self.open_workspace()
            await workspace.prepare()
            return tuple(await run_in_thread(list_modified_submodules, workspace.get_index().git))

    def _lacks_dependencies(self, checkout: CleanCheckout) -> bool:
        spec = self.processes.spec
        if spec.key is None or (spec.setup and spec.setup.command is not None):
            return False
        directory = self.open_workspace().directory
        # In place, `.venv` is the operator's, which checks find on PATH.
        names = ("node_modules",) if spec.in_place else ("node_modules", ".venv")
        return any((directory / name).is_dir() and not (checkout.directory / name).is_dir() for name in names)

    def _list_edited_paths(self, get_edited_tree: Callable[[], str], tree: str) -> tuple[str, ...]:
        if (edited_tree := get_edited_tree()) == tree:
            return ()
        return tuple(change.path for change in self.processes.repository.list_changes(tree, edited_tree))

    async def _update_workspace(self, get_edited_tree: Callable[[], str]) -> WorkspaceResult:
        """Apply the edits to the task's own files, unless the operator has edited the workspace meanwhile."""
        spec = self.processes.spec
        async with self.workspace_lock:
            workspace = self.open_workspace()
            await workspace.prepare()
            edited_tree, result = await asyncio.gather(run_in_thread(get_edited_tree), workspace.capture())
            if edited_tree != spec.tree and result.output_snapshot == spec.snapshot:
                git = self.processes.repository.git
                result = await workspace.apply_tree(
                    await run_in_thread(select_edits_to_own_files, git, spec.base, spec.tree, edited_tree)
                )
            return result
