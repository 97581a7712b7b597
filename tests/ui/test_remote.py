"""Tests the pure parts of the chat's client and launcher."""

from types import SimpleNamespace

import pytest

from crucible.config.background_processes import BackgroundProcess
from crucible.ui.remote.launcher import select_server
from crucible.ui.remote.protocol import MessageDecoder, MessageType, encode_message
from crucible.ui.remote.startup_echo import StartupEcho

SERVERS = [
    BackgroundProcess("old", "session", 1, "1", "/data", 10, "", ("aa11", "cc33")),
    BackgroundProcess("new", "session", 2, "1", "/data", 20, "", ("aa22",)),
    BackgroundProcess("attached", "session", 3, "1", "/data", 30, "", ("bb11",), terminal_count=1),
]


@pytest.mark.parametrize(
    ("mode", "session_id", "latest_session", "expected_id"),
    [
        ("new", None, None, None),
        ("new", "cc", None, "old"),
        ("attach", "aa", None, None),
        ("attach", "", None, None),
        ("attach", None, None, "new"),
        ("continue", None, ("bb11", 40), "attached"),
        ("continue", None, ("dd44", 40), None),
        ("continue", None, ("dd44", 15), "new"),
        ("continue", None, None, "new"),
    ],
)
def test_launcher_selects_the_server_of_the_requested_session(mode, session_id, latest_session, expected_id):
    latest = latest_session and SimpleNamespace(id=latest_session[0], updated=latest_session[1])
    server = select_server(SERVERS, mode, session_id, lambda: latest)
    assert (server and server.id) == expected_id


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_messages_are_decoded_whatever_the_read_boundaries(chunk_size):
    messages = [(MessageType.INPUT, b"abc"), (MessageType.RESIZE, b""), (MessageType.OUTPUT, bytes(300))]
    data, decoder = b"".join(encode_message(*message) for message in messages), MessageDecoder()
    chunks = (data[start : start + chunk_size] for start in range(0, len(data), chunk_size))
    assert [*decoder.decode_messages(chunk) for chunk in chunks] == messages


def test_startup_echo_edits_text_omits_control_sequences_and_quits_only_when_empty():
    echo = StartupEcho()
    echo.handle_input("one\rtwx\x7fo\x1b[A\x1b[200~ é\x07\x1b[201~")
    assert "❯ one ⏎ two é\x1b" in echo.render_row(80)
    assert "❯ two é\x1b" in echo.render_row(8)
    echo.handle_input("\x03")
    assert not echo.is_quit_requested and "two" not in echo.render_row(80)
    echo.handle_input("\x03")
    assert echo.is_quit_requested
