"""Compares the instruction files that Copilot loads from its directory, which no flag fully disables."""

from pathlib import Path

from crucible.backends.requests import ExecutionEnvironment

_INSTRUCTION_PATTERNS = (
    *("**/AGENTS.md", "**/CLAUDE.md", "**/GEMINI.md", "**/.github/copilot-instructions.md"),
    *("**/.github/instructions/**", ".github/agents/**", ".github/skills/**", ".agents/skills/**"),
    *(".claude/agents/**", ".claude/rules/**", ".claude/skills/**"),
)
_IGNORED_DIRECTORY_NAMES = (".git", ".venv", "node_modules")


def list_changed_instructions(environment: ExecutionEnvironment) -> list[str]:
    """In a review, return the instruction files in which the change differs from its base."""
    if not environment.rules_directory:
        return []
    base_files = _read_instructions(environment.instructions_root)
    changed_files = base_files.items() ^ _read_instructions(Path(environment.directory).resolve()).items()
    return sorted({path for path, _ in changed_files})


def _read_instructions(root: Path) -> dict[str, bytes]:
    """Return each file's content by relative path."""
    contents = {}
    for directory, directory_names, file_names in root.walk():
        directory_names[:] = [name for name in directory_names if name not in _IGNORED_DIRECTORY_NAMES]
        for name in file_names:
            path = directory / name
            if any(map((relative_path := path.relative_to(root)).full_match, _INSTRUCTION_PATTERNS)):
                contents[str(relative_path)] = _read_content(path, root)
    return contents


def _read_content(path: Path, root: Path) -> bytes:
    """For a symbolic link to anything but a file inside `root`, return its target."""
    if path.is_file() and path.resolve().is_relative_to(root):
        return path.read_bytes()
    return bytes(path.readlink()) if path.is_symlink() else b""
