"""Snapshots of every brief in a session. After an intended change, run with UPDATE_SNAPSHOTS=1."""

import os
import re
from pathlib import Path

from crucible.config.task_spec import TaskSpec
from crucible.engine.client import TaskOrigin
from tests.support.scripted_project import BROKEN, FIX, FIXED, PASS, build_failing_step

SNAPSHOT_DIRECTORY = Path(__file__).with_name("briefs")
UPDATES_SNAPSHOTS = bool(os.environ.get("UPDATE_SNAPSHOTS"))
REQUEST = "Fix add, add a sub function, and document what add does."
CHECK_SCRIPT = "! grep -Hn 'a [*] b' calc.py\n"
DOCUMENTED = "def add(a, b):\n    return a {} b  # The sum.\n"


def normalize_brief(brief, station):
    """Replace the station's own prompt, which is in `stations/`, and hashes that depend on the time."""
    brief = brief.replace(station.prompt, "<prompt>")
    return re.sub(r"\b[0-9a-f]{40}\b|\b[0-9a-f]{7}(?= Fix add)|(?<=index )\S+", "<hash>", brief)


async def test_briefs_of_three_task_session_match_snapshots(scripted_project, environment):
    environment.commit_files({"check.sh": CHECK_SCRIPT}, "Add a check")
    environment.configure(checks={"tests": "sh check.sh"}, routes={"short": ["build", "review", "ship"]})
    origin = TaskOrigin(REQUEST, request_id="request")
    goals = {
        "Fix add": "add subtracts.",
        "Add sub": "Add sub(a, b).",
        "Document add": "Explain add in a comment.",
    }
    report = "All tests pass and it works perfectly.\n\nCaveats: I did not test floats."

    async with scripted_project.create_client() as client:
        for title, goal in goals.items():
            await client.create_task(TaskSpec(title=title, goal=goal, route="short"), origin)
        scripted_project.script_station(
            "build", {"write": {"calc.py": BROKEN.replace("-", "*")}}, {**FIX, "say": report}
        )
        await client.advance_task("T-1")

        scripted_project.script_station(
            "build",
            {"write": {"sub.py": "def sub(a, b):\n"}, "exit": 1, "say": "Killed."},
            {"write": {"sub.py": "def sub(a, b):\n    return b - a\n"}},
            {"write": {"sub.py": "def sub(a, b):\n    return a - b\n"}},
        )
        scripted_project.script_station("review", build_failing_step("The operands are swapped."), PASS)
        await client.advance_task("T-2")

        scripted_project.script_station(
            "build", *({"write": {"calc.py": DOCUMENTED.format(operator)}} for operator in "-+")
        )
        scripted_project.script_station("review", PASS)
        await client.advance_task("T-3")
        await client.ship_task("T-1")
        await client.ship_task("T-3")

        scripted_project.script_station("build", {"write": {"calc.py": f"{FIXED}\nplus = add\n"}})
        spec = TaskSpec(goal="Add the alias plus.", follows="T-1", route="short")
        await client.advance_task((await client.create_task(spec, TaskOrigin(spec.goal))).id)
        stations = client.config.stations

    for task_id in ("T-1", "T-2", "T-3", "T-4"):
        briefs = [
            normalize_brief(brief, stations[name])
            for name in ("build", "review", "ship")
            for brief in scripted_project.list_briefs(name, task_id)
        ]
        text, path = f"\n{'=' * 80}\n\n".join(briefs), SNAPSHOT_DIRECTORY / f"{task_id}.txt"
        if UPDATES_SNAPSHOTS:
            path.write_text(text)
        assert text == path.read_text()
    [review_brief] = scripted_project.list_briefs("review", "T-1")
    assert "I did not test floats." in review_brief and "works perfectly" not in review_brief
