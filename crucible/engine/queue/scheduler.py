"""Selects the next task by dependencies, priority, lanes and scopes. It performs no I/O."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Literal, get_args

from crucible.config.task_spec import Priority
from crucible.domain.task import DELIVERED_STATES, QueueEntry

type SchedulerClaim = tuple[Literal["lane", "path", "checkout"], str]  # A resource that running tasks hold.
type QueueSortKey = tuple[int, int, str]
_RANK_BY_PRIORITY = {priority: rank for rank, priority in enumerate(get_args(Priority))}


def get_sort_key(entry: QueueEntry) -> QueueSortKey:
    """Return a key that sorts by priority, then by creation order."""
    return _RANK_BY_PRIORITY[entry.priority], entry.number, entry.id


class Scheduler:
    """An incremental scheduler, which never rescans all tasks.

    A ready task that conflicts with a claim moves to that claim's heap. A heap is skipped while its claim
    is held, so 10,000 tasks in one full lane cost no more than one.
    """

    def __init__(self, lane_limits: Mapping[str, int], do_paths_overlap: Callable[[str, str], bool]) -> None:
        self._lane_limits = lane_limits
        self._do_paths_overlap = do_paths_overlap
        self._undelivered: dict[str, QueueEntry] = {}
        self._dependent_ids: defaultdict[str, set[str]] = defaultdict(set)
        self._unmet_dependency_counts: Counter[str] = Counter()
        self._requested_ids: set[str] = set()
        self._running: dict[str, QueueEntry] = {}
        self._heaps: dict[SchedulerClaim | None, list[QueueSortKey]] = {}  # None: no known conflict.

    def update_task(self, entry: QueueEntry, *, is_requested: bool = False) -> None:
        """Record a task's state. Only a requested task can be claimed. Unknown tasks count as delivered."""
        self._set_delivered(entry, entry.state in DELIVERED_STATES)
        self._running.pop(entry.id, None)
        self._requested_ids.discard(entry.id)
        if entry.state == "running":
            self._running[entry.id] = entry
        elif is_requested:
            self._requested_ids.add(entry.id)
            self._enqueue_if_ready(entry.id)

    def claim_next_task(self) -> QueueEntry | None:
        """Return the first ready task that conflicts with no running task, and mark it as running."""
        held_claims = self._get_held_claims()
        while heads := [(heap[0], claim) for claim, heap in self._heaps.items() if claim not in held_claims]:
            sort_key, claim = min(heads, key=lambda head: head[0])
            heapq.heappop(self._heaps[claim])
            if not self._heaps[claim]:
                del self._heaps[claim]
            if not self._is_ready(task_id := sort_key[2]):
                continue
            entry = self._undelivered[task_id]
            if conflict := self._find_conflict(entry, held_claims):
                heapq.heappush(self._heaps.setdefault(conflict, []), sort_key)
            else:
                self.update_task(entry._replace(state="running"))
                return entry
        return None

    def is_blocked_by_running_task(self) -> bool:
        """Return whether a requested task may become claimable when a running task ends."""
        if any(self._is_ready(task_id) for heap in self._heaps.values() for _, _, task_id in heap):
            return True
        return any(
            not self._requested_ids.isdisjoint(self._dependent_ids[task_id]) for task_id in self._running
        )

    def get_blocking_task_ids(self) -> set[str]:
        """Return the undelivered dependencies of the requested tasks."""
        dependency_ids = {*self._undelivered[task_id].depends_on for task_id in self._requested_ids}
        return dependency_ids & self._undelivered.keys()

    @property
    def running_tasks(self) -> list[QueueEntry]:
        return list(self._running.values())

    @property
    def requested_task_ids(self) -> frozenset[str]:
        return frozenset(self._requested_ids)

    def _set_delivered(self, entry: QueueEntry, is_delivered: bool) -> None:
        if is_delivered == (entry.id not in self._undelivered):
            return
        if is_delivered:
            del self._undelivered[entry.id]
        else:
            self._unmet_dependency_counts[entry.id] = sum(
                dependency_id in self._undelivered for dependency_id in entry.depends_on
            )
            self._undelivered[entry.id] = entry
            for dependency_id in entry.depends_on:
                self._dependent_ids[dependency_id].add(entry.id)
        for dependent_id in self._dependent_ids.get(entry.id, ()):
            self._unmet_dependency_counts[dependent_id] += -1 if is_delivered else 1
            self._enqueue_if_ready(dependent_id)

    def _is_ready(self, task_id: str) -> bool:
        return task_id in self._requested_ids and not self._unmet_dependency_counts[task_id]

    def _enqueue_if_ready(self, task_id: str) -> None:
        """Deletion is lazy: a stale key stays in its heap until it is popped."""
        if self._is_ready(task_id):
            heapq.heappush(self._heaps.setdefault(None, []), get_sort_key(self._undelivered[task_id]))

    def _get_held_claims(self) -> set[SchedulerClaim]:
        running = self._running.values()
        counts_by_lane = Counter(entry.lane for entry in running)
        claims: set[SchedulerClaim] = {
            ("lane", lane) for lane, limit in self._lane_limits.items() if counts_by_lane[lane] >= limit
        }
        claims.update(("path", pattern) for entry in running for pattern in entry.allowed_paths)
        claims.update(("checkout", "") for entry in running if entry.in_place)
        return claims

    def _find_conflict(self, entry: QueueEntry, held_claims: set[SchedulerClaim]) -> SchedulerClaim | None:
        for claim in held_claims:
            match claim:
                case ("lane", lane) if lane == entry.lane:
                    return claim
                case ("checkout", _) if entry.in_place:
                    return claim
                case ("path", pattern):
                    if any(self._do_paths_overlap(pattern, path) for path in entry.allowed_paths):
                        return claim
        return None
