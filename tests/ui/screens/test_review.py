import json

from crucible.config.task_spec import TaskSpec
from crucible.ui.screens import show_diff
from tests.support.scripted_project import FIX, FIXED, create_and_advance_task, get_reason_code, wait_until
from tests.ui.screens.driver import open_viewer

FINDINGS = [
    {"severity": "minor", "message": "No type hints.", "path": "calc.py", "line": 1},
    {"severity": "minor", "message": "Outside the hunks.", "path": "calc.py", "line": 90},
    {"severity": "minor", "message": "Another file.", "path": "notes.txt", "line": 1},
]


async def test_review_shows_findings_sends_comments_and_then_shows_only_the_response(scripted_project):
    verdict = json.dumps({"verdict": "pass", "findings": FINDINGS})
    scripted_project.script_station("review", {"say": f"```json\n{verdict}\n```"})
    scripted_project.script_station("build", FIX, {"write": {"calc.py": FIXED + "# Sum.\n"}})
    async with scripted_project.create_client() as client:
        await create_and_advance_task(client, TaskSpec(goal="Fix add.", route="quick"))
        async with open_viewer(show_diff(client, "T-1"), (100, 30)) as viewer:
            await viewer.wait_for_text(
                r"(?s)It subtracted\..*notes.txt:1 Another file.*┃ calc.py",
                r"┃ calc.py.*\n.*line 90 Outside the hunks",
                r"def add\(a, b\):\n.*review · minor No type hints",
            )
            await viewer.send_keys("aajj\rWhy was it so?\r", r"return a - b\n.*you Why was it so")
            await viewer.send_keys(
                "jj\rExplain\r\r this.\r", r"return a \+ b\n.*you Explain this", "2 unsent"
            )
            await viewer.send_keys("q", "Enter discards 2 unsent comments")
            await viewer.send_keys("\x03", "next finding")

            (client.queries.get_worktree_path("T-1") / "manual.txt").write_text("By hand.\n")
            await viewer.wait_for_text("2 files", "2 unsent", r"return a \+ b\n.*you Explain this")
            await viewer.send_keys("S", "Enter sends 2 comments")
            await viewer.send_keys("\r")
            await viewer.task

        await wait_until(lambda: get_reason_code(client.queries.get_task("T-1")) == "approval_required")
        [_, brief] = scripted_project.list_briefs("build")
        assert (
            "return a - b\n```\n\n> Why was it so?" in brief
            and "return a + b\n```\n\n> Explain this." in brief
        )
        async with open_viewer(show_diff(client, "T-1"), (100, 30)) as viewer:
            await viewer.wait_for_text("since your review", r"\+ # Sum", "sent Explain this")
            assert "a - b" not in viewer.text and "By hand" not in viewer.text
            await viewer.send_keys("i", "a - b", "By hand")
