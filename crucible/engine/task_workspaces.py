"""Connects tasks to their executor: describes each workspace, and records the snapshots that come back."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from crucible.actions import SuggestedAction
from crucible.backends.settings import BackendSettings, build_backend_settings
from crucible.domain.events import Notice
from crucible.domain.evidence import Evidence
from crucible.domain.task import OPEN_STATES, Task, TaskChange, require_change
from crucible.engine.approvals.hosts import HostPermissions
from crucible.engine.change_start import ChangeStarter
from crucible.engine.execution_channel import EventChannel
from crucible.engine.resources import ProjectResources
from crucible.engine.setup_specs import detect_setup, matches_settings, resolve_setup
from crucible.engine.task_recorder import TaskRecorder
from crucible.errors import CrucibleError
from crucible.execution.local_executor import LocalExecutor
from crucible.execution.process_runner import build_untrusted_error
from crucible.execution.requests import SetupSpec, WorkspaceResult, WorkspaceSpec
from crucible.utils.concurrency import gather_or_cancel, run_in_thread
lazy from crucible.backends.sandbox.remedies import UNSANDBOXED_WARNING, find_sandbox_remedy
lazy from crucible.engine.change_analysis import analyze_change
lazy from crucible.execution.executor import Executor


class TaskWorkspaces:
    """Tasks run on `default_executor`. Work in place, git hooks and requests without a task stay local."""

    def __init__(
        self,
        resources: ProjectResources,
        recorder: TaskRecorder,
        hosts: HostPermissions,
        local_executor: LocalExecutor,
        default_executor: Executor,
    ) -> None:
        self._resources = resources
        self._repository = resources.repository
        self._recorder = recorder
        self._starter = ChangeStarter(resources, recorder)
        self._default_executor = default_executor
        self._setups: dict[str, SetupSpec] = {}  # By task id, resolved when its workspace is prepared.
        self._sandbox_answers: dict[str, bool] = {}  # By task id, the latest that the engine has acted on.
        self._fallback_lock = asyncio.Lock()
        self._has_warned_of_sandbox = False
        self.hosts = hosts
        self.local_executor = local_executor

    @property
    def backend_settings(self) -> BackendSettings:
        project = self._resources.project
        return build_backend_settings(project.config, yolo=project.flags.yolo)

    def select_executor(self, task: Task | None) -> Executor:
        return self._default_executor if task and not task.in_place else self.local_executor

    def open_channel(self, task: Task | None) -> EventChannel:
        return EventChannel(self._resources.store, self._recorder, self.hosts, task.id if task else None)

    def build_spec(self, task: Task, *, with_setup: bool = True) -> WorkspaceSpec:
        change, base_rules = require_change(task), self._resources.project.base_rules
        return WorkspaceSpec(
            task.unique_name,
            task.id,
            change.base,
            change.snapshot,
            change.tree,
            self.backend_settings,
            self._setups.get(task.id) if with_setup else None,
            self._resources.project.trusted,
            task.in_place,
            task.branch,
            allowed_hosts=self.hosts.list_allowed_hosts(),
            rules_directory=str(base_rules.directory) if base_rules else "",
            is_assumed_sandboxed=self._sandbox_answers.get(task.id, False),
        )

    async def build_temporary_spec(
        self, base: str, tree: str, setup: SetupSpec | None = None
    ) -> WorkspaceSpec:
        """`setup` defaults to that of the operator's checkout."""
        setup = setup or await run_in_thread(resolve_setup, self._resources.project)
        is_trusted = self._resources.project.trusted
        return WorkspaceSpec(
            None,
            None,
            base,
            base,
            tree,
            self.backend_settings,
            setup,
            is_trusted,
            allowed_hosts=self.hosts.list_allowed_hosts(),
        )

    async def is_sandboxed(self, task: Task | None) -> bool:
        is_sandboxed = await self.select_executor(task).is_sandboxed(self.backend_settings)
        if task:
            self._sandbox_answers[task.id] = is_sandboxed
        return is_sandboxed

    async def warn_if_unsandboxed(self, task: Task) -> None:
        """Probe the sandbox, and warn once if it is missing although the config enables it."""
        settings = self.backend_settings
        if await self.is_sandboxed(task) or not settings.sandbox.enabled or self._has_warned_of_sandbox:
            return
        self._has_warned_of_sandbox = True
        if problem := await self.local_executor.get_sandbox_problem(settings):
            text = f"There is no sandbox: {problem}. {UNSANDBOXED_WARNING}\n{find_sandbox_remedy()}"
            await self._recorder.publish(Notice(text, "warning"))

    async def require_trust_for_detected_checks(self, task: Task | None) -> None:
        project = self._resources.project
        has_checks = self._resources.config.checks or (task and task.change and task.change.added_checks)
        are_detected = has_checks and not project.config.checks
        if are_detected and not project.trusted and not await self.is_sandboxed(task):
            raise build_untrusted_error("checks")

    async def prepare(self, task: Task, forced_setup: SetupSpec | None = None) -> None:
        """Set up the workspace, if it is not set up for the current settings."""
        if task.review and not self._resources.project.base_rules:
            raise CrucibleError(
                f"{task.id} is an interrupted review, which needs the config of its base.",
                "Run `crucible review` again.",
                actions=(SuggestedAction("discard", task.id, purpose="To remove this one"),),
            )
        self._sandbox_answers.pop(task.id, None)  # Workers may have joined since.
        await self.require_trust_for_detected_checks(task)
        await run_in_thread(self._resources.load_copied_secrets)  # The files may have changed.
        project = self._resources.project
        if task.id not in self._setups or not matches_settings(self._setups[task.id], project):
            self._setups[task.id] = await run_in_thread(resolve_setup, project)
        spec = replace(self.build_spec(task), setup=forced_setup or self._setups[task.id])
        async with self.open_channel(task) as channel:
            await self.select_executor(task).prepare_workspace(spec, channel)

    async def enable_fallback_setup(self, task: Task, *, ignores_errors: bool = True) -> bool:
        """Use a detected setup command if the task has none. Return whether it now has one."""
        async with self._fallback_lock:
            if (usual_setup := self._setups.get(task.id)) is None or usual_setup.command is not None:
                return usual_setup is not None
            setup = await run_in_thread(detect_setup, self._resources.project)
            if not setup.command:
                return False
            try:
                await self.prepare(task, replace(setup, is_forced=True))
            except CrucibleError:
                if not ignores_errors:
                    raise
                await self.prepare(task)
                return False
            self._setups[task.id] = setup
            return True

    async def capture(self, task: Task) -> Task:
        """Record the workspace's current files as the task's change, however the previous run ended."""
        if task.change is None:
            task = await self._starter.start_change(task)
            if task.review:
                return await self.rebase(task, task.review.base, task.review.tree)
            if not task.in_place:
                await gather_or_cancel([self._check_out(task), self._starter.report_uncommitted_paths(task)])
            return self._resources.store.tasks.get(task.id)
        async with self.open_channel(task) as channel:
            result = await self.select_executor(task).capture_workspace(self.build_spec(task), channel)
        if result.directory != task.change.directory:
            task = await self._recorder.record_change(
                task.id, replace(task.change, directory=result.directory)
            )
        return await self.record_result(task, result)

    async def record_result(self, task: Task, result: WorkspaceResult) -> Task:
        """Record an executor's output snapshot. The engine computes the diff itself."""
        change = require_change(task)
        if result.output_snapshot == change.snapshot:
            return task
        tree = await run_in_thread(self._repository.get_tree, result.output_snapshot)
        return await self._record_snapshot(task, replace(change, snapshot=result.output_snapshot, tree=tree))

    async def rebase(self, task: Task, base: str, tree: str, evidence: Sequence[Evidence] = ()) -> Task:
        """Make `tree`, on top of `base`, the task's change. `evidence` is recorded atomically with it."""
        change, repository = require_change(task), self._repository
        base_tree, snapshot = await asyncio.gather(
            run_in_thread(repository.get_tree, base),
            run_in_thread(
                repository.create_internal_commit, tree, [change.snapshot, base], f"Rebase of {task.id}"
            ),
        )
        change = replace(change, base=base, base_tree=base_tree, snapshot=snapshot, tree=tree)
        task = await self._record_snapshot(task, change, evidence)
        await self._check_out(task)
        return task

    async def end_run(self, task: Task) -> None:
        """Stop the agent processes that were started for stations that did not run.

        A task that ran on workers gets a worktree here, in which the operator can edit it.
        """
        self._setups.pop(task.id, None)
        if task.change:
            for executor in self._list_executors(task):
                await executor.stop_prewarmed_stations(self.build_spec(task))
            if self.select_executor(task) is not self.local_executor and _may_be_edited(task):
                async with self.open_channel(task) as channel:
                    await self.local_executor.prepare_workspace(self.build_spec(task), channel)

    async def release(self, task: Task) -> None:
        if task.change:
            async with self.open_channel(task) as channel:
                for executor in self._list_executors(task):
                    await executor.release_workspace(self.build_spec(task), channel)

    def _list_executors(self, task: Task) -> list[Executor]:
        return list(dict.fromkeys([self.select_executor(task), self.local_executor]))

    async def _check_out(self, task: Task) -> None:
        async with self.open_channel(task) as channel:
            await self.select_executor(task).prepare_workspace(
                self.build_spec(task, with_setup=False), channel
            )

    async def _record_snapshot(
        self, task: Task, change: TaskChange, evidence: Sequence[Evidence] = ()
    ) -> Task:
        _, analyzed_change = await asyncio.gather(
            run_in_thread(self._repository.save_ref, task.unique_name, change.snapshot),
            run_in_thread(analyze_change, self._resources, change),
        )
        proof_trees = (
            analyzed_change.old_tests_tree,
            analyzed_change.new_tests_tree,
            analyzed_change.base_config_tree,
        )
        await run_in_thread(
            self._repository.save_trees, f"{task.unique_name}-proof", filter(None, proof_trees)
        )
        return await self._recorder.record_change(task.id, analyzed_change, evidence)


def _may_be_edited(task: Task) -> bool:
    """Return False if the run ended before its first change, or because the process is exiting."""
    if task.state != "running" or task.canceled:
        return task.state in OPEN_STATES
    current_run = asyncio.current_task()
    return bool(task.files) and not (current_run and current_run.cancelling())
