"""The registry of projects where this user has run Crucible. One file per project avoids write conflicts."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from crucible.config.paths import get_user_data_dir
from crucible.config.project import Project
from crucible.utils.json import write_json


class KnownProject(NamedTuple):
    path: str
    data_dir: str
    last_used: float


def record_project_use(project: Project) -> None:
    digest = hashlib.sha256(bytes(project.root)).hexdigest()[:16]
    entry = {"path": str(project.root), "data_dir": str(project.data_dir)}
    write_json(_get_registry_dir() / f"{digest}.json", entry)


def list_known_projects() -> list[KnownProject]:
    """Return the projects whose directory still exists, most recently used first."""
    projects = (
        KnownProject(**json.loads(path.read_bytes()), last_used=path.stat().st_mtime)
        for path in _get_registry_dir().glob("*.json")
    )
    existing_projects = (project for project in projects if Path(project.path).is_dir())
    return sorted(existing_projects, key=lambda project: -project.last_used)


def _get_registry_dir() -> Path:
    return get_user_data_dir() / "projects"
