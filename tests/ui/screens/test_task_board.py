import asyncio
from pathlib import Path

from crucible.actions import SuggestedAction
from crucible.config.task_spec import TaskSpec
from crucible.domain.status_reason import StatusReason
from crucible.domain.task import Task
from crucible.ui.screens import show_artifacts, show_tasks
from crucible.ui.screens.task_board import TaskBoardScreen
from tests.support.scripted_project import BROKEN, FIX, FIXED, wait_until
from tests.ui.screens.driver import open_viewer


async def start_task(client):
    task = await client.create_task(TaskSpec(goal="Fix add.", route="quick"))
    return asyncio.create_task(client.advance_task(task.id))


async def create_reviewed_task(client, update_task):
    """Return a task that has passed its review and has no open gate."""
    task = await client.create_task(TaskSpec(goal="Fix add.", route="quick"))
    await update_task(task.id, auto_advance=False)
    for station in ("build", "review"):
        task = (await client.call_station(station, "Go.", task.id)).task
    return task


async def test_tasks_needing_operator_are_first_and_selection_follows_task(client, store, update_task):
    states = ("shipped", "queued", "stuck", "done", "queued")
    tasks = [Task("", TaskSpec(goal=f"Job {number}"), state) for number, state in enumerate(states, 1)]
    await store.write(store.tasks.add, tasks)
    async with open_viewer(show_tasks(client)) as viewer:
        await viewer.wait_for_text(
            "T-3 Stuck.*\n.*T-2 Queued.*\n.*T-5 Queued.*\n.*T-4 Done.*\n.*T-1 Shipped", "1 WAITING"
        )
        await viewer.send_keys("jj", "› T-5")
        await update_task("T-5", state="stuck", status_reason=StatusReason("error", "Build failed."))
        await viewer.wait_for_text("› T-5 Stuck", "Build failed", "2 WAITING")
        await viewer.send_keys("/QUEUED job\r", "› T-2", "1/1")
        await viewer.send_keys("s", "(?i)T-2 cannot ship|cannot ship T-2")
        await viewer.send_keys("?", "retry", "half page up")


async def test_row_is_updated_when_detail_is_newer_than_last_event(client, update_task):
    await client.create_task(TaskSpec(goal="Job"))
    await update_task("T-1", state="running")
    screen = TaskBoardScreen(client)
    await update_task("T-1", state="waiting")
    screen.render_body(80, 20)
    assert screen.selected_item.state == "waiting"


async def test_suggested_actions_are_shown_as_keys_or_slash_commands(client, update_task):
    await client.create_task(TaskSpec(goal="Job"))
    actions = (SuggestedAction("retry", "T-1"), SuggestedAction("skip", "T-1", "tests", "To ship anyway"))
    await update_task(
        "T-1", state="stuck", status_reason=StatusReason("rounds_exhausted", "Failed.", actions)
    )
    async with open_viewer(show_tasks(client)) as viewer:
        await viewer.wait_for_text("To retry, press r", "To ship anyway, run: /skip T-1 tests WHY")
        assert "crucible task" not in viewer.text


async def test_board_shows_and_cancels_task_of_another_engine(scripted_project, client):
    scripted_project.script_station("build", {"sh": "echo first output; sleep 300"})
    async with scripted_project.create_client() as other_client, open_viewer(show_tasks(client)) as viewer:
        task_run = await start_task(other_client)
        await viewer.wait_for_text("T-1 Running", "first output")
        await viewer.send_keys("x\r", "T-1 Waiting")
        assert (await task_run).status_reason.code == "canceled"


