import json

from crucible.supervisor.history import StoredMessage


def test_stored_message_preserves_released_json_keys():
    released = {
        "content": {"parts": [{"text": "Hello."}], "role": "user"},
        "board": {"Open tasks": "T-1 queued: Fix add"},
        "prefix": "0123456789abcdef",
    }
    message = StoredMessage.model_validate_json(json.dumps(released))
    assert (message.status_sections, message.prefix_digest) == (released["board"], released["prefix"])
    assert json.loads(message.serialize()) == released
