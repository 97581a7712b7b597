"""One consumer's view of the queue, synchronized with every process's changes to the store."""

from collections.abc import Collection, Iterator
from itertools import islice

from crucible.config.project import Project
from crucible.domain.task import OPEN_STATES, QueueEntry
from crucible.engine.approvals.broker import ApprovalBroker
from crucible.engine.queue.path_overlap import PathOverlapDetector
from crucible.engine.queue.scheduler import Scheduler
from crucible.git.repository import Repository
from crucible.store import Store
from crucible.store.task_queries import TaskQueries

UNDELIVERED_STATES = (*OPEN_STATES, "discarded")


class QueueState:
    def __init__(
        self, project: Project, store: Store, broker: ApprovalBroker, lanes: Collection[str] = ()
    ) -> None:
        self._store = store
        self._queries = TaskQueries(store.database)
        self._broker = broker
        self._lanes = lanes
        self._claimed_task_ids: set[str] = set()
        self._unanswered_question_ids: set[int] = set()  # Rerunning their tasks would only repeat them.
        self._entries: dict[str, QueueEntry] = {}
        self._last_sequence = store.events.get_last_sequence()
        self.scheduler = Scheduler(
            project.config.limits.lanes, PathOverlapDetector(Repository(project.root, project.data_dir))
        )
        for entry in self._queries.list_entries(UNDELIVERED_STATES):
            self._update_entry(entry)

    def load_changes(self) -> None:
        """Read the store directly, because the feed can lag behind another process's claim."""
        previous_sequence, self._last_sequence = self._last_sequence, self._store.events.get_last_sequence()
        if self._last_sequence > previous_sequence:
            for entry in self._queries.list_changed_entries(previous_sequence):
                self._update_entry(entry)

    def claim_next_task(self) -> QueueEntry | None:
        if entry := self.scheduler.claim_next_task():
            self._claimed_task_ids.add(entry.id)
        return entry

    def release_task(self, task_id: str, *, can_restart: bool = True) -> None:
        """End the claim on a task. If `can_restart` is False, skip the task until it changes."""
        self._claimed_task_ids.discard(task_id)
        self._unanswered_question_ids.update(
            question.id for question in self._store.questions.list_open(task_id)
        )
        entry = self._entries[task_id]._replace(state=self._store.tasks.get(task_id).state)
        self._update_entry(entry, can_start=can_restart)

    def simulate_waves(self, job_limit: int) -> Iterator[list[QueueEntry]]:
        """Yield the groups in which tasks would start if all took equally long and none failed."""
        wave = [entry for entry in self._entries.values() if entry.state == "running"]
        while True:
            for entry in wave:
                self.scheduler.update_task(entry._replace(state="done"))
            if not (wave := list(islice(iter(self.scheduler.claim_next_task, None), job_limit))):
                return
            yield wave

    def list_externally_running_tasks(self) -> list[str]:
        """Return the ids of other processes' running tasks in the selected lanes that need no answer."""
        return [
            entry.id
            for entry in self.scheduler.running_tasks
            if entry.id not in self._claimed_task_ids
            and self._is_in_selected_lane(entry)
            and not self._store.questions.list_open(entry.id)
        ]

    def list_stopped_tasks(self) -> list[QueueEntry]:
        """Return the tasks in the selected lanes that only the operator can resume."""
        return [
            entry
            for entry in self._entries.values()
            if entry.state in ("waiting", "stuck") and self._is_in_selected_lane(entry)
        ]

    def _update_entry(self, entry: QueueEntry, *, can_start: bool = True) -> None:
        self._entries[entry.id] = entry
        if entry.id not in self._claimed_task_ids:
            is_requested = can_start and self._is_in_selected_lane(entry) and self._can_advance(entry)
            self.scheduler.update_task(entry, is_requested=is_requested)
            return
        # In an interactive session a waiting task resumes automatically, so it retains its lane and scope.
        will_resume = entry.state == "waiting" and self._broker.is_interactive
        if entry.state not in ("queued", "running") and not will_resume:
            self.scheduler.update_task(entry)

    def _is_in_selected_lane(self, entry: QueueEntry) -> bool:
        return not self._lanes or entry.lane in self._lanes

    def _can_advance(self, entry: QueueEntry) -> bool:
        if entry.state != "waiting":
            return entry.state == "queued"
        return any(
            self._broker.is_interactive or self._broker.find_preapproval(question, None)
            for question in self._store.questions.list_open(entry.id)
            if question.id not in self._unanswered_question_ids
        )
