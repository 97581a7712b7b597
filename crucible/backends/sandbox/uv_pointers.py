"""Let a uv cache use the unpacked wheels of another, without a copy.

uv finds an unpacked wheel through the id in a pointer file, which names a directory in `archive-v0`. It
cannot install from a symlink there, unless the path ends with a slash. So the id's last character is replaced
with a slash, which keeps the file's length and checksum valid, and the rest of the id names a symlink.
"""

import os
import re
from contextlib import suppress

from crucible.backends.sandbox.access_rules import CacheSource

POINTER_SUFFIXES = (".http", ".rev")
_ARCHIVE_PATTERN = re.compile(r"(?:^|/)(archive-v\d+/([\w-]{16,}))\Z", re.ASCII)


def redirect_link(source: CacheSource, link_target: str) -> tuple[str, str | None]:
    """Return the sandbox's target for a symlink of `source`, and the symlink that its pointer needs."""
    if not (match := _ARCHIVE_PATTERN.search(link_target)):
        return link_target, None
    is_in_source = os.path.isdir(f"{source.directory}/{match[1]}")  # noqa: PTH112
    return f"{source.mount_point}/{match[1]}" if is_in_source else link_target, match[1][:-1]


def rewrite_pointer(name: str, directory_fd: int, content: bytes) -> bytes:
    """The id comes from the symlink that uv writes beside the pointer `name`."""
    with suppress(OSError):
        if match := _ARCHIVE_PATTERN.search(os.readlink(name.rpartition(".")[0], dir_fd=directory_fd)):
            return content.replace(match[2].encode(), f"{match[2][:-1]}/".encode(), 1)
    return content
