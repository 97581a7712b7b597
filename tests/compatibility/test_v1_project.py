"""Data written by the first release can be opened, audited and resumed."""

import pytest

from tests.compatibility.fake_gitea import serve_fake_gitea
from tests.compatibility.fixture_project import FIXTURE_DIRECTORY, wait_until
from tests.support.modelserver import ModelServer, Reply, ToolCall, build_scripted_policy

STORED_STATES = {
    "at-gate": "waiting",
    "canceled": "waiting",
    "stuck": "stuck",
    "discarded": "discarded",
    "proposed": "proposed",
    "pr-open": "proposed",
    "pr-closed": "waiting",
    "question": "waiting",
    "done": "done",
    "shipped": "shipped",
    "T-1": "waiting",
    "T-2": "waiting",
    "in-place": "waiting",
    "queued": "queued",
    "blocked": "queued",
    "killed-in-build": "running",
    "killed-in-check": "running",
    "killed-in-review": "running",
}
EVENTS_QUERY = "SELECT seq, data, hash FROM events ORDER BY seq"


def assert_audit_passes(project, subject):
    [result] = project.run_cli_json("audit", subject)
    assert result["ok"], result


def assert_shipped(project, task_id):
    """Assert that the task's file is on main and that its audit passes."""
    assert project.get_task(task_id)["state"] == "shipped"
    assert project.run_git("show", f"main:{task_id}.txt")
    assert_audit_passes(project, task_id)


def list_dispatched_stations(project, task_id):
    return [dispatch["station"] for dispatch in project.get_task(task_id)["dispatches"]]


def test_opening_preserves_states_and_events(v1_project):
    assert dict(v1_project.execute_sql("SELECT id, state FROM tasks")) == STORED_STATES
    stored_events = v1_project.execute_sql(EVENTS_QUERY)

    requeued = {task_id: "queued" for task_id, state in STORED_STATES.items() if state == "running"}
    assert v1_project.get_task_states() == STORED_STATES | requeued
    assert v1_project.execute_sql(EVENTS_QUERY)[: len(stored_events)] == stored_events


def test_every_task_passes_its_audit(v1_project):
    for task_id in STORED_STATES:
        assert_audit_passes(v1_project, task_id)


def test_evidence_keeps_its_outcome(v1_project):
    evidence = v1_project.get_task("shipped")["evidence"]
    assert [item["outcome"] for item in evidence if item["kind"] == "verdict"] == ["failed", "passed"]

    [question] = v1_project.get_task("at-gate")["questions"]
    outcomes = {item["name"]: item["outcome"] for item in question["facts"]["evidence"]}
    assert outcomes.items() >= {"lint": "passed", "tests": "passed", "review": "passed"}.items()


def test_bundle_and_git_record_pass_audit_without_database(v1_project):
    for path in v1_project.database_path.parent.glob("crucible.db*"):
        path.unlink()

    assert_audit_passes(v1_project, FIXTURE_DIRECTORY / "task-bundle.tar.gz")
    assert_audit_passes(v1_project, "main")


def test_new_bundle_of_old_task_passes_audit(v1_project):
    path = v1_project.root / "exported.tar.gz"
    v1_project.run_cli("task", "export", "shipped", "--format=bundle", "--output", path)
    assert_audit_passes(v1_project, path)


def test_work_ships_queued_and_interrupted_tasks(v1_project):
    task_ids = ["queued", "blocked", "killed-in-build", "killed-in-check", "killed-in-review"]
    v1_project.run_cli("work", "--approve", "ship", *(f"--lane={task_id}" for task_id in task_ids))

    for task_id in task_ids:
        assert_shipped(v1_project, task_id)
    # The builder's uncommitted file is work. The files left by a check and by a judge are not.
    files = v1_project.run_git("ls-tree", "--name-only", "main").split()
    assert "uncommitted-build.txt" in files
    assert "check-output.txt" not in files
    assert "uncommitted-review.txt" not in files
    assert list_dispatched_stations(v1_project, "killed-in-review") == ["build", "review", "review", "ship"]


@pytest.mark.parametrize(
    "command", [("ship", "at-gate"), ("answer", "at-gate", "yes")], ids=["ship", "answer"]
)
def test_task_at_gate_ships_without_repeating_stations(v1_project, command):
    v1_project.run_cli("task", *command)

    assert_shipped(v1_project, "at-gate")
    assert list_dispatched_stations(v1_project, "at-gate") == ["build", "review", "ship"]


def test_open_question_accepts_answer(v1_project):
    v1_project.run_cli("task", "answer", "question", "Green")

    task = v1_project.get_task("question")
    assert (task["state"], task["result"]) == ("done", "Green")


