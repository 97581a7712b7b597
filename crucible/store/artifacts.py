"""Stores the output of stations and checks as files, in one directory per task."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from crucible.domain.evidence import Evidence
from crucible.errors import UsageError
from crucible.utils.redaction import redact

_CHECKOUT_DIRECTORY_NAME = "_checkout"  # For artifacts that belong to no task.
_MAX_NAME_CHARACTERS = 100
_MAX_LISTED_NAMES = 20


class ArtifactStore:
    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir / "artifacts"
        self._last_checkout_number = 0  # Cached, because that directory grows without bound.

    def create(self, task_id: str | None, name: str) -> Path:
        """Create an empty file with a unique sequence number, as in `003-review-verdict.md`."""
        directory = self.get_directory(task_id)
        directory.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w.-]+", "-", name)[-_MAX_NAME_CHARACTERS:]
        cached_number = self._last_checkout_number if task_id is None else 0
        number = cached_number or len(self.list_names(task_id))
        while True:
            number += 1
            if task_id is None:
                self._last_checkout_number = number
            path = directory / f"{number:03}-{name}"
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path

    def reserve(self, task_id: str | None, name: str) -> Path:
        """Return the path of the artifact with the full name `name`, creating an empty file if needed."""
        path = self.get_directory(task_id) / Path(name).name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    def write(self, task_id: str | None, name: str, text: str) -> str:
        """Store `text` with secrets redacted, and return the artifact's numbered name."""
        path = self.create(task_id, name)
        path.write_text(redact(text), encoding="utf-8", errors="replace")
        return path.name

    def list_names(self, task_id: str | None) -> list[str]:
        """Return the artifacts' names, oldest first."""
        names = (path.name for path in self.get_directory(task_id).glob("[0-9]*-*"))
        return sorted(names, key=lambda name: (name.index("-"), name))

    def get_path(self, task_id: str | None, name: str) -> Path:
        path = self.get_directory(task_id) / name
        if not (re.fullmatch(r"\d+-[\w.-]+", name) and path.is_file()):
            latest_names = ", ".join(self.list_names(task_id)[-_MAX_LISTED_NAMES:]) or "none"
            raise UsageError(f"There is no artifact {name}.", f"The latest artifacts are: {latest_names}.")
        return path

    def read(self, task_id: str | None, name: str) -> str:
        return self.get_path(task_id, name).read_text("utf-8", errors="replace")

    def read_report(self, task_id: str, report: Evidence) -> str:
        """Return the full text of `report`, or its stored excerpt if `crucible gc` has pruned the task."""
        return self.read(task_id, report.artifact) if self.get_directory(task_id).exists() else report.detail

    def compute_sha256(self, task_id: str | None, name: str) -> str:
        with self.get_path(task_id, name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def compute_digests(self, task_id: str) -> dict[str, str]:
        return {name: self.compute_sha256(task_id, name) for name in self.list_names(task_id)}

    def get_ignored_files_directory(self, task_id: str | None) -> Path:
        """Return where the task's git-ignored output is saved. It is in no record or bundle."""
        return self.get_directory(task_id) / "ignored"

    def get_directory(self, task_id: str | None) -> Path:
        return self._root / (task_id or _CHECKOUT_DIRECTORY_NAME)
