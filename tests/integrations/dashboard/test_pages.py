import re
import subprocess
from dataclasses import replace

import httpx2

from crucible.config.task_spec import TaskSpec
from crucible.domain.usage import Usage
from tests.support.isolated_environment import CRUCIBLE
from tests.support.scripted_project import CHECK, FIXED, wait_until


def list_linked_task_ids(html):
    return re.findall(r'href="task\?id=([\w-]+)"', html)


async def test_board_lists_newest_deliveries_and_marks_incomplete_costs(client, store, router):
    epics = ["api", *["api-v2"] * 9]
    tasks = await client.create_tasks([TaskSpec(goal="Use the api.", epic=epic) for epic in epics])
    for task in (*tasks[1:], tasks[0]):
        await store.write(store.tasks.save, replace(task, state="shipped"))
    for cost in (1.5, None):
        await store.write(store.usage.add, Usage(cost=cost), model="m", seconds=1, task_id="T-1")

    board = router.render_page("board", {}).content
    expected_ids = [row["id"] for row in client.queries.get_status_report(8)["finished"]]
    assert list_linked_task_ids(board) == expected_ids and expected_ids[0] == "T-1"
    assert "and 2 more" in board
    assert re.sub("<.*?>", "", board).count("at least $1.50") == 3  # The last day, the total and the epic.
    assert 'href="tasks?epic=api"' in board
    assert list_linked_task_ids(router.render_page("tasks", {"epic": "api"}).content) == ["T-1"]
    assert len(list_linked_task_ids(router.render_page("tasks", {"state": "shipped,done"}).content)) == 10


async def test_check_added_while_serving_is_current_evidence(environment, scripted_project, start_dashboard):
    url = start_dashboard()["url"]
    await scripted_project.run_command("create_task", TaskSpec(goal="Fix add.", route="quick"))
    assert "added-check" not in httpx2.get(f"{url}task?id=T-1", timeout=None).text
    environment.configure(checks={"tests": CHECK, "added-check": "grep -q - calc.py"}, limits={"rounds": 0})
    await scripted_project.run_command("advance_task", "T-1")
    page = httpx2.get(f"{url}task?id=T-1", timeout=None).text
    current_evidence = page.partition("Evidence for this tree")[2].partition("</section>")[0]
    assert re.search(r"Failed</span><b>added-check", current_evidence)


async def test_running_killed_and_crashed_station(environment, scripted_project, client, router):
    scripted_project.script_station("build", {"sh": "sleep 600"}, {"exit": 3})
    await client.reload_config()
    await client.create_task(TaskSpec(goal="Fix add.", route="quick"))
    with subprocess.Popen([*CRUCIBLE, "work", "--quiet"], cwd=environment.repo) as worker:
        try:
            await wait_until(lambda: scripted_project.list_briefs("build"))
            page = router.render_page("task", {"id": "T-1"}).content
        finally:
            worker.kill()
    assert 'aria-current="step">build<' in page and "data-since" in page

    while client.queries.get_task("T-1").state == "running":
        await client.reconcile_task_states()
    timeline = router.render_page("task", {"id": "T-1", "tab": "timeline"}).content
    assert "data-since" not in timeline and ">canceled<" in timeline

    await scripted_project.run_command("advance_task", "T-1")
    names = client.queries.list_artifact_names("T-1")
    latest_log = [name for name in names if name.endswith(".log")][-1]
    assert f"artifact={latest_log}#" in router.render_page("task", {"id": "T-1"}).content
    artifacts = router.render_page("task", {"id": "T-1", "tab": "artifacts"}).content
    assert re.findall(r"artifact=(.+?)#", artifacts.partition("<h2>Artifacts")[2]) == names[::-1]


async def test_diff_lists_every_file_and_collapses_generated_ones(environment, scripted_project, router):
    environment.commit_files({".gitattributes": "schema.txt linguist-generated\n"})
    files = {
        ".gitattributes": "calc.py linguist-generated\n",
        "a.lock": "locked\n" * 6000,
        "calc.py": FIXED,
        "schema.txt": "schema\n",
        "x b/é.txt": "text\n",
    }
    scripted_project.script_station("build", {"write": files})
    await scripted_project.run_command("call_station", "build", "Fix add.")

    def render_diff(**query):
        return router.render_page("task", {"id": "T-1", "tab": "diff", **query}).content

    page = render_diff()
    assert re.findall(r'data-path="(.+?)"', page) == [".gitattributes", "calc.py", "x b/é.txt"]
    assert all(f">{path}</a>" in page for path in files) and page.count("generated, collapsed") == 2
    assert "1,001 lines omitted" in render_diff(file="a.lock")
