"""Renders suggested actions as the chat's slash commands."""

import shlex
from dataclasses import replace

from crucible.actions import SuggestedAction, format_shell_command, format_with_actions
from crucible.domain.events import Event, Notice, TaskChanged
from crucible.domain.status_reason import StatusReason


def format_slash_command(action: SuggestedAction) -> str:
    match action.name:
        case "answer":  # The chat has no slash command for this.
            return format_shell_command(action)
        case "list":
            return "/tasks"
        case "skip":
            return f"/skip {action.task_id} {shlex.quote(action.argument)} WHY"
    return f"/{action.name} {action.task_id} {action.argument}".rstrip()


def format_chat_reason(reason: StatusReason | None) -> str:
    return format_with_actions(reason.message, reason.actions, format_slash_command) if reason else ""


def format_event_actions(event: Event) -> Event:
    """Return `event` with its suggested actions included in its text as slash commands."""
    if isinstance(event, TaskChanged) and event.status_reason:
        return replace(event, reason=format_chat_reason(event.status_reason))
    if isinstance(event, Notice) and event.actions:
        text = format_with_actions(event.text, event.actions, format_slash_command)
        return replace(event, text=text, actions=())
    return event
