"""Separate what a check on the base downloaded from what it built, which must not stand in for a change."""

import os
import re
from pathlib import Path

from crucible.backends.sandbox.access_rules import DATABASE_NAME
from crucible.utils.files import read_text_or_empty, remove_path

type EntryStamps = dict[str, tuple[int, int]]  # The inode and the mtime of each relative path.

# The files to keep, by cache. The key of each determines its content. Other caches are discarded.
_DOWNLOAD_PATTERNS = {
    # A `.rev` file points to a local wheel or source archive.
    "uv": (
        r"(?:archive|binaries|environments|flat-index|git|interpreter|simple)-v\d+/.*"
        r"|(?:wheels|sdists)-v\d+/(?:pypi|index|url|git)/.*(?<!\.rev)"
    ),
    "pip": r"(?:http|http-v2|wheels)/.*",
    "poetry": r"(?:artifacts|cache)/.*",
    "pdm": r"(?:hashes|http)/.*",
    "npm": r"_cacache/(?!tmp/).*|_npx/.*(?<!concurrency\.lock)",
    "pnpm": r"v\d+/(?:(?:files|index)/.*|index\.db(?:-wal)?)",
    "pnpm-metadata": r"(?!dlx/).*\.jsonl?",
    "yarn": r"v\d+/npm-[^/]+-integrity/.*",
    "yarn-berry": r"cache/[^/]+-npm-[^/]+\.zip|metadata/.*",
    "bun": r"(?!\.tmp/|[^/]*@T@).*",
    "deno": r"(?:deps|npm|remote)/.*",
    "maven": r"(?!.*(?:/maven-metadata-local\.xml|\.lastUpdated|\.part|\.tmp|\.lock)$).*",
    "gradle": r"modules-2/.*",
    "composer": r"(?:files|repo|vcs)/.*",
    **dict.fromkeys(("pre-commit", "prek", "corepack", "node-gyp", "bundler", "nuget", "ccache"), ".*"),
    **dict.fromkeys(("cargo-registry", "cargo-git", "maven-wrapper", "gradle-wrapper"), ".*"),
    **dict.fromkeys(("go-modules", "go-checksums", "go-build"), ".*"),
}
# These are kept whole, but their tools would take an interrupted download for a complete one.
_INSTALLATION_NAMES = ("uv-python", "playwright", "cypress", "puppeteer", "huggingface", "torch")
_MAX_TIME_NS = 2**63 - 1


def read_entry_stamps(directory: Path) -> EntryStamps:
    statuses = {str(path.relative_to(directory)): path.lstat() for path in directory.rglob("*")}
    return {path: (status.st_ino, status.st_mtime_ns) for path, status in statuses.items()}


def remove_other_entries(
    name: str, directory: Path, seeded_stamps: EntryStamps, *, is_complete: bool
) -> None:
    """Reduce `directory`, the writes to the cache `name`, to the downloads that were not seeded."""
    pattern = ".*" if is_complete and name in _INSTALLATION_NAMES else _DOWNLOAD_PATTERNS.get(name, "")
    is_download = re.compile(pattern).fullmatch

    def prune_entry(entry: Path, path: str) -> bool:
        """Return whether `entry` remains."""
        if _is_local_build(name, entry, path):
            is_kept = False
        elif not entry.is_dir(follow_symlinks=False):
            status = entry.lstat()
            is_new = entry.name.startswith(DATABASE_NAME) or seeded_stamps.get(path) != (
                status.st_ino,
                status.st_mtime_ns,
            )
            is_kept = is_new and bool(is_download(path))
        elif children := list(entry.iterdir()):
            kept_count = sum(prune_entry(child, f"{path}/{child.name}") for child in children)
            is_kept = kept_count > 0
        else:
            is_kept = path not in seeded_stamps and bool(is_download(f"{path}/"))
        if not is_kept:
            remove_path(entry)
        return is_kept

    for entry_name in os.listdir(directory):  # noqa: PTH208
        prune_entry(directory / entry_name, entry_name)
    if (
        name == "go-build"
    ):  # Go would replay the base's pass of a test that runs changed code in a subprocess.
        (directory / "testexpire.txt").write_text(f"{_MAX_TIME_NS}\n")


def _is_local_build(cache_name: str, entry: Path, path: str) -> bool:
    """Return whether the tool's own records show that `entry` has something from the local file system."""
    match cache_name:
        case "uv" if path.startswith("environments-") and entry.is_symlink():
            records = entry.glob("lib/*/site-packages/*.dist-info/*.json")
            return any(record.name in ("direct_url.json", "uv_cache.json") for record in records)
        case "pip":
            return '"file:' in read_text_or_empty(entry / "origin.json")
        case "npm" if re.fullmatch(r"_npx/[^/]+", path):
            lock_text = read_text_or_empty(entry / "package-lock.json")  # npm writes it last.
            return not lock_text or '"file:' in lock_text or '"link": true' in lock_text
        case "maven":
            return bool(re.search(r"(?m)>=$", read_text_or_empty(entry / "_remote.repositories")))
        case "nuget":
            metadata = read_text_or_empty(entry / ".nupkg.metadata")
            return bool(metadata) and not re.search(r'"source":\s*"http', metadata)
    return False
