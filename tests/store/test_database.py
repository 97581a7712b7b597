import sqlite3
import subprocess
from contextlib import closing

import pytest

from crucible.domain.events import Notice
from crucible.errors import CrucibleError
from crucible.store import Store
from tests.support.isolated_environment import CRUCIBLE


def test_newer_revision_is_rejected(environment, store):
    path = store.database.path
    store.close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(CrucibleError, match="newer Crucible"):
        Store(environment.load_project())


def test_corrupt_database_is_rejected_and_not_modified(environment):
    content = "not a database" * 200
    environment.write_files({"other/crucible.db": content})

    with pytest.raises(CrucibleError, match="is corrupt"):
        Store(environment.load_project(data_dir=environment.repo / "other"))
    assert (environment.repo / "other" / "crucible.db").read_text() == content


def test_truncated_database_is_not_silently_reset(environment, store):
    store.close()
    store.database.path.write_bytes(b"")

    with pytest.raises(CrucibleError, match="truncated to 0 bytes"):
        Store(environment.load_project())


def test_corrupt_table_page_is_reported_in_one_line(environment, store):
    store.close()
    with closing(sqlite3.connect(store.database.path)) as connection:
        page_numbers = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE tbl_name = 'tasks'"
        ).fetchall()
    with store.database.path.open("r+b") as file:
        for (page_number,) in page_numbers:
            file.seek((page_number - 1) * 4096)
            file.write(b"\xff" * 4096)

    result = environment.run_crucible("task", "list")

    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "crucible.db is corrupt" in line


def test_full_database_is_reported_as_a_full_disk(store):
    with pytest.raises(CrucibleError, match="disk is full"), store.database.write() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        store.events.append(Notice("x" * 100_000, task_id="T-1"))

    assert store.events.list_for_task("T-1") == []


def test_concurrent_processes_create_one_database(environment):
    environment.commit_files({"a": ""})
    processes = [
        subprocess.Popen([*CRUCIBLE, "task", "add", f"Goal {index}"], cwd=environment.repo)
        for index in range(4)
    ]

    assert [process.wait() for process in processes] == [0] * 4
    assert [task["id"] for task in environment.run_json("task", "list")] == ["T-1", "T-2", "T-3", "T-4"]
    assert environment.run_git("status", "--porcelain") == ""


def test_failed_transaction_is_rolled_back(store):
    with pytest.raises(KeyError), store.database.write():
        store.events.append(Notice("rolled back", task_id="T-1"))
        raise KeyError

    assert store.events.list_for_task("T-1") == []


async def test_secrets_are_redacted_from_events_and_artifacts(environment, store):
    environment.env["OPENAI_API_KEY"] = "sk-very-secret"
    received_events = []
    with store.feed.subscribe(received_events.append):
        await store.write(store.events.append, Notice("The key is sk-very-secret.", task_id="T-1"))
    name = store.artifacts.write("T-1", "report.md", "sk-very-secret")

    assert received_events
    assert "secret" not in f"{received_events} {store.events.list_for_task('T-1')}"
    assert "secret" not in store.artifacts.read("T-1", name)


def test_artifact_name_cannot_traverse_directories(store):
    store.artifacts.write("T-1", "report.md", "text")

    with pytest.raises(CrucibleError, match="no artifact"):
        store.artifacts.read("T-1", "../../crucible.db")


def test_project_root_is_rejected_as_data_directory(environment):
    result = environment.run_crucible("--data-dir", ".", "status")

    assert result.returncode == 2
    assert "is the project root" in result.stderr
    assert not (environment.repo / ".gitignore").exists()
