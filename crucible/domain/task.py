"""Tasks and their changes."""

import time
from dataclasses import field, replace
from typing import NamedTuple

from crucible.config.checks import Check
from crucible.config.schema import DeliveryMode
from crucible.config.task_spec import Priority, TaskSpec
from crucible.domain.attempt_summary import AttemptComparison
from crucible.domain.events import TaskState
from crucible.domain.evidence import Evidence, FileChange
from crucible.domain.risk_signal import RiskSignal
from crucible.domain.status_reason import StatusReason
from crucible.utils.frozen import frozen_dataclass

OPEN_STATES: tuple[TaskState, ...] = ("queued", "running", "waiting", "stuck")
DELIVERED_STATES: tuple[TaskState, ...] = ("proposed", "shipped", "done")


@frozen_dataclass
class TaskChange:
    """A task's latest snapshot, and how it differs from the base."""

    directory: str  # Where the executor has checked it out.
    base: str  # The commit that the change is measured from.
    base_tree: str
    snapshot: str
    tree: str
    files: tuple[FileChange, ...] = ()
    stale_docs: tuple[str, ...] = ()
    old_tests_tree: str | None = None  # The new code with the base's tests, if the change modifies them.
    new_tests_tree: str | None = None  # The old code with the change's tests, if it adds any.
    base_config_tree: str | None = None  # The change with the base's lint, type and coverage config.
    pinned_checks: dict[str, Check] = field(default_factory=dict)  # In place: detected at the start.
    removed_check_names: tuple[str, ...] = ()  # Detected checks whose directory the change deletes.
    added_checks: dict[str, Check] = field(default_factory=dict)  # Those of its new subprojects.
    uncommitted_paths: tuple[str, ...] = ()  # Some of the operator's files that the base excludes.
    risk_signals: tuple[RiskSignal, ...] = ()
    edited_test_paths: tuple[str, ...] = ()  # The base's test files that the change modifies or deletes.


@frozen_dataclass
class DeliveryRecord:
    mode: DeliveryMode
    commit: str
    branch: str = ""
    record: str = ""  # The head of the task's hash chain, as in the commit's trailer.
    url: str = ""  # The pull request's.
    number: int | None = None


@frozen_dataclass
class ReviewedChange:
    """Existing commits that a task evaluates and never edits or delivers."""

    base: str  # The merge base of `head` and the commit that the config comes from.
    head: str
    tree: str  # The tree of `head`.


@frozen_dataclass
class Task:
    id: str
    spec: TaskSpec
    state: TaskState = "queued"
    status_reason: StatusReason | None = None
    session_id: str | None = None
    key: str | None = None  # Idempotency key: creating a task twice with one key returns the first.
    operator_request: str = ""
    request_id: str = ""  # Shared by the tasks of one request or one plan.
    review: ReviewedChange | None = None
    parent_id: str | None = None  # Set while this is one of that task's competing attempts.
    comparison: AttemptComparison | None = None  # Set once this task's attempts have stopped.
    from_operator: bool = False  # The operator wrote the spec, not a model.
    auto_advance: bool = True  # If False, only stations that are requested by name run.
    requested_station: str | None = None  # Cleared once the station has run.
    requested_brief: str = ""
    canceled: bool = False  # Cleared only by the operator.
    branch: str | None = None  # The base and target branch. None on a detached HEAD.
    config_files: tuple[str, ...] = ()  # The project's config files at creation. All remain required.
    check_names: tuple[str, ...] = ()  # The checks that were in effect at creation.
    in_place: bool = False
    mode: DeliveryMode | None = None  # Overrides `delivery.mode`.
    change: TaskChange | None = None  # None until the task first runs.
    notes: tuple[str, ...] = ()  # Added by the operator, and included in every later brief.
    commit_message: str = ""  # If set, the delivery station writes none.
    delivery_attempts: tuple[DeliveryRecord, ...] = ()  # Written ahead, so a restart never delivers twice.
    delivery: DeliveryRecord | None = None
    result: str = ""  # Passed to dependent tasks.
    created: float = field(default_factory=time.time)

    @property
    def title(self) -> str:
        return self.spec.label

    @property
    def reason(self) -> str:
        """The status reason as text, with its actions as shell commands."""
        return str(self.status_reason or "")

    @property
    def unique_name(self) -> str:
        """The name of the worktree and the ref. Ids alone repeat when a repository gets a new database."""
        return f"{self.id}-{int(self.created * 1e6) % 16**6:06x}"

    @property
    def tree(self) -> str:
        return self.change.tree if self.change else ""

    @property
    def files(self) -> tuple[FileChange, ...]:
        return self.change.files if self.change else ()

    @property
    def risk_signals(self) -> tuple[RiskSignal, ...]:
        return self.change.risk_signals if self.change else ()


def require_change(task: Task) -> TaskChange:
    assert task.change is not None, f"{task.id} has not started"
    return task.change


@frozen_dataclass
class StationCallResult:
    task: Task | None  # None if the station ran on a copy of the checkout.
    evidence: Evidence | None  # None if the task stopped before the station ran.


class TaskRow(NamedTuple):
    """The columns that task lists show, read without decoding the task."""

    id: str
    title: str
    state: TaskState
    reason: str
    epic: str | None
    updated: float


class QueueEntry(NamedTuple):
    """The fields that scheduling needs, read without decoding the task."""

    number: int  # The task's index in creation order.
    id: str
    title: str
    state: TaskState
    priority: Priority = "normal"
    lane: str | None = None
    depends_on: tuple[str, ...] = ()
    allowed_paths: tuple[str, ...] = ()
    in_place: bool = False


def enable_auto_advance(task: Task) -> Task:
    """Return `task` set to follow its route again, after a cancellation or a call to one station."""
    return replace(task, canceled=False, auto_advance=True, requested_station=None)
