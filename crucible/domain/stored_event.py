"""An event as the event log stores it."""

import json
from typing import NamedTuple

from crucible.domain.events import EVENT_TYPES, Event
from crucible.domain.serialization import decode_json


class StoredEvent(NamedTuple):
    sequence: int
    time: float
    data: str
    hash: str  # Empty if the event belongs to no task.

    @property
    def event(self) -> Event:
        return decode_event(self.data)


def decode_event(data: str) -> Event:
    """Parse a stored event. Raise ValueError if `data` is not a valid event."""
    match json.loads(data):
        case {"type": str(event_type)} if event_type in EVENT_TYPES:
            return decode_json(EVENT_TYPES[event_type], data)
    raise ValueError('The event has a missing or unknown "type" field.')
