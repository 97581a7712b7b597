"""A copied secret is found whatever the size, position or format of its file."""

import base64
import gzip
import io
import lzma
import tarfile
import zipfile
from compression import zstd

import pytest

from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.settings import BackendSettings
from crucible.execution import copied_files
from crucible.execution.copy_untracked import copy_untracked
from crucible.execution.secret_masks import mask_station_environment, mask_worktree_files
from crucible.utils import redaction
from crucible.utils.file_chunks import CHUNK_BYTES
from crucible.utils.substrings import SubstringIndex

SECRET = "dummy-secret-41"
ASSIGNMENT = f'\n"api_token": "{SECRET}",\n'.encode()
PADDING = b"row,value\n" * 30_000


def build_zip(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def build_tar(name, content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def copy_files(environment, tmp_path, monkeypatch):
    """Return a function that writes files under `data/`, and returns a station's copy of that directory."""
    monkeypatch.setattr(redaction, "_registered_secrets", SubstringIndex())
    environment.commit_files({".gitignore": "data\n"})

    def copy_masked_files(files, unmasked_secrets=()):
        for name, content in files.items():
            (path := environment.repo / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        settings = BackendSettings(copy_patterns=("data",), unmasked_secrets=unmasked_secrets)
        roots = copy_untracked(environment.repo, worktree := tmp_path / "worktree", settings.copy_patterns)
        mask_worktree_files(environment.repo, worktree, roots, settings)
        return worktree / "data"

    return copy_masked_files


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dump.json", PADDING + ASSIGNMENT),
        ("boundary.json", b"." * (CHUNK_BYTES - 20) + ASSIGNMENT),
        ("dump.sql", PADDING + f"('postgres://app:{SECRET}@db/shop')".encode()),
        ("requests.log", PADDING + f'GET /?access_token={SECRET}&a=b "{{\\"a\\": 1}}"'.encode()),
        ("session.har", PADDING + f'"text": "{{\\"password\\":\\"{SECRET}\\"}}"'.encode()),
        ("bundle.txt", PADDING + f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END".encode()),
        (".env", b"A=1\n" * 70_000 + f"SHOP={SECRET}".encode()),
        ("node_modules/package/.npmrc", f"//registry.test/:_authToken={SECRET}".encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_secret_in_text_file_is_masked_and_redacted(copy_files, name, content):
    masked_content = (copy_files({name: content}) / name).read_bytes()

    assert SECRET.encode() not in masked_content and len(masked_content) == len(content)
    assert redaction.redact(SECRET) == "[redacted]"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("state.db", b"SQLite format 3\0" + ASSIGNMENT),
        ("settings.json", ASSIGNMENT.decode().encode("utf-16")),
        ("dump.json.gz", gzip.compress(PADDING + ASSIGNMENT)),
        ("dump.json.xz", lzma.compress(ASSIGNMENT)),
        ("backup.tar.gz", build_tar("inner.zip", build_zip("app/.env", f"SHOP={SECRET}"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_binary_file_with_secret_is_withheld_until_it_is_unmasked(copy_files, name, content):
    notice = (copy_files({name: content}) / name).read_text()

    assert f"data/{name}" in notice and "`workspace.unmasked`" in notice
    assert redaction.redact(SECRET) == "[redacted]"
    assert (copy_files({}, (f"data/{name}",)) / name).read_bytes() == content


@pytest.mark.parametrize(
    "content",
    [
        b"7z\xbc\xaf\x27\x1c",
        build_zip("a", "b")[:-10],
        build_zip("a.p12", b"0\0"),
        zstd.compress(bytes(2**27)),
    ],
    ids=["unsupported", "truncated", "key_store", "too_large"],
)
def test_archive_that_cannot_be_searched_is_withheld(copy_files, content):
    assert "`workspace.unmasked`" in (copy_files({"archive": content}) / "archive").read_text()


def test_data_and_dependencies_change_only_where_they_contain_a_known_secret(copy_files):
    unchanged_files = {
        "words.jsonl": b'{"token": "something", "author": "author-123", "key": "row-12345"}\n' * 5000,
        "rows.csv.gz": gzip.compress(PADDING),
        "image.png": b"\x89PNG\0" + bytes(range(256)) * 100,
        "tool": b"\x7fELF\0token=format-1234\0",
        "library.whl": build_zip("lexer.py", "token = 'Identifier'"),
        "vendor/lexer/index.js": b"const token = 'Identifier'",
    }

    directory = copy_files({**unchanged_files, ".env": ASSIGNMENT, "vendor/client.js": SECRET.encode()})

    assert {name: (directory / name).read_bytes() for name in unchanged_files} == unchanged_files
    assert (directory / "vendor/client.js").read_text().startswith("place-holder-")


def test_variables_of_a_virtualenv_and_generated_packages_are_masked(copy_files, environment):
    directory = copy_files({".venv/pyvenv.cfg": b"", ".venv/bin/activate": b"export " + ASSIGNMENT}).parent
    (client := directory / "node_modules/.prisma/client/index.js").parent.mkdir(parents=True)
    client.write_text(SECRET)

    mask_worktree_files(
        environment.repo, directory, ["node_modules"], BackendSettings(copy_patterns=("data",))
    )

    for path in (client, directory / "data/.venv/bin/activate"):
        assert "place-holder-" in path.read_text()


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_encoded_secret_is_redacted(copy_files, user):
    copy_files({".env": b"PASSWORD=dummy/pass@word"})

    assert redaction.redact("?p=dummy%2Fpass%40word") == "?p=[redacted]"
    assert "[redacted]" in redaction.redact(base64.b64encode(f"{user}:dummy/pass@word".encode()).decode())


def test_every_file_of_a_large_directory_is_masked(copy_files, environment, tmp_path):
    secrets = [f"dummy-token-{index:04}" for index in range(600)]

    directory = copy_files(
        {f"{index}.yml": f"token: {secret}".encode() for index, secret in enumerate(secrets)}
    )
    station_environment = mask_station_environment(
        ExecutionEnvironment(str(directory.parent), str(environment.repo)),
        tmp_path / "worktrees",
        BackendSettings(copy_patterns=("data",)),
    )

    assert not any("dummy" in file.read_text() for file in directory.iterdir())
    assert set(redaction.redact(" ".join(secrets)).split()) == {"[redacted]"}
    assert str(environment.repo / "data") in station_environment.hidden
    assert station_environment.masked_files == {}


def test_another_process_reads_only_the_files_that_changed(copy_files, monkeypatch):
    copy_files({"a.csv": PADDING * 4, "b.csv": PADDING})
    copied_files._scan_files.cache_clear()
    read_paths, extract_file_secrets = [], copied_files.extract_file_secrets

    def record_path(directory, file):
        read_paths.append(file.path)
        return extract_file_secrets(directory, file)

    monkeypatch.setattr(copied_files, "extract_file_secrets", record_path)
    directory = copy_files({"b.csv": PADDING + ASSIGNMENT})

    assert read_paths == ["data/b.csv"]
    assert SECRET not in (directory / "b.csv").read_text()


def test_file_deleted_during_a_scan_hides_no_other_file(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for name in "abc":
        (directory / name).touch()
    _, deleted_name, last_name = (path.name for path in directory.iterdir())
    files = copied_files.iterate_files(tmp_path, ["data"])

    next(files)
    (directory / deleted_name).unlink()

    assert [file.path for file in files] == [f"data/{last_name}"]
