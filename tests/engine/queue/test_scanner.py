from crucible.engine.queue.scanner import ProjectScanner


async def queue_findings(queue_harness):
    """Scan as `work --scan` does, without running any task. Return the titles of all tasks."""
    async with queue_harness.create_client() as client:
        await ProjectScanner(client._connection.engine).queue_new_findings()
    return [row.title for row in queue_harness.store.tasks.list_rows()]


async def test_todo_comments_are_queued_once_even_after_moving(queue_harness, environment):
    ignore_files = {".gitignore": "build/\n", ".crucibleignore": "old/\n", "old/a.py": "# TODO: never\n"}
    environment.commit_files({"a.py": "# TODO: cache it\n# FIXME: off by one\n", **ignore_files})
    environment.write_files({"build/a.py": "# TODO: never\n", "draft.py": "# TODO: mine\n"})
    preview = environment.run_crucible("scan").stdout
    assert "a.py:2      FIXME: off by one" in preview and "To queue 3 tasks" in preview
    assert queue_harness.get_task_states() == {}

    assert [finding["task_id"] for finding in environment.run_json("scan", "--apply")] == [
        "T-1",
        "T-2",
        "T-3",
    ]
    assert [
        task.spec.include_uncommitted for task in map(queue_harness.get_task, queue_harness.get_task_states())
    ] == [False, False, True]
    queue_harness.update_task("T-1", state="discarded")
    environment.commit_files({"a.py": "\n\n# TODO: cache it\n# FIXME: off by one\n"})
    assert await queue_findings(queue_harness) == ["TODO: cache it", "FIXME: off by one", "TODO: mine"]


async def test_failing_checks_share_one_task_until_it_is_delivered(queue_harness, environment):
    failing_command = "touch output.tmp; cat broken.txt && exit 1; true"
    optional_check = {"command": "echo untidy; false", "required": False}
    environment.configure(
        checks={
            "tests": failing_command,
            "types": failing_command,
            "style": optional_check,
            "gone": "no-such-program",
        }
    )
    environment.commit_files({"broken.txt": "IndexError\n"})
    expected_titles = ["Fix the failing checks tests and types", "Fix the failing check style"]

    assert await queue_findings(queue_harness) == expected_titles
    assert (
        "IndexError" in queue_harness.get_task("T-1").spec.goal
        and queue_harness.get_task("T-2").spec.checks["style"].required
    )
    assert environment.run_git("status", "--porcelain") == ""
    environment.commit_files({"broken.txt": "KeyError\n"})
    assert await queue_findings(queue_harness) == expected_titles

    queue_harness.update_task("T-1", state="shipped")
    queue_harness.update_task("T-2", state="discarded")
    environment.commit_files({"broken.txt": "IndexError again\n"})
    assert await queue_findings(queue_harness) == [*expected_titles, expected_titles[0]]


async def test_scan_ignores_comments_added_by_comment_tasks(queue_harness, environment):
    environment.commit_files({"a.py": "# TODO: one\n"})
    build = {
        "backend": "command",
        "command": ["sh", "-c", "echo '# TODO: one more thing' > a.py; echo Done."],
    }
    environment.configure(stations={"build": build})

    assert await queue_harness.run_queue(scan=True) == 0
    environment.commit_files({"b.py": "# TODO: from a person\n"})
    assert await queue_findings(queue_harness) == ["TODO: one", "TODO: from a person"]
    assert [finding["new"] for finding in environment.run_json("scan", "--only", "marks")] == [True, False]
