"""The input and result types of toolchain detectors."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from crucible.analysis.documents import parse_json, parse_toml, parse_yaml
from crucible.config.checks import Check
from crucible.git.command import Git
from crucible.git.files import decode_source, list_source_files, open_git
from crucible.utils.frozen import frozen_dataclass

WHOLE_TREE = ("*",)


@frozen_dataclass
class Toolchain:
    language: str
    tool: str
    checks: Mapping[str, Check]
    setup: str | None = None
    setup_inputs: tuple[str, ...] = WHOLE_TREE  # Globs of the files that determine the output of `setup`.
    directory: str = "."

    @property
    def has_tests(self) -> bool:
        return any(check.kind == "test" for check in self.checks.values())


@frozen_dataclass
class ProjectManifests:
    """Read access to the source files of a directory. Paths that are not in `files` count as missing."""

    root: Path
    git: Git
    files: frozenset[str]
    directory: str = "."  # The path of `root` in the repository.
    checkout: Path | None = None  # The operator's checkout, if the files are an export of one of its commits.
    _documents: dict[tuple[Path, str], dict[str, Any]] = field(default_factory=dict)

    @cached_property
    def directories(self) -> frozenset[str]:
        directories = set()
        for path in self.files:
            while (path := path.rpartition("/")[0]) and path not in directories:
                directories.add(path)
        return frozenset(directories)

    @property
    def checkout_directory(self) -> Path:
        """The equivalent of `root` that has the operator's ignored files, such as a virtualenv."""
        return self.checkout / self.directory if self.checkout else self.root

    def select_directory(self, directory: str) -> ProjectManifests:
        """Return the view of the subdirectory `directory`. Only the root's view can be narrowed."""
        if directory == ".":
            return self
        files = frozenset(path[len(directory) + 1 :] for path in self.list_files(f"{directory}/"))
        root = self.root / directory
        return replace(
            self, root=root, git=replace(self.git, directory=root), files=files, directory=directory
        )

    def list_files(self, *prefixes: str) -> list[str]:
        return [path for path in self.files if path.startswith(prefixes)]

    def list_submodules(self) -> list[str]:
        paths = re.findall(r"(?m)^[ \t]*+path *= *(.+?)\s*$", self.read_text(".gitmodules"))
        return [path for path in paths if path in self.files]

    def has_any_file(self, *paths: str) -> bool:
        return not self.files.isdisjoint(paths)

    def has_path(self, path: str) -> bool:
        return path in self.files or path in self.directories

    def read_text(self, path: str) -> str:
        """Return the content of `path`, or "" if it is missing or unreadable."""
        try:
            is_file = path in self.files and (self.root / path).is_file()
            return decode_source((self.root / path).read_bytes()) if is_file else ""
        except OSError:
            return ""

    def read_toml(self, path: str) -> dict[str, Any]:
        return self._parse_document(path, parse_toml)

    def read_json(self, path: str) -> dict[str, Any]:
        return self._parse_document(path, parse_json)

    def read_yaml(self, path: str) -> dict[str, Any]:
        return self._parse_document(path, parse_yaml)

    def contains_pattern(self, pattern: str, *globs: str) -> bool:
        """Return whether the extended regex `pattern` matches in a file selected by `globs`."""
        if not self.root.is_dir():
            return False
        return self.git.try_read("grep", "--untracked", "-qE", pattern, "--", *globs) is not None

    def _parse_document(self, path: str, parse: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        if path not in self.files:
            return {}
        if (key := (self.root, path)) not in self._documents:
            self._documents[key] = parse(self.read_text(path))
        return self._documents[key]


@contextmanager
def open_manifests(root: Path, checkout: Path | None = None) -> Iterator[ProjectManifests]:
    with open_git(root) as git:
        yield ProjectManifests(root, git, frozenset(list_source_files(git)), checkout=checkout)


@frozen_dataclass
class CheckCandidate:
    role: str
    command: str
    env: Mapping[str, str] = field(default_factory=dict)
    label: str = ""  # Distinguishes the check's name from that of an earlier one with the same role.
    allow_base_failure: bool = False


def build_checks(candidates: Iterable[CheckCandidate]) -> dict[str, Check]:
    """Name each distinct candidate after its role, as in `lint`, `lint-codespell` and `tests-2`."""
    checks: dict[str, Check] = {}
    role_counts: Counter[str] = Counter()
    for candidate in candidates:
        if any(check.command == candidate.command for check in checks.values()):
            continue
        role = candidate.role
        role_counts[role] += 1
        label = "-".join(
            word for word in re.findall(r"[A-Za-z0-9]+", candidate.label) if word not in (role, "test")
        )
        names = (role, f"{role}-{label}" if label else role, f"{role}-{role_counts[role]}")
        checks[next((name for name in names if name not in checks), f"{names[1]}-{len(checks)}")] = Check(
            command=sanitize_argument(candidate.command),
            env={name: sanitize_argument(value) for name, value in candidate.env.items()},
            kind="test" if role == "tests" else "static",
            allow_base_failure=candidate.allow_base_failure,
        )
    return checks


def sanitize_argument(text: str) -> str:
    """Replace NUL, which no process can receive, and the invalid UTF-8 that cannot be stored."""
    return re.sub(r"[\0\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def build_ignored_directory_command(path: str) -> str:
    """Return a shell command that creates the directory `path` and hides its contents from git."""
    return f"mkdir -p {path} && echo '*' > {path}/.gitignore"
