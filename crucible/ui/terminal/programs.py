"""Runs interactive programs, such as an editor or a shell, in the operator's terminal."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from prompt_toolkit.application import in_terminal

from crucible.errors import CrucibleError
from crucible.ui.terminal.host import get_terminal
from crucible.utils.text import strip_control_characters


async def run_in_terminal(argv: Sequence[str], cwd: Path | None = None) -> int:
    """Suspend the active application while `argv` uses its terminal, and return the exit code."""
    terminal = get_terminal()
    async with in_terminal():
        terminal.is_running_program = True
        try:
            return await terminal.run_program(argv, cwd)
        finally:
            terminal.is_running_program = False


async def run_editor(path: Path, cwd: Path | None = None) -> None:
    environment = get_terminal().environment
    editor = environment.get("VISUAL") or environment.get("EDITOR") or "vi"
    if exit_code := await run_in_terminal(["/bin/sh", "-c", f'{editor} "$1"', "sh", str(path)], cwd):
        raise CrucibleError(
            f"{editor} exited with code {exit_code}.", "To use another editor, set $VISUAL or $EDITOR."
        )


async def edit_text(text: str, file_name: str) -> str:
    """Return `text` as the operator's editor leaves it. `file_name` selects the editor's syntax."""
    with tempfile.TemporaryDirectory(prefix="crucible-") as directory:
        file = Path(directory, file_name)
        file.write_text(text, "utf-8")
        await run_editor(file)
        return strip_control_characters(file.read_text("utf-8-sig", "replace")).rstrip("\n")
