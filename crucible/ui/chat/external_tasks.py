"""Displays the tasks that other processes, such as `crucible work`, are running."""

import asyncio
import time
from dataclasses import replace

from crucible.domain.events import DispatchEnded, DispatchStarted, Event, Question, TaskChanged
lazy from crucible.ui.chat.controller import ChatController

_LIVENESS_INTERVAL_SECONDS = 3
_CARD_ACTIVITY = "Running in another Crucible process"  # Streamed activity does not cross processes.


class ExternalTaskTracker:
    def __init__(self, chat: ChatController) -> None:
        self._chat = chat
        self._state = chat.state
        self._running_ids: set[str] = set()
        self._is_watching_owners = False

    def load_running_task(self, task_id: str) -> None:
        """Rebuild the route and the cards of a task that was running before the chat opened."""
        clock_offset = time.monotonic() - time.time()
        for stored in self._chat.client.queries.list_task_events(task_id):
            if isinstance(event := stored.event, TaskChanged | DispatchStarted | DispatchEnded):
                self._state.apply_event(event, stored.time + clock_offset)
                self._track_event(task_id, event)

    def handle_external_event(self, event: Event) -> None:
        """Display a task's event. Another process's conversation and questions stay in that process."""
        if event.task_id is None or isinstance(event, Question):
            return
        if isinstance(event, TaskChanged) and event.state == "waiting":
            event = replace(event, at=())  # No dialog displays this gate, so the scrollback must.
        session = self._state.session
        self._chat.handle_event(event)
        self._state.session = session  # Its dispatches do not add to this session's cost.
        self._track_event(str(event.task_id), event)

    def release_task(self, task_id: str) -> None:
        """Stop tracking `task_id`, and remove its cards: a killed process publishes no `DispatchEnded`."""
        if task_id in self._running_ids:
            self._running_ids.remove(task_id)
            self._state.cards = {
                key: card for key, card in self._state.cards.items() if card.task_id != task_id
            }

    def _track_event(self, task_id: str, event: Event) -> None:
        match event:
            case DispatchStarted() if card := self._state.cards.get(event.dispatch_id):
                card.state, card.activity = "Running", _CARD_ACTIVITY
            case TaskChanged(state="running"):
                self._running_ids.add(task_id)
                if not self._is_watching_owners:
                    self._is_watching_owners = True
                    self._chat.run_action(self._watch_owners)
            case TaskChanged():
                self.release_task(task_id)
                if event.state == "queued":  # The QUEUED row lists only the tasks that this chat will run.
                    self._state.tasks.pop(task_id, None)

    async def _watch_owners(self) -> None:
        """Requeue the tasks of a killed process. Only their released locks reveal that it has exited."""
        try:
            while self._running_ids and not self._chat.is_exiting:
                await asyncio.sleep(_LIVENESS_INTERVAL_SECONDS)
                await self._chat.client.reconcile_task_states()
        finally:
            self._is_watching_owners = False
