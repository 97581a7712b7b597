"""Accesses the system clipboard through desktop programs or the terminal."""

import base64
import shutil
import subprocess
import sys
from contextlib import suppress

from prompt_toolkit.output import Output

from crucible.errors import CrucibleError
from crucible.ui.terminal.host import get_terminal

_TIMEOUT_SECONDS = 5
_COPY_COMMANDS = {"WAYLAND_DISPLAY": ["wl-copy"], "DISPLAY": ["xclip", "-selection", "clipboard"]}
_READ_IMAGE_COMMANDS = {
    "WAYLAND_DISPLAY": ["wl-paste", "--no-newline", "--type", "image/png"],
    "DISPLAY": ["xclip", "-selection", "clipboard", "-target", "image/png", "-out"],
}
_MACOS_READ_IMAGE_COMMAND = ["osascript", "-e", "the clipboard as «class PNGf»"]


def copy_text(text: str, output: Output) -> None:
    """Copy `text` with both OSC 52, which works over SSH, and a program, since some terminals lack OSC 52."""
    data = text.encode(errors="replace")
    output.write_raw(f"\x1b]52;c;{base64.b64encode(data).decode()}\x07")
    output.flush()
    if argv := _find_clipboard_command(_COPY_COMMANDS, ["pbcopy"]):
        with suppress(subprocess.TimeoutExpired):
            null_device = subprocess.DEVNULL
            subprocess.run(
                argv,
                input=data,
                stdout=null_device,
                stderr=null_device,
                env=get_terminal().environment,
                timeout=_TIMEOUT_SECONDS,
            )


def read_clipboard_image() -> bytes:
    """Return the clipboard's image as PNG data."""
    argv = _find_clipboard_command(_READ_IMAGE_COMMANDS, _MACOS_READ_IMAGE_COMMAND)
    if argv is None:
        raise CrucibleError(
            "No clipboard program is available.", "Install wl-clipboard or xclip, or use /attach PATH."
        )
    data = b""
    with suppress(subprocess.TimeoutExpired):
        data = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=get_terminal().environment,
            timeout=_TIMEOUT_SECONDS,
        ).stdout
    if argv is _MACOS_READ_IMAGE_COMMAND:
        data = bytes.fromhex(data.decode().strip().removeprefix("«data PNGf").removesuffix("»"))
    if not data.startswith(b"\x89PNG"):
        raise CrucibleError(
            "The clipboard contains no PNG image.", "To paste text, use the terminal's paste shortcut."
        )
    return data


def _find_clipboard_command(
    commands_by_variable: dict[str, list[str]], macos_command: list[str]
) -> list[str] | None:
    environment = get_terminal().environment
    display_commands = [argv for variable, argv in commands_by_variable.items() if environment.get(variable)]
    return next(
        (
            argv
            for argv in ([macos_command] if sys.platform == "darwin" else display_commands)
            if shutil.which(argv[0], path=environment.get("PATH"))
        ),
        None,
    )
