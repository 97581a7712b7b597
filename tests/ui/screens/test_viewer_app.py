import random

import pytest

from crucible.domain.events import OperatorMessage, SupervisorMessage
from crucible.ui.screens import show_tasks
from tests.ui.screens.driver import open_viewer


@pytest.mark.parametrize("size", [(24, 6), (44, 12), (120, 9)])
async def test_random_keys_in_small_window_raise_no_errors(
    environment, client, store, create_task_from_checkout, size
):
    environment.write_files({"宽/字 e\u0301.py": "名字 = '😀'\t# 宽\n" * 30, "calc.py": ""})
    task = await create_task_from_checkout(title="宽字符 \x1b[31m title")
    store.artifacts.write(task.id, "report.md", "| a | b |\n|---|---|\n| 宽 | 2 |\n")
    for event in (OperatorMessage("宽" * 90, task_id=task.id), SupervisorMessage("", task_id=task.id)):
        await client.publish(event)
    keys = [*"jkfbdugGnpv[] JK\r\x04", "/z\r", "/\x15\r"]
    prompt_keys = {"f": "v", "d": "\r"}  # By screen, the key after which one `q` would not close it.
    random_generator = random.Random(1)
    async with open_viewer(show_tasks(client), size) as viewer:
        for key, title in (("d", "DIFF"), ("f", "FILES"), ("a", "ARTIFACTS"), ("l", "LOG")):
            await viewer.send_keys(key, title)
            for random_key in random_generator.choices(
                [candidate for candidate in keys if candidate != prompt_keys.get(key)], k=20
            ):
                previous_length = len(viewer.raw_output)
                await viewer.send_keys(random_key)
                await viewer.wait_until(
                    lambda previous_length=previous_length: len(viewer.raw_output) > previous_length
                )
            await viewer.send_keys("q", "TASKS")
        assert "\x1b[31m" not in viewer.raw_output
