"""Implements `task ship --dry-run`."""

from dataclasses import replace

from crucible.actions import SuggestedAction
from crucible.config.schema import DeliveryMode
from crucible.domain.task import OPEN_STATES, Task, require_change
from crucible.engine.approvals.gates import build_gate_details
from crucible.engine.components import SessionComponents
from crucible.engine.delivery.target import TargetResolver
from crucible.engine.resources import ProjectResources
from crucible.engine.review.manual_edits import capture_stopped_task
from crucible.engine.task_locks import lock_task
from crucible.engine.task_summary import format_diffstat
from crucible.errors import RefusedError
from crucible.rules.decision import decide_next_step
from crucible.rules.steps import RejectCall, RunChecks
from crucible.rules.task_progress import TaskProgress
from crucible.utils.concurrency import run_in_thread
from crucible.utils.text import truncate_to_line


async def preview_delivery(
    resources: ProjectResources, components: SessionComponents, task_id: str, mode: DeliveryMode | None
) -> list[str]:
    """Describe what shipping would do, or raise if it would be rejected. Only its files are recorded."""
    async with lock_task(resources.project, task_id):
        task = resources.store.tasks.get(task_id)
        if task.change is None or task.state not in OPEN_STATES:
            actions = (SuggestedAction("continue", task.id),) if task.state in OPEN_STATES else ()
            raise RefusedError(f"{task.id} cannot ship: it is {task.state}.", actions=actions)
        await capture_stopped_task(resources, components.recorder, components.workspaces, task)
        progress = resources.load_progress(task.id)
        station, evidence = progress.delivery_station, progress.evidence_log.evidence
        task = replace(progress.task, requested_station=station, canceled=False, mode=mode or task.mode)
        step = decide_next_step(task, evidence, progress.config)
        if isinstance(step, RejectCall):
            raise RefusedError(step.reason.message, actions=step.reason.actions)
        details = await build_gate_details(resources, TaskProgress(task, evidence, progress.config), station)
        lines = [f"{task.id}: {details.action} ({format_diffstat(details.files)})."]
        lines += [f"  {item}" for item in details.evidence]
        if isinstance(step, RunChecks):
            check_names = ", ".join(check.name for check in step.checks)
            lines.append(f"Its files have changed, so {check_names} would run first.")
        if base_update := await run_in_thread(_describe_base_update, resources, task):
            lines.append(base_update)
        tests = [f"  {truncate_to_line(test.description, 240)}" for test in details.changed_tests]
        message = [f"  {line}".rstrip() for line in details.commit_message.splitlines()]
        return [*lines, *tests, *details.cautions, *(["Commit message:", *message] if message else [])]


def _describe_base_update(resources: ProjectResources, task: Task) -> str | None:
    change, repository = require_change(task), resources.repository
    tip_tree = repository.get_tree(TargetResolver(resources).resolve_base_commit(task))
    if tip_tree == change.base_tree or task.in_place:
        return None
    if conflicts := repository.merge_trees(change.base, tip_tree, change.tree).conflicts:
        return f"The base has moved, so conflicts in {', '.join(conflicts)} would go to the builder."
    return "The base has moved, so the checks would run again."
