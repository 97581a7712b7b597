"""The slash commands that review a task's change and ship it."""

import re

from crucible.domain.operator_comment import OperatorComment
from crucible.errors import CrucibleError, UsageError
lazy from crucible.ui.chat.controller import ChatController
lazy from crucible.ui.screens.worktree_programs import edit_commit_message, open_in_editor

_SHIP_PATTERN = re.compile(r"""(?s)(\S+)(?:\s+(--edit)|\s+(?:-m|--message)\s+(["']?)(.+)\3)?""")
_COMMENT_PATTERN = re.compile(r"(?s)(\S+)\s+(?:([^\s:]+):(\d+):?\s+)?(.+)")


async def ship_task(chat: ChatController, arguments: str) -> None:
    if (match := _SHIP_PATTERN.fullmatch(arguments)) is None:
        raise UsageError("Usage: /ship TASK [-m MESSAGE | --edit]")
    task, message = chat.client.queries.get_task(match[1]), match[4]

    async def edit_message() -> None:
        nonlocal message
        message = await edit_commit_message(chat.client.queries.get_commit_message(task.id))

    if match[2]:
        await chat.run_full_screen(edit_message, raw=False)
    try:
        await chat.client.ship_task(task.id, tree=task.tree, message=message)
    except CrucibleError:
        if match[2] and message:
            chat.show_notice(f"The edited message was:\n{message}")
        raise


async def comment_on_task(chat: ChatController, arguments: str) -> None:
    if (match := _COMMENT_PATTERN.fullmatch(arguments)) is None:
        raise UsageError("Usage: /comment TASK [PATH:LINE] TEXT")
    comment = OperatorComment(match[4], match[2], int(match[3]) if match[3] else None)
    task = await chat.client.request_changes(match[1], [comment])
    await chat.client.advance_task(task.id)


def show_worktree_path(chat: ChatController, task_id: str) -> None:
    chat.show_notice(str(chat.client.queries.get_worktree_path(task_id)))


async def open_worktree(chat: ChatController, task_id: str) -> None:
    worktree = chat.client.queries.get_worktree_path(task_id)
    await chat.run_full_screen(lambda: open_in_editor(worktree), raw=False)
