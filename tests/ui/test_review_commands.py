"""Reviews a task from the real chat, whose editor runs in the client's terminal."""

from tests.support.scripted_project import FIX, FIXED


def test_slash_commands_comment_reword_and_ship(start_chat, scripted_project, environment):
    scripted_project.script_station("build", FIX, {"write": {"calc.py": FIXED + "# Sum.\n"}})
    scripted_project.script_station("ship", {"say": "Draft {turn}"})
    environment.env["VISUAL"] = "echo Reworded >"
    environment.run_crucible("task", "add", "Fix add", "--route", "quick")
    terminal = start_chat()
    terminal.submit_line("/continue T-1")
    terminal.wait_for_text("MESSAGE +Draft 0")
    terminal.submit_line("/comment T-1 calc.py:2 Explain this.")
    terminal.wait_for_text("MESSAGE +Draft 1")
    assert "`calc.py:2`" in scripted_project.list_briefs("build")[1]
    terminal.submit_line("/ship T-1 --edit")
    terminal.wait_for_text("Shipped")
    assert scripted_project.list_commit_subjects() == ["Reworded", "Start"]
