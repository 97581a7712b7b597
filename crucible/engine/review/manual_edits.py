"""Captures a stopped task's worktree, and records which edits a person made in it."""

from crucible.domain.evidence import Evidence
from crucible.domain.task import Task
from crucible.engine.resources import ProjectResources
from crucible.engine.task_recorder import TaskRecorder, get_operator_name
from crucible.engine.task_workspaces import TaskWorkspaces


async def capture_stopped_task(
    resources: ProjectResources, recorder: TaskRecorder, workspaces: TaskWorkspaces, task: Task
) -> Task:
    """Return `task` with its current files. The caller holds the task's lock."""
    captured = await workspaces.capture(task)
    if task.tree not in ("", captured.tree) and _was_last_output_recorded(resources, task):
        edit = Evidence("edit", "worktree", captured.tree, "passed", key=task.tree, by=get_operator_name())
        await recorder.add_evidence(task.id, [edit])
    return captured


def _was_last_output_recorded(resources: ProjectResources, task: Task) -> bool:
    """Return False if the edits may be those of a station or a command whose process was killed."""
    if dispatches := resources.store.dispatches.list_for_task(task.id):
        return dispatches[-1].has_result
    return resources.load_progress(task.id).last_write_index >= 0
