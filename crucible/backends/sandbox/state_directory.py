"""The directory in which an agent CLI keeps both its state and its settings."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from crucible.backends.sandbox.access_rules import PolicyBuilder, ensure_directory
from crucible.backends.sandbox.cache_layers import get_project_cache_directory
from crucible.utils.frozen import frozen_dataclass

_QUARANTINE_SUFFIX = ".created-in-sandbox"
# These also cover the settings files that a later release of a CLI introduces.
_SETTINGS_GLOBS = ("*config*.json", "*settings*.json", "*hook*.json", "*mcp.json", "*.toml", "*.md", "*.env")


@frozen_dataclass
class StateDirectory:
    """Only the state is writable. A name that ends in `/` is a directory, which is created if necessary."""

    path: Path
    persistent: tuple[str, ...] = ()  # Writable entries.
    conversations: tuple[str, ...] = ()  # Writable directories, which the project's own ones replace.
    volatile: tuple[str, ...] = ()  # Globs of entries that the tool must write but need not persist.
    settings: tuple[str, ...] = ()  # Read-only, even inside a persistent entry.
    private: tuple[str, ...] = ()  # Globs of the entries that hold the user's own conversations.
    disposable: tuple[str, ...] = ()  # Settings files that the tool rewrites. With mounts, it gets a copy.
    # Globs of a login file that the CLI replaces by renaming, and of its locks. Empty if there is no login.
    login: tuple[str, ...] = ()

    def add_rules(self, builder: PolicyBuilder, checkout: Path) -> None:
        root = ensure_directory(self.path)
        if self.login and builder.can_mount:
            self._share_root(builder)
        else:
            builder.set_access("ephemeral", [root])
            builder.volatile_globs[root.resolve()] = tuple(
                pattern.rstrip("/") for pattern in (*self.volatile, *self.login)
            )
        unmounted_globs = [pattern.rstrip("/") for pattern in (*self.volatile, *self.login, *self.private)]
        unmounted_pattern = re.compile("|".join(map(fnmatch.translate, unmounted_globs)))
        existing_names = () if "./" in self.persistent else (entry.name for entry in root.glob("*"))
        for name in sorted({*self.settings, *existing_names}):
            if name in self.disposable and builder.can_mount and (root / name).is_file():
                builder.add_disposable_copy(root / name)
            elif not unmounted_pattern.fullmatch(name):
                builder.set_access("read", [root / name])
        builder.set_access("write", map(self._ensure_entry, self.persistent))
        for path in map(self._ensure_entry, self.conversations):
            if builder.can_mount:
                source = get_project_cache_directory(checkout) / "conversations" / root.name / path.name
                builder.replace_path("write", path, ensure_directory(source))
            else:
                builder.set_access("write", [path])

    def _share_root(self, builder: PolicyBuilder) -> None:
        """Mount the directory itself, because a refresh token is single-use.

        Every process must take the same lock and see the renamed file, which separate mounts cannot provide.
        A read-only mount needs an existing path, so absent settings are created empty.
        """
        builder.set_access("write", [self.path])
        for name in self.settings:
            if not (path := self._ensure_entry(name)).exists(follow_symlinks=False):
                with suppress(OSError), path.open("x") as file:
                    file.write("{}\n" if path.suffix == ".json" else "")
        builder.set_access(
            "ephemeral", (self._ensure_entry(name) for name in self.volatile if name[-1] == "/")
        )
        builder.set_access("hidden", [*self.path.glob(pattern) for pattern in self.private])
        builder.forbidden_globs += (self.path / pattern for pattern in _SETTINGS_GLOBS)

    def _ensure_entry(self, name: str) -> Path:
        return ensure_directory(self.path / name) if name.endswith("/") else self.path / name


@contextmanager
def quarantine_new_paths(globs: Sequence[Path]) -> Iterator[None]:
    """Rename each new match of `globs` on exit. It is not deleted, because the user may have created it."""

    def find_matches() -> set[Path]:
        return {*pattern.parent.glob(pattern.name) for pattern in globs}

    existing_paths = find_matches()
    try:
        yield
    finally:
        for path in find_matches() - existing_paths:
            with suppress(OSError):
                path.rename(path.with_name(path.name + _QUARANTINE_SUFFIX))
