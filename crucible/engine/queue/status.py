"""Builds the JSON status report for `status`, the summary of `work` and the dashboard."""

import heapq
import time
from collections.abc import Mapping
from dataclasses import asdict

from crucible.domain.events import TaskState
from crucible.domain.task import DELIVERED_STATES, OPEN_STATES, QueueEntry, Task
from crucible.domain.usage import CostTotal
from crucible.engine.queue.scheduler import get_sort_key
from crucible.store import Store
from crucible.store.task_queries import TaskQueries
from crucible.utils.json import Json
from crucible.utils.text import truncate_to_line

DEFAULT_STATUS_ROW_LIMIT = 20
_SECONDS_PER_DAY = 24 * 3600
_MAX_RESULT_CHARACTERS = 200


def build_status_report(store: Store, limit: int | None = DEFAULT_STATUS_ROW_LIMIT) -> Json:
    """Truncate each list to `limit` rows, with full lengths in `totals`. Reconcile task states first."""
    queries = TaskQueries(store.database)
    undelivered = {entry.id: entry for entry in queries.list_entries((*OPEN_STATES, "discarded"))}
    groups = _group_open_entries(undelivered)
    # Without a limit, one bulk query is much faster than one query per row.
    preloaded_tasks = {} if limit else {task.id: task for task in store.tasks.list_by_state(OPEN_STATES)}
    listed_tasks = {
        name: [
            preloaded_tasks.get(entry.id) or store.tasks.get(entry.id)
            for entry in heapq.nsmallest(limit or len(group), group, key=get_sort_key)
        ]
        for name, group in groups.items()
    }
    epics = queries.count_states_by_epic()
    listed_epics = sorted(epics, key=lambda name: epics[name].keys().isdisjoint(OPEN_STATES))[:limit]
    one_day_ago = time.time() - _SECONDS_PER_DAY
    total_cost, last_day_cost = store.usage.get_cost(), store.usage.get_cost(since=one_day_ago)
    proposed_ids, proposed_count = queries.list_latest_ids(["proposed"], 0, limit)
    finished_ids, finished_count = queries.list_latest_ids(["shipped", "done"], one_day_ago, limit)
    totals = {"proposed": proposed_count, "finished": finished_count, "epics": len(epics)}
    return {
        "counts": store.tasks.count_by_state(),
        "totals": {name: len(group) for name, group in groups.items()} | totals,
        "running": [_build_running_row(store, task) for task in listed_tasks["running"]],
        "waiting": [_build_stopped_row(task) for task in listed_tasks["waiting"]],
        "stuck": [_build_stopped_row(task) for task in listed_tasks["stuck"]],
        "next": [_build_task_row(task) for task in listed_tasks["next"]],
        "blocked": [_build_blocked_row(task, undelivered) for task in listed_tasks["blocked"]],
        "proposed": [_build_stopped_row(store.tasks.get(task_id)) for task_id in proposed_ids],
        "finished": [_build_stopped_row(store.tasks.get(task_id)) for task_id in finished_ids],
        "epics": [_build_epic_row(queries, name, epics[name]) for name in listed_epics],
        "cost": {
            "total": total_cost.cost,
            "last_day": last_day_cost.cost,
            "unpriced": total_cost.unpriced_count,
            "last_day_unpriced": last_day_cost.unpriced_count,
        },
    }


def _group_open_entries(undelivered: Mapping[str, QueueEntry]) -> dict[str, list[QueueEntry]]:
    groups: dict[str, list[QueueEntry]] = {
        name: [] for name in ("running", "waiting", "stuck", "next", "blocked")
    }
    for entry in undelivered.values():
        if entry.state == "queued":
            groups["next" if undelivered.keys().isdisjoint(entry.depends_on) else "blocked"].append(entry)
        elif entry.state != "discarded":
            groups[entry.state].append(entry)
    return groups


def _build_task_row(task: Task) -> Json:
    return {
        "id": task.id,
        "title": task.title,
        "state": task.state,
        "priority": task.spec.priority,
        "lane": task.spec.lane,
        "status_reason": task.status_reason and asdict(task.status_reason),
    }


def _build_running_row(store: Store, task: Task) -> Json:
    dispatches = [
        dispatch for dispatch in store.dispatches.list_for_task(task.id) if dispatch.state == "running"
    ]
    return {
        **_build_task_row(task),
        "stations": [dispatch.station for dispatch in dispatches],
        "since": min((dispatch.started for dispatch in dispatches), default=None),
        "questions": [question.title for question in store.questions.list_open(task.id)],
        **_build_cost_fields(store.usage.get_cost(task_id=task.id)),
    }


def _build_stopped_row(task: Task) -> Json:
    result = truncate_to_line(task.result, _MAX_RESULT_CHARACTERS)
    url = task.delivery.url if task.delivery else ""
    return {**_build_task_row(task), "reason": task.reason, "result": result, "url": url}


def _build_blocked_row(task: Task, undelivered: Mapping[str, QueueEntry]) -> Json:
    blockers = (undelivered[task_id] for task_id in task.spec.depends_on if task_id in undelivered)
    blocked_by = [{"id": blocker.id, "state": blocker.state} for blocker in blockers]
    return {**_build_task_row(task), "blocked_by": blocked_by}


def _build_epic_row(queries: TaskQueries, name: str, counts: Mapping[TaskState, int]) -> Json:
    return {
        "name": name,
        "delivered": sum(counts.get(state, 0) for state in DELIVERED_STATES),
        "total": sum(counts.values()) - counts.get("discarded", 0),
        "counts": counts,
        **_build_cost_fields(queries.get_epic_cost(name)),
    }


def _build_cost_fields(total: CostTotal) -> Json:
    return {"cost": total.cost, "unpriced": total.unpriced_count}
