import json

import pytest

from crucible.config.layers import get_saved_settings_path
from crucible.supervisor.conversation import Conversation
from crucible.ui.screens import show_equipment
from tests.ui.screens.driver import open_viewer


@pytest.fixture
async def equipment_viewer(environment, model, client):
    secret_settings = {"env": {"TOKEN": "secret-value"}}
    environment.configure(
        stations={"build": {"backend": "codex", **secret_settings}, "docs": {"disabled": True}},
        mcp={"files": {"command": "no-such-server", "args": ["secret-argument"], **secret_settings}},
        lsp={"python": {"command": "pylsp", "filetypes": ["py"]}},
    )
    environment.write_files(
        {
            "crucible.json": json.dumps(
                {"stations": {"review": {"model": "project-model"}, "audit": {"gate": True}}}
            )
        }
    )
    environment.load_project().record_trust()
    await client.reload_config()
    async with (
        Conversation(client) as conversation,
        open_viewer(show_equipment(client, conversation), (100, 40)) as viewer,
    ):
        yield viewer


async def test_items_show_status_without_secrets(equipment_viewer):
    await equipment_viewer.wait_for_text(
        "build +Missing", "docs +Disabled", "local +Ready", "gemini +Not set up", "LSP +python"
    )
    await equipment_viewer.send_keys("/build\r", "npm install -g @openai/codex", "ENV +TOKEN")
    await equipment_viewer.send_keys("/\x15mcp\r", "files +Down", "PROGRAM +no-such-server")
    assert "secret-" not in equipment_viewer.raw_output


async def test_only_edited_settings_are_saved_and_applied(equipment_viewer, client):
    await equipment_viewer.send_keys(
        "/build\rej\rlarge-model\rjjjj\r\x1590s\rjj\r", "model +edited large-model", "gate +edited yes"
    )
    await equipment_viewer.send_keys("q", "unsaved edits")
    await equipment_viewer.send_keys("s", "Saved", "large-model")
    expected_settings = {"model": "large-model", "timeout": "90s", "gate": True}
    assert json.loads(get_saved_settings_path().read_text()) == {"stations": {"build": expected_settings}}
    assert client.config.stations["build"].timeout == 90
    await equipment_viewer.send_keys("ej\r\x15\rs", "MODEL +default")
    assert client.config.stations["build"].model is None


async def test_invalid_edits_are_rejected_and_project_overrides_are_reported(
    environment, equipment_viewer, client
):
    environment.env["OPENAI_API_KEY"] = "sk-not-a-model"
    await equipment_viewer.send_keys("/review\rej\r\x15sk-not-a-model\r", "contains a secret")
    await equipment_viewer.send_keys("\x15user-model\rs", r"Saved, but(.|\n)*overrides(.|\n)*model")
    assert client.config.stations["review"].model == "project-model"
    original_content = get_saved_settings_path().read_bytes()
    await equipment_viewer.send_keys("/\x15audit\re", "Cannot edit station audit")
    await equipment_viewer.send_keys("/\x15build\rejjj\rs", "cannot run in plan")
    await equipment_viewer.send_keys("\rj\rmany\rs", "max_turns: should be a valid integer")
    environment.write_files({"crucible.json": json.dumps({"checks": {"new": "true"}})})
    await equipment_viewer.send_keys("\r\x155\rs", r"not\s+(┃ )?trusted")
    assert get_saved_settings_path().read_bytes() == original_content and environment.load_project().untrusted