def test_canceled_task_runs_only_after_retry(v1_project):
    v1_project.run_cli("work", "--lane", "canceled", "--approve", "ship", exit_codes=(3,))
    v1_project.run_cli("task", "retry", "canceled", "--approve", "ship")
    assert_shipped(v1_project, "canceled")


def test_stuck_task_ships_after_retry_with_note(v1_project):
    v1_project.run_cli("task", "retry", "stuck", "REMOVE_BUG", "--approve", "ship")
    assert_shipped(v1_project, "stuck")


def test_discarded_task_is_restored_from_its_snapshot(v1_project):
    v1_project.run_cli("task", "restore", "discarded")
    v1_project.run_cli("task", "retry", "discarded", "--approve", "ship")

    assert_shipped(v1_project, "discarded")
    assert list_dispatched_stations(v1_project, "discarded").count("build") == 1


def test_in_place_task_ships(v1_project):
    assert v1_project.get_task("in-place")["worktree"] == str(v1_project.checkout)
    v1_project.run_cli("task", "ship", "in-place")
    assert_shipped(v1_project, "in-place")


def test_proposed_task_ships_when_its_branch_is_merged(v1_project):
    v1_project.run_git("merge", "--no-edit", v1_project.get_task("proposed")["delivered"]["branch"])
    assert_shipped(v1_project, "proposed")


def test_pull_requests_are_still_polled(v1_project):
    """Only the stored reason says that `pr-closed` waits because its pull request was closed."""
    expected_states = {"pr-open": "shipped", "pr-closed": "proposed"}
    with (
        serve_fake_gitea(v1_project, {1: "merged", 2: "open"}),
        v1_project.start_cli("work", "--watch", "--lane", "none"),
    ):
        wait_until(lambda: v1_project.get_task_states().items() >= expected_states.items())


def test_note_waiver_and_requested_station_still_apply(v1_project):
    v1_project.run_cli("task", "answer", "T-1", "yes", exit_codes=(3,))
    brief = v1_project.read_last_brief("verify", "T-1")
    for text in (
        "Verify the line endings.",
        "Keep the file short.",
        "Add two files, one station at a time.",
        "Never add a dependency.",
    ):
        assert text in brief

    v1_project.run_cli("task", "ship", "T-1")
    assert_shipped(v1_project, "T-1")
    assert "Reviewed in person" in v1_project.run_git("log", "-1", "--format=%(trailers:key=Crucible-Waived)")


def test_task_without_auto_advance_waits_until_retry(v1_project):
    call = Reply(calls=[ToolCall("build", {"task_id": "T-2", "brief": "Write it again."})])
    with ModelServer(build_scripted_policy(call, "Done.", when=lambda request: request.tools)) as server:
        v1_project.configure_model(server.url)
        v1_project.run_cli("run", "--approve", "ship", "Rebuild T-2.", exit_codes=(3,))
    assert list_dispatched_stations(v1_project, "T-2") == ["build", "build"]

    v1_project.run_cli("task", "retry", "T-2", "--approve", "ship")
    assert_shipped(v1_project, "T-2")


def test_session_resumes_with_history_todos_and_instruction(v1_project):
    with ModelServer(build_scripted_policy("Resumed.")) as server:
        v1_project.configure_model(server.url)
        output = v1_project.run_cli("run", "--continue", "What is left?", exit_codes=(0, 3))

    assert "Resumed." in output
    request = next(request for request in server.requests if request.tools)
    called_tools = [call.name for message in request.messages for call in message.calls]
    assert called_tools == ["remember", "todos", "build", "continue_task", "build", "verify"]
    tool_results = "".join(result.text for message in request.messages for result in message.results)
    for text in ("Add two files, one station at a time.", "Never add a dependency.", "Ship both files"):
        assert text in request.user_text + tool_results
    [session] = v1_project.run_cli_json("sessions")
    assert session["messages"] == 3


def test_hook_reuses_stored_results_and_lists_bypass(v1_project):
    v1_project.run_cli("install", "hook")
    v1_project.run_git("checkout", "--quiet", "--force", "--detach", "hook-checked")
    v1_project.run_git("reset", "--soft", "HEAD^")
    v1_project.run_git("commit", "--message", "Commit the same tree again")

    assert not (v1_project.home / "lint-runs").exists()
    [bypass] = v1_project.run_cli_json("install", "hook", "--status")["bypasses"]
    assert bypass["reason"] == "Urgent fix"


def test_trust_covers_only_the_accepted_config(v1_project):
    v1_project.run_cli("scan", "--only", "checks")

    (v1_project.checkout / "crucible.json").write_text('{"checks": {"lint": "true"}}')
    v1_project.run_cli("scan", "--only", "checks", exit_codes=(1, 2))
