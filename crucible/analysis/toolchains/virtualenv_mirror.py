"""Mirrors the operator's virtualenv, so that its editable installs can import another copy of the code."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from crucible.analysis.toolchains.environment import (
    HOOK_FILE_NAME,
    build_import_hook_line,
    find_editable_installs,
)

_MIRRORED_DIRECTORY_PATTERNS = ("bin", "lib*", "lib*/*", "lib*/*/site-packages")
_MAX_REWRITTEN_BYTES = 2**20


def mirror_editable_virtualenvs(search_path: str, checkout: Path, directory: Path) -> str:
    """Replace each virtualenv in `search_path` that has an editable install of `checkout` with a mirror.

    A mirror imports from `directory` instead, whatever PYTHONPATH is. It is created next to `directory`.
    """
    entries = [Path(entry) for entry in search_path.split(os.pathsep)]
    for pth_file in find_editable_installs(checkout, entries):
        if virtualenv := find_virtualenv(pth_file):
            mirror = Path(tempfile.mkdtemp(prefix=".virtualenv-", dir=directory.parent)) / virtualenv.name
            mirror_virtualenv(virtualenv, mirror, {virtualenv: mirror})
            hook_file = mirror / pth_file.relative_to(virtualenv).with_name(HOOK_FILE_NAME)
            hook_file.write_text(f"{build_import_hook_line(checkout, directory)}\n")
            entries = [mirror / "bin" if entry == virtualenv / "bin" else entry for entry in entries]
    return os.pathsep.join(map(str, entries))


def find_virtualenv(pth_file: Path) -> Path | None:
    prefix = pth_file.parents[3]
    return prefix if (prefix / "pyvenv.cfg").is_file() else None


def mirror_virtualenv(virtualenv: Path, destination: Path, new_paths: Mapping[Path, Path]) -> None:
    """Link the entries of `virtualenv`. Copy those that name a key of `new_paths`, with its value instead.

    The copied entries are scripts, `.pth` files and the import hooks of editable installs.
    """
    replacements = {os.fsencode(old): os.fsencode(new) for old, new in new_paths.items()}
    alternatives = b"|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = re.compile(rb"(?:%b)(?![\w.-])" % alternatives)

    def mirror_directory(directory: Path) -> None:
        (destination / directory).mkdir()
        for entry in (virtualenv / directory).iterdir():
            name = directory / entry.name
            if entry.is_symlink():
                (destination / name).symlink_to(entry.readlink())
            elif entry.is_dir() and any(map(name.full_match, _MIRRORED_DIRECTORY_PATTERNS)):
                mirror_directory(name)
            elif pattern.search(content := _read_small_text_file(entry)):
                (destination / name).write_bytes(pattern.sub(lambda match: replacements[match[0]], content))
                shutil.copymode(entry, destination / name)
            else:
                (destination / name).symlink_to(entry)

    mirror_directory(Path())


def _read_small_text_file(path: Path) -> bytes:
    content = path.read_bytes() if path.is_file() and path.stat().st_size <= _MAX_REWRITTEN_BYTES else b""
    return b"" if b"\0" in content else content
