"""The merge queue: a change is merged only after its checks pass on the branch's current tip."""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import replace

from crucible.domain.evidence import Evidence
from crucible.domain.task import DeliveryRecord, Task, require_change
from crucible.engine.delivery.target import DeliveryTarget
from crucible.engine.resources import ProjectResources
from crucible.engine.task_locks import get_project_lock
from crucible.errors import CrucibleError
from crucible.rules.required_checks import MERGE_EVIDENCE_NAME, RequiredCheck
from crucible.utils.concurrency import acquire_lock, run_in_thread
lazy from crucible.engine.delivery.base_update import is_same_patch
lazy from crucible.engine.delivery.deliver import Deliverer


class _MergeRequest:
    def __init__(self, task: Task, target: DeliveryTarget, deliverer: Deliverer) -> None:
        self.task = task
        self.target = target
        self.deliverer = deliverer
        self.must_merge_alone = False
        self.delivery: DeliveryRecord | None = None


class MergeQueue:
    """Tasks that become ready during a merge are merged next, as a batch.

    The task that holds the merge lock, the leader, runs the checks of the whole batch.
    """

    def __init__(self, resources: ProjectResources) -> None:
        self._resources = resources
        self._pending: list[_MergeRequest] = []
        self._leader_lock = asyncio.Lock()
        self._branch_update_lock = asyncio.Lock()

    async def merge_task(self, task: Task, target: DeliveryTarget, deliverer: Deliverer) -> None:
        """Merge the task, or return early when its next step is no longer delivery."""
        request = _MergeRequest(task, target, deliverer)
        self._pending.append(request)
        try:
            async with self._leader_lock:
                if request.delivery is None:
                    async with acquire_lock(get_project_lock(self._resources.project, "landing")):
                        await self._merge_as_leader(request)
        finally:
            self._pending.remove(request)
            async with self._branch_update_lock:  # A cancellation waits for a branch update that includes it.
                pass
        if request.delivery:
            await deliverer.complete_delivery(task.id, request.delivery)

    async def _merge_as_leader(self, leader: _MergeRequest) -> None:
        if not leader.must_merge_alone:
            await self._bisect_batch(
                [request for request in self._pending if request.target == leader.target], leader
            )
        if leader.delivery is None:
            await leader.deliverer.deliver_task(leader.task.id, leader.target)

    async def _bisect_batch(self, batch: list[_MergeRequest], leader: _MergeRequest) -> None:
        """Merge `batch`, or else each half of it, until the failing task is isolated."""
        batch = [
            request
            for request in batch
            if request in self._pending and not (request.delivery or request.must_merge_alone)
        ]
        if len(batch) > 1:
            with suppress(CrucibleError):  # Each task that causes the error meets it again when merged alone.
                await self._merge_batch(batch, leader)
        if len(batch) > 2 and not any(request.delivery for request in batch):
            await self._bisect_batch(batch[: len(batch) // 2], leader)
            await self._bisect_batch(batch[len(batch) // 2 :], leader)
        for request in batch:
            request.must_merge_alone = request.delivery is None

    async def _merge_batch(self, batch: list[_MergeRequest], leader: _MergeRequest) -> None:
        tip = await run_in_thread(leader.deliverer.targets.resolve_base_commit, leader.task)
        trees = await run_in_thread(self._stack_trees, batch, tip)
        if len(trees) < 2:
            return
        batch_ids, top_tree = tuple(request.task.id for request in trees), list(trees.values())[-1]
        required = {request: self._list_required_checks(request.task) for request in trees}
        distinct_checks = list(
            {check.key: check for checks in required.values() for check in checks}.values()
        )
        await run_in_thread(
            self._resources.repository.save_trees, f"{leader.task.unique_name}-batch", trees.values()
        )
        run = await leader.deliverer.base_updater.checks.run_on_merged_tree(
            self._resources.store.tasks.get(leader.task.id), distinct_checks, tip, top_tree
        )
        batch_paths = {file.path for request in trees for file in request.task.files}
        results = {result.key: result for result in run.evidence}
        if not batch_paths.isdisjoint(run.modified_paths) or any(
            check.is_blocking and not results[check.key].passed
            for checks in required.values()
            for check in checks
        ):
            return
        parent, attempts = tip, {}
        for request, tree in trees.items():
            if request not in self._pending:  # It was canceled, so this process no longer owns it.
                return
            task, deliverer = request.task, request.deliverer
            evidence = [
                Evidence("carry", MERGE_EVIDENCE_NAME, tree, "passed", key=task.tree, batch=batch_ids)
            ]
            for check in required[request]:
                result = replace(
                    results[check.key], name=check.name, required=check.is_blocking, batch=batch_ids
                )
                evidence.append(self._copy_log(result, leader.task.id, task.id))
            await deliverer.recorder.add_evidence(task.id, evidence)
            attempts[request] = await deliverer.committer.create_commit(
                task.id, request.target, parent, tree, top_tree, batch_ids
            )
            parent = attempts[request].commit
        async with self._branch_update_lock:
            is_intact = all(request in self._pending for request in trees)
            if is_intact and await leader.deliverer.fast_forward_branch(leader.task, tip, parent):
                for request in trees:
                    request.delivery = attempts[request]

    def _stack_trees(self, batch: list[_MergeRequest], tip: str) -> dict[_MergeRequest, str]:
        """Merge each task onto those before it. A task whose patch would change is merged alone later."""
        repository, trees = self._resources.repository, {}
        previous_tree = repository.get_tree(tip)
        for request in batch:
            merge = repository.merge_trees(
                require_change(request.task).base, previous_tree, request.task.tree
            )
            if not merge.conflicts and is_same_patch(repository, request.task, previous_tree, merge.tree):
                trees[request] = previous_tree = merge.tree
        return trees

    def _list_required_checks(self, task: Task) -> list[RequiredCheck]:
        progress = self._resources.load_progress(task.id)
        return [
            replace(check, is_blocking=check.check.required)  # Findings are compared only outside a batch.
            for check in progress.checks
            if check.purpose == "command" and not progress.evidence_log.find_waiver(check.name)
        ]

    def _copy_log(self, result: Evidence, source_task_id: str, task_id: str) -> Evidence:
        """Give the task its own copy of the batch's log, so that its record is complete."""
        if task_id == source_task_id:
            return result
        artifacts = self._resources.store.artifacts
        copy_path = artifacts.create(task_id, f"{result.name}.log")
        shutil.copyfile(artifacts.get_path(source_task_id, result.artifact), copy_path)
        return replace(result, artifact=copy_path.name)
