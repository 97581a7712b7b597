"""The slash commands that select the session, the model and the appearance. The last two are saved."""

import time
from collections.abc import Sequence
from dataclasses import replace

from crucible.config.layers import save_settings
from crucible.domain.events import Notice
from crucible.errors import UsageError
from crucible.providers.model_selection import list_available_models, select_model
from crucible.ui.chat.menu import CompletionItem, CompletionMenu
from crucible.ui.chat.recap import show_recap
from crucible.ui.progress.panel import ActionCoroutine
from crucible.ui.render.cards import SPINNERS
from crucible.ui.render.theme import THEMES
from crucible.ui.setup.first_run import run_setup
from crucible.utils.text import format_count, truncate_to_line
lazy from crucible.ui.chat.controller import ChatController


def list_session_items(chat: ChatController) -> list[CompletionItem]:
    def format_detail(session_id: str, updated_at: float, message_count: int) -> str:
        timestamp = time.strftime("%b %d %H:%M", time.localtime(updated_at))
        return f"{timestamp} · {format_count(message_count, 'message')} · {session_id}"

    sessions = chat.client.sessions.list_recent_sessions(200)
    return [
        CompletionItem(
            session.id,
            session.title or session.id,
            format_detail(session.id, session.updated, session.messages),
        )
        for session in sessions
    ]


def list_model_items(chat: ChatController) -> list[CompletionItem]:
    return [
        CompletionItem(model.ref, detail=f"{model.context_window // 1000:,}k · {model.payer}")
        for model in list_available_models(chat.client.config)
    ]


def list_theme_items(_: ChatController) -> list[CompletionItem]:
    return [
        CompletionItem(name, detail="For a light terminal" if name == "clean-room" else "") for name in THEMES
    ]


def list_spinner_items(_: ChatController) -> list[CompletionItem]:
    return [CompletionItem(name, detail="  ".join(frames)) for name, frames in SPINNERS.items()]


async def start_new_session(chat: ChatController, _: str) -> None:
    await chat.conversation.switch_session(None)
    chat.client.emit(Notice("Started a new session."))


def switch_session(chat: ChatController, session_id: str) -> ActionCoroutine | None:
    if session_id:
        return _open_session(chat, session_id)
    if not (items := list_session_items(chat)):
        raise UsageError("The project has no sessions.", "Send a message to start one.")
    menu = CompletionMenu(
        items, lambda item: chat.run_action(lambda: _open_session(chat, item.value)), "session"
    )
    chat.editor.open_picker(menu, chat.conversation.session_id)
    return None


async def _open_session(chat: ChatController, session_id: str) -> None:
    await chat.conversation.switch_session(session_id)
    for attached_chat in chat.session.chats:
        show_recap(attached_chat)


async def rename_session(chat: ChatController, title: str) -> None:
    title = truncate_to_line(title)
    if not (chat.state.session and chat.client.sessions.find_session(chat.conversation.session_id)):
        raise UsageError("There is no session to rename.", "Send a message to start one.")
    await chat.client.sessions.rename_session(chat.conversation.session_id, title)
    chat.client.emit(replace(chat.state.session, title=title))
    chat.show_notice(f"Renamed the session to: {title}")


async def summarize_session(chat: ChatController, _: str) -> None:
    await chat.conversation.summarize_history()


def switch_model(chat: ChatController, model_reference: str) -> None:
    if not model_reference:
        chat.editor.open_picker(
            CompletionMenu(list_model_items(chat), lambda item: switch_model(chat, item.value), "model"),
            chat.conversation.model,
        )
        return
    chat.conversation.set_model(model_reference)
    provider, _, name = chat.conversation.model.partition("/")
    save_settings({"models": {"large": {"provider": provider, "model": name}}})
    chat.show_notice(f"The supervisor model is now {chat.conversation.model}.")


async def run_provider_setup(chat: ChatController, _: str) -> None:
    async def configure_provider() -> None:
        if await run_setup(chat.client.project):
            await chat.client.reload_config()
            chat.conversation.set_model(select_model(chat.client.config, "large").ref)
            chat.show_notice(f"The supervisor model is now {chat.conversation.model}.")

    await chat.run_full_screen(configure_provider)


def select_theme(chat: ChatController, name: str) -> None:
    _select_tui_option(chat, "theme", list_theme_items(chat), name, chat.tui_options.theme)


def select_spinner(chat: ChatController, name: str) -> None:
    _select_tui_option(chat, "spinner", list_spinner_items(chat), name, chat.tui_options.spinner)


def toggle_compact_cards(chat: ChatController, _: str) -> None:
    _save_tui_option(chat, "compact_mode", not chat.tui_options.compact_mode)
    chat.flash_message(f"Cards now use {'one line' if chat.tui_options.compact_mode else 'two lines'}.")


def _select_tui_option(
    chat: ChatController, key: str, items: Sequence[CompletionItem], name: str, current_value: str
) -> None:
    """Set `options.tui.<key>` to `name`. If `name` is empty, open a picker that previews each value."""
    names = [item.value for item in items]
    if name.lower() in names:
        _save_tui_option(chat, key, name.lower())
    elif name:
        raise UsageError(f"Unknown {key} {name!r}.", f"Valid values: {', '.join(names)}.")
    else:
        menu = CompletionMenu(items, lambda item: _save_tui_option(chat, key, item.value), key)
        menu.on_preview = lambda item: chat.update_tui_options({key: item.value if item else current_value})
        chat.editor.open_picker(menu, current_value)


def _save_tui_option(chat: ChatController, key: str, value: str | bool) -> None:
    chat.update_tui_options({key: value})
    save_settings({"options": {"tui": {key: value}}})
    chat.run_action(lambda: _warn_if_overridden(chat, key, value))


async def _warn_if_overridden(chat: ChatController, key: str, value: str | bool) -> None:
    await chat.client.reload_config()
    if chat.client.config.options.tui.model_dump()[key] != value:
        chat.show_notice(
            f"The project config overrides options.tui.{key}, so this change applies only until you quit."
        )
