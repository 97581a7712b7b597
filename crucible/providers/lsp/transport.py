"""The LSP framing of JSON-RPC messages. pygls is not used, because it rejects pylsp's responses."""

import asyncio
import json
import re

from crucible.processes import ChildProcess
from crucible.processes.child import MAX_LINE_BYTES
from crucible.processes.jsonrpc import parse_json_object
from crucible.providers.health import describe_exit
from crucible.providers.lsp.types import LspError
from crucible.utils.json import Json
from crucible.utils.text import truncate_to_line

_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: *(\d{1,12})", re.IGNORECASE)


class LspTransport:
    def __init__(self, child: ChildProcess) -> None:
        self._child = child
        self._header = b""  # Saved between calls, because reading the body may be cancelled.

    def send_message(self, message: Json) -> None:
        body = json.dumps(message)  # The output is ASCII, so its length is the byte count.
        self._child.write_stdin(f"Content-Length: {len(body)}\r\n\r\n{body}")

    async def receive_message(self) -> Json:
        """Return the next message. Raises `ConnectionError` at end of file or for invalid output."""
        stdout = self._child.stdout
        try:
            self._header = self._header or await stdout.readuntil(b"\r\n\r\n")
            if (length := _CONTENT_LENGTH_PATTERN.search(self._header)) and int(length[1]) <= MAX_LINE_BYTES:
                body = await stdout.readexactly(int(length[1]))
                self._header = b""
                if message := parse_json_object(body):
                    return message
        except asyncio.IncompleteReadError:
            raise ConnectionError(await describe_exit(self._child)) from None
        except asyncio.LimitOverrunError:
            pass
        raise ConnectionError("the output is not a valid LSP message")

    def build_exception(self, error: Json) -> LspError:
        message = truncate_to_line(str(error.get("message")))
        return LspError(f"The language server rejected the request: {message}.", "Use grep instead.")
