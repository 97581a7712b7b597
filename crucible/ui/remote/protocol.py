"""The messages between a client and a session server: a type byte, a length and a payload."""

import struct
from enum import IntEnum
from typing import NamedTuple
lazy import json

_HEADER = struct.Struct("!BI")


class MessageType(IntEnum):
    # From the client.
    INPUT = 1  # The bytes of one read from the terminal.
    RESIZE = 2
    PROGRAM_RESULT = 3  # JSON: `exit_code`, or `errno` if the program did not start.
    # From the server.
    OUTPUT = 4  # The bytes of one frame.
    RUN_PROGRAM = 5  # JSON: `argv` and `cwd`.
    EXIT = 6  # JSON: `exit_code`, and `error`, which the client prints.


class TerminalMessage(NamedTuple):
    type: MessageType
    payload: bytes


def encode_message(message_type: MessageType, payload: bytes = b"") -> bytes:
    return _HEADER.pack(message_type, len(payload)) + payload


def encode_json_message(message_type: MessageType, **values: object) -> bytes:
    return encode_message(message_type, json.dumps(values).encode())


class MessageDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def decode_messages(self, data: bytes) -> list[TerminalMessage]:
        """Return the messages that `data` completes."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER.size:
            message_type, length = _HEADER.unpack_from(self._buffer)
            if len(self._buffer) < (end := _HEADER.size + length):
                break
            messages.append(
                TerminalMessage(MessageType(message_type), bytes(self._buffer[_HEADER.size : end]))
            )
            del self._buffer[:end]
        return messages
