"""Resolve the many paths of one sandbox policy, which share most of their directories."""

import os
from pathlib import Path

_MAX_SYMLINK_COUNT = 40  # The kernel's limit for one path.


class PathResolver:
    """Reads each directory entry once, so it must not outlive the policy that it serves."""

    def __init__(self) -> None:
        self._targets: dict[str, str] = {}  # Empty for an entry that is not a symlink.

    def resolve_path(self, path: Path) -> Path:
        return self.trace_path(path)[0]

    def trace_path(self, path: Path) -> tuple[Path, list[str]]:
        """Return the real path, and each symlink that leads to it. The path need not exist."""
        name = str(path)
        pending_parts = (name if name.startswith("/") else str(path.absolute())).split("/")[::-1]
        real_name, symlinks = "", list[str]()
        while pending_parts:
            if (part := pending_parts.pop()) == "..":
                real_name = real_name.rpartition("/")[0]
            elif part not in ("", "."):
                entry = f"{real_name}/{part}"
                if len(symlinks) < _MAX_SYMLINK_COUNT and (target := self._read_target(entry)):
                    symlinks.append(entry)
                    pending_parts += reversed(target.split("/"))
                    real_name = "" if target.startswith("/") else real_name
                else:
                    real_name = entry
        return path if real_name == name else Path(real_name or "/"), symlinks

    def _read_target(self, entry: str) -> str:
        if entry not in self._targets:
            try:
                self._targets[entry] = os.readlink(entry)  # noqa: PTH115
            except OSError:
                self._targets[entry] = ""
        return self._targets[entry]
