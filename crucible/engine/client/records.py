"""Audits, exports and prunes the records of tasks."""

from typing import BinaryIO

from crucible.engine.audit.bundle import write_bundle, write_task_patch
from crucible.engine.audit.commit_auditor import CommitAuditor
from crucible.engine.audit.verifier import AuditResult, audit_task
from crucible.engine.resources import ProjectResources
lazy from crucible.engine.garbage_collection import CollectedGarbage, collect_garbage, measure_disk_usage
lazy from crucible.engine.steps.briefs import build_handoff_prompt


class RecordClient:
    def __init__(self, resources: ProjectResources) -> None:
        self._resources = resources
        self._store = resources.store
        self._repository = resources.repository

    def audit_task(self, task_id: str) -> AuditResult:
        return audit_task(self._repository, self._store, self._store.tasks.get(task_id))

    def create_commit_auditor(self, remote: str) -> CommitAuditor:
        return CommitAuditor(self._repository, self._store, remote)

    def export_patch(self, task_id: str, output: BinaryIO) -> None:
        self._resources.load_copied_secrets()
        write_task_patch(self._repository, self._resources.load_progress(task_id), output)

    def export_prompt(self, task_id: str) -> str:
        self._resources.load_copied_secrets()
        return build_handoff_prompt(self._store, self._repository, self._resources.load_progress(task_id))

    def export_bundle(self, task_id: str, output: BinaryIO) -> None:
        self._resources.load_copied_secrets()
        write_bundle(self._repository, self._store, self._resources.load_progress(task_id), output)

    async def collect_garbage(self, min_age_seconds: float, *, is_dry_run: bool) -> CollectedGarbage:
        return await collect_garbage(self._resources, min_age_seconds, is_dry_run=is_dry_run)

    def measure_disk_usage(self) -> dict[str, int]:
        return measure_disk_usage(self._resources)
