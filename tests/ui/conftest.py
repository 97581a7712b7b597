import json
import queue
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.terminal import PseudoTerminal
from tests.ui.chat_helpers import reply_as_supervisor


@pytest.fixture
def model(environment, server):
    """The fake model server, configured as the supervisor's provider."""
    server.policy = reply_as_supervisor
    models = [{"id": name, "context_window": 100_000} for name in ("big", "other")]
    environment.configure(
        providers={"local": {"type": "openai-compat", "base_url": f"{server.url}/v1", "models": models}}
    )
    return server


@pytest.fixture
def start_chat(environment, scripted_project, model):
    """A function that starts the chat and waits until the pattern `ready` is displayed."""
    with ExitStack() as stack:

        def start_terminal(*args, ready="local/", **options):
            terminal = stack.enter_context(PseudoTerminal(environment, *args, **options))
            terminal.wait_for_text(ready)
            return terminal

        yield start_terminal


class ChunkStreamHandler(BaseHTTPRequestHandler):
    """Streams each chunk that the test puts in `server.chunks`, until it gets None."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for chunk in iter(self.server.chunks.get, None) if "tools" in request else ["A title"]:
            self._send_choice({"delta": {"content": chunk}})
        self._send_choice({"delta": {}, "finish_reason": "stop"})

    def _send_choice(self, choice):
        self.wfile.write(f"data: {json.dumps({'choices': [{'index': 0, **choice}]})}\n\n".encode())


@pytest.fixture
def stream_chunk(environment):
    """A function that makes the supervisor's model stream one chunk."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ChunkStreamHandler) as server:
        server.chunks = queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        environment.configure(
            providers={"local": {"type": "openai-compat", "base_url": url, "models": [{"id": "big"}]}}
        )
        yield server.chunks.put
        server.chunks.put(None)
        server.shutdown()