async def test_live_log_is_tailed_and_canceled_task_can_be_retried(scripted_project, client):
    signal_path = scripted_project.script_directory / "continue"
    blocking_script = (
        f'echo first output; until [ -e "{signal_path}" ]; do sleep 0.05; done; echo second output; sleep 300'
    )
    scripted_project.script_station("build", {"sh": blocking_script}, FIX)
    await start_task(client)
    async with open_viewer(show_tasks(client)) as viewer:
        await viewer.wait_for_text("LIVE .*build.log", "first output")
        await viewer.send_keys("l", "LOG", "first output")
        signal_path.touch()
        await viewer.wait_for_text("second output")
        await viewer.send_keys("qx\r", "was canceled")
        await viewer.send_keys("rCheck the sign.\r", "GATE T-1 requires your answer")
    assert "Check the sign." in scripted_project.list_briefs("build")[-1]


async def test_ship_displays_gate_and_continues_after_viewer_closes(environment, scripted_project, client):
    scripted_project.script_station("build", FIX, {"write": {"calc.py": f"{FIXED}# Sums.\n"}})
    task_run = await start_task(client)
    async with open_viewer(show_tasks(client)) as viewer:
        await viewer.wait_for_text("Waiting")
        await viewer.send_keys("s", "Commit to main", "Passed +tests", "Passed +review", "calc.py")
        await viewer.send_keys("d", r"return a \+ b")
        await viewer.send_keys("qn", "› n Refuse")
        await viewer.confirm_choice("REASON")
        await viewer.send_keys("Add a comment.\r", "GATE T-1 requires your answer")
        assert "Add a comment." in scripted_project.list_briefs("build")[-1]
        assert scripted_project.list_commit_subjects() == ["Start"]
        await viewer.send_keys("s", "SHIP", r"\+2 −1")
        await viewer.send_keys("y", "› y Approve")
        await viewer.confirm_choice("you approved")
    assert (await task_run).state == "shipped"
    assert "# Sums." in (environment.repo / "calc.py").read_text()


async def test_task_without_open_gate_ships_once_its_message_is_seen(environment, client, update_task):
    await create_reviewed_task(client, update_task)
    async with open_viewer(show_tasks(client)) as viewer:
        await viewer.send_keys("s", "Commit to main")
        await viewer.send_keys("y", "› y Approve")
        await viewer.confirm_choice("GATE T-1 requires your answer")
        await viewer.wait_for_text("T-1 Waiting")
        await viewer.send_keys("s", "It subtracted")
        await viewer.send_keys("y", "› y Approve")
        await viewer.confirm_choice("you approved")
    await wait_until(lambda: client.queries.get_task("T-1").state == "shipped")
    assert (environment.repo / "calc.py").read_text() == FIXED


async def test_approval_is_rejected_if_tree_changed_after_display(environment, client, store, update_task):
    task = await create_reviewed_task(client, update_task)
    async with open_viewer(show_tasks(client)) as viewer:
        await viewer.send_keys("s", "Commit to main")
        Path(task.change.directory, "calc.py").write_text(f"{FIXED}# Not displayed.\n")
        await client.call_station("review", "Again.", task.id)
        await viewer.send_keys("y", "› y Approve")
        await viewer.confirm_choice(r"TASKS(.|\n)*Cannot approve T-1")
    assert "approval" not in {item.kind for item in store.tasks.list_evidence(task.id)}
    assert (environment.repo / "calc.py").read_text() == BROKEN


async def test_artifacts_are_rendered_copied_and_tailed(client, store):
    artifacts = store.artifacts
    await client.create_tasks([TaskSpec(goal="Job")] * 60)
    artifacts.write("T-1", "oldest.md", "Old.")
    artifacts.write("T-60", "report.md", "# Heading\n\n- point\x1b]0;title\x07\n")
    log_path = artifacts.get_path("T-60", artifacts.write("T-60", "tests.log", "start\n" * 100))
    async with open_viewer(show_artifacts(client, None)) as viewer:
        await viewer.wait_for_text("3 artifacts", "T-1 +001 oldest.md", "100 start")
        log_path.write_text("start\n" * 100 + "finish\n")
        await viewer.wait_for_text("101 finish")
        await viewer.send_keys("j", "• point")
        await viewer.send_keys("vc", "1 # Heading", "Copied")
        assert viewer.clipboard_text == "# Heading\n\n- point\n" and "\x1b]0" not in viewer.raw_output
