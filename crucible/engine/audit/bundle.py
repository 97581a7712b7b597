"""Writes and audits bundles. A bundle is a self-contained tar.gz archive of one task's record."""

import hashlib
import json
import shutil
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from crucible.config.task_spec import TaskSpec
from crucible.domain.events import Delivering
from crucible.engine.audit.hash_chain import CorruptRecordError, build_links, parse_links, serialize_links
from crucible.engine.audit.trailers import compute_spec_digest
from crucible.engine.audit.verifier import AuditResult, ParsedCommit, audit_full_record
from crucible.engine.task_summary import build_task_details
from crucible.git.repository import Repository
from crucible.rules.task_progress import TaskProgress
from crucible.store import Store
from crucible.utils.redaction import redact, redact_bytes

MAX_UNPACKED_BYTES = 2**31
MAX_BUNDLE_FILES = 20_000
_MAX_TEXT_BYTES = 2**28  # For each file that is read into memory.
_CHUNK_BYTES = 2**20
_MANIFEST_FILE = "manifest.json"
_TASK_FILE = "task.json"
_EVENTS_FILE = "events.jsonl"
_PATCH_FILE = "change.patch"
_COMMIT_FILE = "commit"


def write_task_patch(repository: Repository, progress: TaskProgress, output: IO[bytes]) -> None:
    """Write the patch of the delivered commit, or of the latest snapshot if the task is undelivered."""
    task = progress.task
    if task.delivery:
        commit = ParsedCommit.parse(repository.git.read_bytes("cat-file", "commit", task.delivery.commit))
        with repository.open_patch(next(iter(commit.parents), repository.empty_commit), commit.tree) as patch:
            shutil.copyfileobj(patch, output)
    elif task.change:
        with repository.open_patch(task.change.base_tree, task.tree) as patch:
            _copy_redacted(patch, output)


def write_bundle(repository: Repository, store: Store, progress: TaskProgress, output: IO[bytes]) -> None:
    task, manifest = progress.task, {}
    with tarfile.open(fileobj=output, mode="w|gz") as tar:

        @contextmanager
        def open_entry(name: str) -> Iterator[IO[bytes]]:
            with tempfile.TemporaryFile() as file:  # An entry's size precedes its content.
                yield file
                entry = tarfile.TarInfo(f"{task.id}/{name}")
                entry.size, entry.mtime = file.tell(), int(time.time())
                file.seek(0)
                tar.addfile(entry, file)
                file.seek(0)
                manifest[name] = hashlib.file_digest(file, "sha256").hexdigest()

        with open_entry(_TASK_FILE) as file:
            file.write(redact(json.dumps(build_task_details(progress, store), indent=2)).encode())
        with open_entry(_EVENTS_FILE) as file:
            file.write(serialize_links(build_links(store.events.list_for_task(task.id))))
        with open_entry(_PATCH_FILE) as file:
            write_task_patch(repository, progress, file)
        if task.delivery:
            with open_entry(_COMMIT_FILE) as file:
                file.write(repository.git.read_bytes("cat-file", "commit", task.delivery.commit))
        for name in store.artifacts.list_names(task.id):
            # Patches of reverted files are stored verbatim, and no event has their digest.
            is_verbatim = name.endswith(".patch") and not name.endswith(f"-{_PATCH_FILE}")
            path = store.artifacts.get_path(task.id, name)
            with path.open("rb") as artifact, open_entry(f"artifacts/{name}") as file:
                (_copy_redacted if is_verbatim else shutil.copyfileobj)(artifact, file)
        with open_entry(_MANIFEST_FILE) as file:
            file.write(json.dumps(manifest, indent=2).encode())


def _copy_redacted(source: IO[bytes], output: IO[bytes]) -> None:
    """Each chunk ends with a whole line, so that no secret is split."""
    while lines := source.readlines(_CHUNK_BYTES):
        output.write(redact_bytes(b"".join(lines)))


def audit_bundle(path: Path) -> AuditResult:
    """Audit the bundle at `path` without extracting it to disk."""
    try:
        digests, contents = _read_archive(path)
        manifest = json.loads(contents[_MANIFEST_FILE])
        links = parse_links(contents[_EVENTS_FILE])
        task_details = json.loads(contents[_TASK_FILE])
        spec_sha256 = compute_spec_digest(TaskSpec.model_validate(task_details["spec"]))
        claims_delivery = task_details["state"] in ("shipped", "proposed")
    except (
        OSError,
        EOFError,
        tarfile.TarError,
        zlib.error,
        ValueError,
        LookupError,
        TypeError,
        CorruptRecordError,
    ) as error:
        return AuditResult(str(path), (f"The bundle is incomplete or invalid: {error}",))
    del digests[_MANIFEST_FILE]

    def find_bundle_problems() -> Iterator[str]:
        expected_digests = manifest if isinstance(manifest, dict) else {}
        for name in sorted(digests.keys() | expected_digests.keys()):
            if digests.get(name) != expected_digests.get(name):
                yield f"{name} was modified, added or removed."
        deliveries = [event for link in links if isinstance(event := link.event, Delivering)]
        if _COMMIT_FILE in contents and digests.get(_PATCH_FILE) not in {
            event.patch_sha256 for event in deliveries
        }:
            yield f"{_PATCH_FILE} is not the change that was delivered."
        if claims_delivery and _COMMIT_FILE not in contents:
            yield "The task is marked as delivered, but the bundle has no commit."

    artifacts = {name.removeprefix("artifacts/"): value for name, value in digests.items() if "/" in name}
    commit = ParsedCommit.parse(contents[_COMMIT_FILE]) if _COMMIT_FILE in contents else None
    return audit_full_record(str(path), links, commit, artifacts, spec_sha256, find_bundle_problems)


def _read_archive(path: Path) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return the digest of every file, and the contents of the files that the audit parses."""
    digests: dict[str, str] = {}
    contents, total_bytes = {}, 0
    with tarfile.open(path, "r:gz") as tar:
        for index, entry in enumerate(tar):
            name = entry.name.removeprefix("./").partition("/")[2]
            total_bytes += entry.size
            is_text = name in (_MANIFEST_FILE, _TASK_FILE, _EVENTS_FILE, _COMMIT_FILE)
            if (
                total_bytes > MAX_UNPACKED_BYTES
                or index > MAX_BUNDLE_FILES
                or (is_text and entry.size > _MAX_TEXT_BYTES)
            ):
                raise CorruptRecordError(
                    f"it exceeds a size limit: {MAX_BUNDLE_FILES:,} files, {MAX_UNPACKED_BYTES:,} bytes "
                    f"in total, or {_MAX_TEXT_BYTES:,} bytes in one metadata file."
                )
            if entry.isdir():
                continue
            if name in digests or not entry.isfile() or (file := tar.extractfile(entry)) is None:
                raise CorruptRecordError(f"{entry.name} is a duplicate entry or is not a regular file.")
            digest = hashlib.sha256()
            while chunk := file.read(_MAX_TEXT_BYTES if is_text else _CHUNK_BYTES):
                digest.update(chunk)
                if is_text:
                    contents[name] = chunk
            digests[name] = digest.hexdigest()
    return digests, contents
