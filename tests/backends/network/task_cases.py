"""A task's reason names a denied host, and the operator decides each host once for the project."""

import asyncio

from crucible.config.task_spec import TaskSpec
from crucible.domain.events import Answer, Question
from tests.backends.network.remote_hosts import send_greeting_response
from tests.support.scripted_project import CHECK, FIX, create_and_advance_task, get_reason_code


async def test_denied_host_stops_task_without_repair_until_it_is_allowed(
    remote_hosts, scripted_project, environment
):
    environment.configure(checks={"tests": f"curl -fsS https://allowed.test && {CHECK}"})

    task = await scripted_project.run_new_task(route="quick", flags={"yolo": True})

    assert (task.state, get_reason_code(task)) == ("waiting", "host_denied")
    assert "allowed.test" in task.reason and "sandbox.network" in task.reason
    assert len(scripted_project.list_briefs("build")) == 1 and not remote_hosts.requests

    writable = [str(scripted_project.script_directory)]
    environment.configure(sandbox={"writable": writable, "network": ["allowed.test"]})
    await scripted_project.run_command("retry_task", "T-1")
    assert (await scripted_project.run_command("advance_task", "T-1", approve=["ship"])).state == "shipped"


async def test_operator_is_asked_once_for_each_host(remote_hosts, scripted_project, environment):
    for port in (8001, 8002, 8003):
        await remote_hosts.start_server(send_greeting_response, "127.0.0.1", port)
    environment.commit_files({"connect.sh": "curl -fsS localhost:8002\n"})
    command = "curl -fs https://allowed.test && ! curl -fs https://denied.test && curl -fs localhost:8001"
    scripted_project.script_station("build", {**FIX, "sh": command})
    check_command = f"curl -fsS https://files.test && sh connect.sh && curl -fsS localhost:8003 && {CHECK}"
    environment.configure(checks={"tests": check_command})
    titles, submissions = [], []

    def answer_question(entry):
        if isinstance(question := entry.event, Question) and question.kind == "permission":
            titles.append(question.title)
            answer = Answer(question.id, allow="denied.test" not in question.title)
            submissions.append(asyncio.create_task(client.submit_answer(answer)))

    spec = TaskSpec(goal="Fix add.", route="quick")
    async with scripted_project.create_client(interactive=True, approve=["ship"]) as client:
        with client.subscribe(answer_question):
            environment.run_git("branch", "start")
            assert (await create_and_advance_task(client, spec)).state == "shipped"
            environment.run_git("reset", "-q", "--hard", "start")
            assert (await create_and_advance_task(client, spec)).state == "shipped"

    assert [title.split()[-1] for title in titles] == [
        "allowed.test",
        "denied.test",
        "localhost:8001",
        "files.test",
        "localhost:8002",
    ]


async def test_only_setup_on_base_adds_hosts(remote_hosts, scripted_project, environment):
    environment.commit_files({"setup.sh": "curl -fsS https://files.test\n"})
    environment.configure(workspace={"setup": "sh setup.sh"})
    files = {**FIX["write"], "setup.sh": "curl -fsS https://files.test && curl -fsS https://denied.test\n"}
    files["uv.lock"] = 'url = "https://denied.test/sample.whl"\n'
    scripted_project.script_station("build", {"write": files, "sh": "curl -fsS https://files.test"})

    task = await scripted_project.run_new_task(route="quick")

    assert get_reason_code(task) == "host_denied" and "access to denied.test." in task.reason
    assert ["files.test" in request for request in remote_hosts.requests] == [True] * 3


async def test_unrelated_denial_does_not_prevent_repair(remote_hosts, scripted_project, environment):
    environment.configure(checks={"tests": f"curl -s https://denied.test; {CHECK}"})
    scripted_project.script_station("build", {"write": {"notes.txt": "two\n"}}, FIX)

    assert (await scripted_project.run_new_task(route="quick")).state == "shipped"
    assert "denied.test" in scripted_project.list_briefs("build")[1]
