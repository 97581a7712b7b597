"""Restricts a model to the project files that git would track, excluding secrets."""

from collections.abc import Collection
from pathlib import Path

from crucible.config.project import Project
from crucible.errors import UsageError
from crucible.git.command import Git
from crucible.git.files import open_git
from crucible.utils.globs import filter_matching_paths

_LIST_UNTRACKED_ARGUMENTS = ("ls-files", "-z", "--others", "--exclude-standard")
# Files that match are denied unless they are tracked, because a project may not have ignored them yet.
_SECRET_PATTERNS = (
    *(".env", ".env.*", "*.env", ".envrc", "!.env.example", "!.env.sample", "!.env.template"),
    *("*.pem", "*.key", "*.p12", "id_rsa", "id_ecdsa", "id_ed25519", ".ssh/", ".aws/", ".gnupg/"),
    *(".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials"),
)


class ProjectFileAccess:
    def __init__(self, project: Project) -> None:
        self.root = project.root
        self._data_directory = project.data_dir.resolve()
        # Programs store their credentials in the dotfiles of the home directory.
        is_home = self.root == Path.home().resolve()
        self._secret_patterns = (*_SECRET_PATTERNS, "/.*") if is_home else _SECRET_PATTERNS

    def resolve_path(self, requested_path: str) -> Path:
        """Resolve symlinks in `requested_path`. Raises UsageError if the result is missing or denied."""
        try:
            path = (self.root / requested_path).resolve()
            if not path.is_relative_to(self.root):
                raise UsageError(
                    f"{requested_path} is outside the project.", "Only project files can be read."
                )
            if path != self.root and self._is_denied(path):
                raise UsageError(
                    f"Cannot read {requested_path}: it is ignored by git or may contain secrets.",
                    "If you need its content, ask the operator.",
                )
            path.stat()
        except FileNotFoundError:
            raise UsageError(
                f"{requested_path} does not exist.", "Paths are relative to the project root."
            ) from None
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {requested_path!r}: {error}.") from None
        return path

    def can_read(self, path: Path) -> bool:
        try:
            self.resolve_path(str(path))
        except UsageError:
            return False
        return True

    def get_relative_path(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def list_files(self, path: Path) -> list[str]:
        """Return the readable files at or under `path`, sorted and relative to the project root."""
        pathspec = ("--", f":(literal){self.get_relative_path(path)}")
        with open_git(self.root) as git:
            tracked = set(git.read_fields("ls-files", "-z", "--recurse-submodules", *pathspec))
            deleted = set(git.read_fields("ls-files", "-z", "--deleted", *pathspec))
            untracked = set(git.read_fields(*_LIST_UNTRACKED_ARGUMENTS, *pathspec))
        return sorted((tracked - deleted) | (untracked - self._filter_secret_paths(untracked)))

    def read_uncommitted_diff(self) -> str:
        """Return the diff of the working tree against HEAD. Untracked files are listed by name only."""
        with open_git(self.root) as git:
            if head := git.try_read("rev-parse", "--verify", "--quiet", "HEAD"):
                patch = git.read_bytes("diff", "--no-ext-diff", "--no-textconv", "--no-color", head, "--")
                new_files = git.read_fields(*_LIST_UNTRACKED_ARGUMENTS)
            else:
                patch, new_files = b"", self.list_files(self.root)
        return "".join([patch.decode(errors="replace"), *(f"New file: {name}\n" for name in new_files)])

    def _is_denied(self, path: Path) -> bool:
        name = self.get_relative_path(path)
        if ".git" in name.lower().split("/") or path.is_relative_to(self._data_directory):
            return True
        with open_git(self.root) as git:
            if self._filter_secret_paths([name]) and not git("ls-files", "--", f":(literal){name}"):
                return True
            exit_code = git.run_command("check-ignore", "--quiet", "--", f"./{name}").returncode
        if exit_code > 1 and path.parent.is_dir():  # The path is in a submodule, with its own ignore rules.
            exit_code = (
                Git(path.parent).run_command("check-ignore", "--quiet", "--", f"./{path.name}").returncode
            )
        return exit_code != 1

    def _filter_secret_paths(self, names: Collection[str]) -> set[str]:
        matches = set(filter_matching_paths(self._secret_patterns, (name.lower() for name in names)))
        return {name for name in names if name.lower() in matches}
