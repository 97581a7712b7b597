"""The slash commands that open a full-screen view."""

from collections.abc import Callable, Coroutine
from typing import Any

from crucible.errors import UsageError
from crucible.ui import screens
from crucible.ui.chat import task_commands
from crucible.ui.chat.menu import CompletionMenu
lazy from crucible.ui.chat.controller import ChatController


async def open_transcript(chat: ChatController, _: str) -> None:
    await chat.run_full_screen(lambda: screens.show_transcript(chat.client, chat.conversation.session_id))


async def open_task_board(chat: ChatController, _: str) -> None:
    await chat.run_full_screen(lambda: screens.show_tasks(chat.client))


async def open_equipment(chat: ChatController, _: str) -> None:
    await chat.run_full_screen(lambda: screens.show_equipment(chat.client, chat.conversation))


async def open_artifacts(chat: ChatController, task_id: str) -> None:
    selected_id = chat.client.queries.get_task(task_id).id if task_id else None
    await chat.run_full_screen(lambda: screens.show_artifacts(chat.client, selected_id))


async def open_diff(chat: ChatController, task_id: str) -> None:
    await _open_task_screen(chat, task_id, chat.show_diff)


async def open_files(chat: ChatController, task_id: str) -> None:
    await _open_task_screen(
        chat,
        task_id,
        lambda selected_id: chat.run_full_screen(lambda: screens.show_files(chat.client, selected_id)),
    )


async def _open_task_screen(
    chat: ChatController, task_id: str, show_screen: Callable[[str], Coroutine[Any, Any, None]]
) -> None:
    """Show `task_id`. If it is empty, show the only open task or the only task, or else open a picker."""
    if task_id:
        await show_screen(chat.client.queries.get_task(task_id).id)
        return
    open_items, recent_items = task_commands.list_open_task_items(chat), task_commands.list_task_items(chat)
    if not recent_items:
        raise UsageError("The project has no tasks.")
    if len(candidates := open_items or recent_items) == 1:
        await show_screen(candidates[0].value)
    else:
        chat.editor.open_picker(
            CompletionMenu(
                recent_items, lambda item: chat.run_action(lambda: show_screen(item.value)), "task"
            )
        )
