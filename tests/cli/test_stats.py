from sqlalchemy import update

from crucible.config.task_spec import TaskSpec
from crucible.domain.evidence import Evidence
from crucible.domain.task import Task
from crucible.domain.usage import Usage
from crucible.store.usage import usage
from tests.cli.invocation import invoke_cli, invoke_cli_json


def test_unused_project_has_empty_stats(environment):
    assert invoke_cli("stats").stdout == "Nothing has run in this project yet.\n"
    assert invoke_cli_json("stats")["total"]["calls"] == 0


def test_usage_is_grouped_and_unknown_cost_is_not_zero(environment, store):
    store.usage.add(Usage(1000, 100, 400, 2.0), model="opus", seconds=60, station="build")
    with store.database.write() as db:
        db.execute(update(usage), {"time": 86400 * 400})
    store.usage.add(Usage(500, 50, 0, 0.25), model="opus", seconds=30, station="review")
    store.usage.add(Usage(10, 1), model="local", seconds=2)
    stats = invoke_cli_json("stats")
    assert [(row["name"], row["input"], row["cost"], row["seconds"]) for row in stats["by_model"]] == [
        ("local", 10, None, 2),
        ("opus", 1500, 2.25, 90),
    ]
    assert [row["name"] for row in stats["by_station"]] == ["(supervisor)", "build", "review"]
    assert stats["by_day"][0]["name"].startswith("1971-02") and stats["by_day"][0]["calls"] == 1
    recent = invoke_cli("stats", "--days", "7").stdout
    assert "In all: 561 tokens, cost $0.25, and 1 call with no price." in recent and "build" not in recent


def test_first_pass_rate_counts_unrepaired_tasks_and_first_verdicts(environment, store):
    passed, failed, void = (
        Evidence("verdict", "review", "tree", outcome) for outcome in ("passed", "failed", "void")
    )
    repair = Evidence("report", "build", "tree", "passed", repair=True)
    for state, items in (
        ("shipped", [void, passed]),
        ("shipped", [failed, repair, passed]),
        ("stuck", [failed]),
        ("waiting", [passed]),
    ):
        [task] = store.tasks.add([Task("", TaskSpec(goal="Work."), state)])
        for item in items:
            store.tasks.add_evidence(task.id, item)
    rates = invoke_cli_json("stats")["first_pass"]
    assert (rates["passed"], rates["of"]) == (1, 3)
    assert rates["by_station"] == {"review": {"passed": 2, "of": 4, "rate": 0.5}}


def test_builder_totals_count_each_level_for_its_own_agent(environment, store):
    built, escalated = (Evidence(kind, "build", "tree", "passed") for kind in ("report", "escalation"))
    repaired = Evidence("report", "build", "tree", "passed", repair=True)
    for state, items, models in (
        ("shipped", [built], ["sonnet"]),
        ("shipped", [built, repaired, repaired, escalated, built], ["sonnet"] * 3 + ["opus"]),
        ("stuck", [built], ["opus"]),
        ("waiting", [built], ["opus"]),
    ):
        [task] = store.tasks.add([Task("", TaskSpec(goal="Work."), state)])
        for item in items:
            store.tasks.add_evidence(task.id, item)
        for model in models:
            store.dispatches.finish(
                store.dispatches.start(task.id, None, "build", "claude"), "done", model=model
            )
    store.usage.add(Usage(10, 1), model="opus", seconds=2)
    first_pass = {"passed": 1, "of": 2, "rate": 0.5}
    assert invoke_cli_json("stats")["by_builder"] == [
        {"backend": "claude", "model": "opus", "first_pass": first_pass, "repair_count": 0},
        {"backend": "claude", "model": "sonnet", "first_pass": first_pass, "repair_count": 2},
    ]
    assert "claude sonnet 2 50% 2 1.0" in " ".join(invoke_cli("stats").stdout.split())
