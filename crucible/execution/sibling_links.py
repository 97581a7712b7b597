"""Makes relative paths that lead outside the repository, such as `../library`, resolve in its copies."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

_MAX_SIBLING_COUNT = 2000


def link_siblings(original: Path, copy: Path, *, directories_only: bool = False) -> None:
    """Create a symlink beside `copy` to each sibling of `original`, and remove dangling ones."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    existing_names = {copy.name, original.name, ".git"}
    with os.scandir(copy.parent) as entries:
        for entry in entries:
            if entry.is_symlink() and not Path(entry.path).exists():
                Path(entry.path).unlink(missing_ok=True)
            else:
                existing_names.add(entry.name)
    # Tools that search parent directories would otherwise read a config file twice.
    skips_hidden_names = directories_only or copy.is_relative_to(original.parent)
    with suppress(PermissionError), os.scandir(original.parent) as entries:
        for entry in islice(entries, _MAX_SIBLING_COUNT):
            is_skipped = entry.name in existing_names or (skips_hidden_names and entry.name.startswith("."))
            if not is_skipped and (entry.is_dir() or not directories_only):
                with suppress(FileExistsError):
                    (copy.parent / entry.name).symlink_to(entry.path)
