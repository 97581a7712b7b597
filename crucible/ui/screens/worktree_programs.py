"""Opens a task's worktree or its commit message in the operator's editor or shell."""

from pathlib import Path

from crucible.ui.terminal.host import get_terminal
from crucible.ui.terminal.programs import edit_text, run_editor, run_in_terminal


async def open_in_editor(worktree: Path, path: str | None = None) -> None:
    """Open `path` if it is a file inside `worktree`, and otherwise the directory."""
    file = (worktree / (path or "")).resolve()
    await run_editor(file if file.is_file() and file.is_relative_to(worktree) else worktree, worktree)


async def open_in_shell(worktree: Path) -> None:
    await run_in_terminal([get_terminal().environment.get("SHELL") or "/bin/sh"], worktree)


async def edit_commit_message(message: str) -> str:
    return await edit_text(f"{message}\n", "COMMIT_EDITMSG")
