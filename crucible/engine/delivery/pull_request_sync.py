"""Updates proposed tasks from the state, CI results and comments of their pull requests."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import field, replace

from crucible.actions import SuggestedAction
from crucible.domain.events import TaskState
from crucible.domain.status_reason import StatusReason
from crucible.domain.task import OPEN_STATES, DeliveryRecord, Task
from crucible.engine.delivery.base_update import BaseUpdater
from crucible.engine.resources import ProjectResources
from crucible.engine.task_locks import lock_task
from crucible.engine.task_recorder import TaskRecorder
from crucible.engine.task_workspaces import TaskWorkspaces
from crucible.errors import BusyError, CrucibleError
from crucible.forges import Forge, ForgeCheckFailure, PullRequestStatus, require_forge
from crucible.forges.response_cache import ResponseCache
from crucible.rules.evidence_log import EvidenceLog
from crucible.store.task_queries import TaskQueries
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
lazy from crucible.engine.delivery.branch_update import is_updated_delivery, list_base_conflicts
lazy from crucible.engine.delivery.pull_request_objections import build_new_objections
lazy from crucible.git.rewritten_commits import has_received_change

_UNSHIPPED_STATES: tuple[TaskState, ...] = (*OPEN_STATES, "proposed", "discarded")
_MIN_POLL_DELAY_SECONDS = 30.0
_DELAY_SECONDS_PER_PULL_REQUEST = 2  # Secondary rate limits also count conditional requests.


@frozen_dataclass
class PullRequestSync:
    resources: ProjectResources
    recorder: TaskRecorder
    workspaces: TaskWorkspaces
    base_updater: BaseUpdater
    _cache: ResponseCache = field(default_factory=ResponseCache)
    _published_warnings: set[str] = field(default_factory=set)

    @property
    def poll_delay_seconds(self) -> float:
        """The delay after a poll that keeps polling within the forge's rate limits."""
        return max(
            _MIN_POLL_DELAY_SECONDS,
            len(self._list_followed_tasks()) * _DELAY_SECONDS_PER_PULL_REQUEST,
            self._cache.required_delay_seconds,
        )

    async def sync_pull_requests(self) -> list[str]:
        """Poll every stopped task that has a pull request. Return the ids of those whose state changed."""
        self._cache.start_poll()
        tasks = self._list_followed_tasks()
        return [task.id for task in tasks if (await self._sync_task(task)).state != task.state]

    async def sync_merged_dependencies(self, proposed_tasks: Sequence[Task]) -> None:
        """Detect merged dependencies, so that no queued task is stacked on an obsolete branch."""
        # A task that is done passes its base on to its own dependents.
        dependents = TaskQueries(self.resources.store.database).list_entries(["queued", "done"])
        dependency_ids = {*entry.depends_on for entry in dependents}
        for task in proposed_tasks:
            if task.id in dependency_ids:
                await self._sync_task(task, only_if_merged=True)

    def _list_followed_tasks(self) -> list[Task]:
        tasks = self.resources.store.tasks.list_by_state(["proposed", "waiting", "stuck"])
        return [task for task in tasks if task.delivery and task.delivery.number]

    async def _sync_task(self, task: Task, *, only_if_merged: bool = False) -> Task:
        if (
            not (task.delivery and task.delivery.number)
            or time.time() < self._cache.rate_limit_reset_timestamp
        ):
            return task
        try:
            forge, status = await asyncio.to_thread(
                self._fetch_status, task, task.delivery.url, task.delivery.number
            )
            for warning in set(status.warnings) - self._published_warnings:
                self._published_warnings.add(warning)
                await self.recorder.publish_warning(None, warning)
            if status.state == "merged" or not only_if_merged:
                async with lock_task(self.resources.project, task.id):
                    if self.resources.store.tasks.get(task.id) == task:  # Otherwise `status` may be stale.
                        return await self._apply_status(forge, task, task.delivery, status)
        except BusyError:
            pass
        except CrucibleError as error:
            await self.recorder.publish_warning(
                None, f"Could not follow {task.delivery.url} for {task.id}: {error}"
            )
        return task

    def _fetch_status(self, task: Task, url: str, number: int) -> tuple[Forge, PullRequestStatus]:
        forge = require_forge(
            self.resources.repository.git, self.resources.config.delivery, task.branch or "", self._cache
        )
        status = forge.get_pull_request_status(number)
        if status.url != url and not _is_task_commit(task, status.head):
            raise CrucibleError(
                f"The remote {forge.remote} now points to another repository.", "Set delivery.remote."
            )
        return forge, status

    async def _apply_status(
        self, forge: Forge, task: Task, delivery: DeliveryRecord, status: PullRequestStatus
    ) -> Task:
        if status.state == "merged" and (
            owner := self._find_branch_owner(task, status.base, _UNSHIPPED_STATES)
        ):
            message = f"It was merged into the branch of {owner.id}, and ships with that task."
            return await self._update_proposal_reason(task, StatusReason("merged_into_dependency", message))
        if status.state == "merged" and await run_in_thread(
            self._is_merge_lost, forge, task, delivery, status
        ):
            message = (
                f"It was merged into {status.base} after that branch was merged, so {task.branch} lacks it."
            )
            return await self._stop_proposal(task, message)
        if task.state == "proposed":
            return await self._apply_status_to_proposal(forge, task, delivery, status)
        if status.state == "open" and task.status_reason and task.status_reason.code == "pull_request_closed":
            reason = StatusReason("pull_request_reopened", f"The pull request is open again: {delivery.url}")
            return await self.recorder.set_status(task.id, "proposed", reason)
        # A repair that was not pushed is not part of the merge, so it continues to a pull request of its own.
        if status.state == "merged" and task.tree == await run_in_thread(
            self.resources.repository.get_tree, delivery.commit
        ):
            await self.workspaces.release(task)
            return await self.recorder.mark_merged(task.id)
        return task

    async def _apply_status_to_proposal(
        self, forge: Forge, task: Task, delivery: DeliveryRecord, status: PullRequestStatus
    ) -> Task:
        if status.state == "merged":
            return await self.recorder.mark_merged(task.id)
        if status.state == "closed":
            return await self._stop_proposal(task, "Its pull request was closed without a merge.")
        return await self._apply_feedback(forge, task, delivery, status)

    async def _stop_proposal(self, task: Task, message: str) -> Task:
        if task.state != "proposed":
            return task
        actions = (
            SuggestedAction("ship", task.id, purpose="To open another"),
            SuggestedAction("discard", task.id, purpose="To discard the task"),
        )
        return await self.recorder.set_status(
            task.id, "waiting", StatusReason("pull_request_closed", message, actions)
        )

    async def _apply_feedback(
        self, forge: Forge, task: Task, delivery: DeliveryRecord, status: PullRequestStatus
    ) -> Task:
        repository, tasks = self.resources.repository, self.resources.store.tasks
        is_updated = status.head != delivery.commit
        if is_updated and _is_task_commit(task, status.head):  # The forge has not yet seen the last push.
            return task
        if is_updated and not await run_in_thread(
            self._cache.memoize_result,
            (delivery.commit, status.head),
            lambda: is_updated_delivery(repository, forge, task, status.head),
        ):
            message = f"Someone else has pushed to {delivery.url}, so Crucible will not repair it."
            return await self._update_proposal_reason(task, StatusReason("pull_request_modified", message))
        conflicts: tuple[str, ...] = ()
        if status.may_conflict:
            conflicts = await run_in_thread(list_base_conflicts, repository, forge, status.head, status.base)
        if conflicts:
            text = f"The pull request conflicts with {status.base} in: {', '.join(conflicts)}"
            failure = ForgeCheckFailure(f"conflict-{status.head}", "mergeable", text)
            status = replace(status, failures=(*status.failures, failure))
        log = EvidenceLog(tasks.list_evidence(task.id), task.tree)
        if objections := build_new_objections(task, delivery, status, log):
            if conflicts or is_updated or status.is_ejected:  # The builder needs the base that CI used.
                await self.base_updater.update_for_retry(task)
            tree = tasks.get(task.id).tree
            objections = [replace(objection, tree=tree) for objection in objections]
            return await self.recorder.reopen_for_objections(task.id, objections)
        if status.is_ejected:
            message = f"The merge queue removed {delivery.url}. Add it to the queue again."
            return await self._update_proposal_reason(task, StatusReason("pull_request_ejected", message))
        if task.status_reason and task.status_reason.code in (
            "pull_request_ejected",
            "pull_request_modified",
        ):
            reason = StatusReason("delivered", f"The pull request is {delivery.url}")
            return await self._update_proposal_reason(task, reason)
        return task

    def _is_merge_lost(
        self, forge: Forge, task: Task, delivery: DeliveryRecord, status: PullRequestStatus
    ) -> bool:
        """Return whether the pull request was merged into a dependency's branch too late for the base."""
        if not (task.branch and self._find_branch_owner(task, status.base, ["shipped"])):
            return False
        repository = self.resources.repository
        return not has_received_change(
            repository, repository.fetch_branch(task.branch, forge.remote), delivery.commit
        )

    def _find_branch_owner(self, task: Task, branch: str, states: Sequence[TaskState]) -> Task | None:
        if branch == task.branch:
            return None
        others = self.resources.store.tasks.list_by_state(states)
        return next((other for other in others if other.delivery and other.delivery.branch == branch), None)

    async def _update_proposal_reason(self, task: Task, reason: StatusReason) -> Task:
        if task.state != "proposed" or task.status_reason == reason:
            return task
        return await self.recorder.set_status(task.id, "proposed", reason)


def _is_task_commit(task: Task, commit: str) -> bool:
    return any(attempt.commit == commit for attempt in task.delivery_attempts)
