"""The sections of a brief that state what a task must do, and how it relates to other tasks."""

from collections.abc import Iterator

from crucible.domain.task import Task
from crucible.engine.steps.brief_format import BriefSection, format_bullets, format_quote, format_task_name
from crucible.prompts import load_prompt
from crucible.rules.scope import list_forbidden_paths
from crucible.rules.task_progress import TaskProgress
from crucible.store import Store
from crucible.store.task_queries import TaskQueries
from crucible.utils.text import format_code_block

_MAX_SIBLING_DISTANCE = 15
_MAX_LISTED_PATHS = 30


def iterate_request_sections(store: Store, progress: TaskProgress) -> Iterator[BriefSection]:
    task, spec = progress.task, progress.task.spec
    yield "Goal", _format_goal(task)
    yield "Acceptance", format_bullets(spec.acceptance)
    siblings = _format_siblings(store, task)
    if task.operator_request.strip() not in ("", (spec.goal or "").strip()):
        introduction = load_prompt("briefs/shared_request" if siblings else "briefs/request")
        yield "The operator's original request", f"{introduction}\n\n{format_quote(task.operator_request)}"
    yield "Other tasks of the same request", siblings
    scope = [
        f"Change only: {', '.join(spec.allowed_paths)}" if spec.allowed_paths else "",
        f"Never change: {', '.join(forbidden)}"
        if (forbidden := list_forbidden_paths(task, progress.config))
        else "",
        "Existing tests may change where the goal calls for it. The operator will see which."
        if spec.changes_tests
        else "",
        f"The base is the branch {spec.base}." if spec.base else "",
    ]
    yield "Scope", format_bullets(filter(None, scope))
    if spec.predecessor_id:
        predecessor = store.tasks.get(spec.predecessor_id)
        relation = "reverts" if spec.revert else "follows"
        yield (
            f"{format_task_name(predecessor)}, which this task {relation}",
            _format_predecessor(store, predecessor),
        )
    for other in map(store.tasks.get, spec.depends_on):
        if other.id != spec.predecessor_id:
            yield (
                f"The result of {format_task_name(other)}, which this depends on",
                format_quote(other.result),
            )


def _format_goal(task: Task) -> str:
    if task.spec.revert:
        return load_prompt("goals/revert", task_id=task.spec.revert)
    return (
        task.spec.goal or f"This command made the change:\n\n{format_code_block(task.spec.run or '', 'sh')}"
    )


def _format_siblings(store: Store, task: Task) -> str:
    if not task.request_id:
        return ""
    rows = TaskQueries(store.database).list_sibling_rows(task, _MAX_SIBLING_DISTANCE)
    titles = "\n".join(f"{row.id}: {row.title}" for row in rows if row.id not in task.spec.depends_on)
    return titles and load_prompt("briefs/siblings", titles=format_quote(titles))


def _format_predecessor(store: Store, task: Task) -> str:
    """Describe `task` as context: what was asked of it, what it changed and what it left open."""
    evidence, paths = store.tasks.list_evidence(task.id), [file.path for file in task.files]
    last_verdicts = {item.name: item for item in evidence if item.kind == "verdict"}
    remarks = [
        *task.notes,
        *(item.detail for item in evidence if item.kind in ("approval", "comment") and item.detail),
    ]
    diff_command = f"git diff {task.change.base_tree} {task.tree}" if task.change and paths else ""
    parts = {
        "Its goal": format_quote("\n".join([task.spec.text, format_bullets(task.spec.acceptance)])),
        "The operator's remarks on it": format_quote("\n\n".join(dict.fromkeys(remarks))),
        "Its result": format_quote(task.result),
        f"The files that it changed (`{diff_command}`)": format_bullets(paths[:_MAX_LISTED_PATHS]),
        "Its judges' remaining findings": format_bullets(
            str(finding) for verdict in last_verdicts.values() for finding in verdict.findings
        ),
    }
    introduction = f"That task is {task.state}. It is context, and adds no requirement to the goal above."
    return "\n\n".join([introduction, *(f"{label}:\n\n{text}" for label, text in parts.items() if text)])
