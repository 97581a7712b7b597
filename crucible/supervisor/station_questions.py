"""Gives the supervisor the questions that builders ask while its calls wait."""

import asyncio
from collections.abc import Mapping

from crucible.domain.events import FeedEntry, Question
from crucible.engine.client import EngineClient
from crucible.supervisor.session import ActiveSession


async def forward_station_questions(client: EngineClient, sessions: Mapping[str, ActiveSession]) -> None:
    """Run until canceled. Without an operator, the call itself returns the question."""

    def handle_entry(entry: FeedEntry) -> None:
        event, session = entry.event, sessions.get(entry.session_id or "")
        if not (isinstance(event, Question) and event.is_from_station) or entry.sequence is None:
            return
        if session and session.inbox.has_running_calls and client.is_interactive:
            session.inbox.add_station_question(event)

    with client.subscribe(handle_entry):
        await asyncio.Event().wait()
