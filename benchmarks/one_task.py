"""One task with the real Claude Code and an instant model: a plain script, Crucible, and TAKT.

The job is a one-line bug with a failing test. Run: python -m benchmarks.one_task
"""

import re
import shutil
from pathlib import Path

from benchmarks.measuring import (
    CRUCIBLE,
    create_temporary_environment,
    measure_medians,
    print_ratio,
    time_command,
)
from tests.support.agent_clis import install_agent_cli
from tests.support.modelserver import ModelServer, Reply, ToolCall
from tests.support.scripted_project import BROKEN, FIXED, format_verdict

RUN_COUNT = 11
TAKT = Path(__file__).parent / "rivals" / "node_modules" / ".bin" / "takt"
TEST_SOURCE = "import unittest\nimport calc\n\n\nclass Add(unittest.TestCase):\n    def test_add(self):\n"
TEST_SOURCE += "        self.assertEqual(calc.add(2, 3), 5)\n"
CHECK = "python -B -m unittest -q"
GOAL = "FIX-STEP Make add add."
CLAUDE = "claude -p --output-format stream-json --verbose"
PLAIN_SCRIPT = (
    f"echo '{GOAL}' | {CLAUDE} --permission-mode acceptEdits --allowedTools Bash && {CHECK} && "
    f"echo REVIEW-STEP | {CLAUDE} --permission-mode dontAsk && git commit -qam Fix"
)
TAKT_WORKFLOW = """\
name: job
initial_step: implement
max_steps: 10
steps:
  - name: implement
    persona: coder
    edit: true
    required_permission_mode: edit
    provider_options: {claude: {allowed_tools: [Read, Glob, Grep, Edit, Write, Bash]}}
    rules: [{condition: Implementation complete, next: review}]
  - name: review
    persona: supervisor
    edit: false
    instruction: REVIEW-STEP Review the change.
    provider_options: {claude: {allowed_tools: [Read, Glob, Grep, Bash]}}
    rules: [{condition: Approved, next: COMPLETE}, {condition: Needs fix, next: implement}]
"""
TAKT_TASKS = f"""\
tasks:
  - {{name: fix, slug: fix, status: pending, content: "{GOAL}", workflow: job, worktree: true,
     branch: takt/fix, created_at: "2027-01-01T00:00:00.000Z", started_at: null, completed_at: null}}
"""


def get_station_name(request):
    match = re.search(r"# Station (\w+),", request.user_text)
    return match and match[1]


def respond_to_request(request):
    """Script the same work for each tool: the builder makes one tool call, and other agents make none."""
    text, station = request.user_text, get_station_name(request)
    if request.tool_results:
        return "Done."
    if "start_task" in request.tools:
        return Reply(calls=[ToolCall("start_task", {"title": "Fix add", "goal": GOAL, "route": "quick"})])
    if "StructuredOutput" in request.tools:
        return Reply(calls=[ToolCall("StructuredOutput", {"step": 1, "reason": "Approved"})])
    if station in ("review", "ship"):
        return format_verdict() if station == "review" else "Fix add"
    if "REVIEW-STEP" in text or "[REVIEW:1]" in text:
        return "Approved [REVIEW:1]"
    if "FIX-STEP" in text and "Bash" in request.tools:
        return Reply(calls=[ToolCall("Bash", {"command": "sed -i 's/a - b/a + b/' calc.py"})])
    return "Fix add"


def prepare_project(environment, server):
    environment.commit_files(
        {"calc.py": BROKEN, "test_calc.py": TEST_SOURCE, ".gitignore": ".takt/\n"}, "Start"
    )
    install_agent_cli(environment, "claude", server.url)
    environment.env |= {"GEMINI_API_KEY": "dummy-key", "GOOGLE_GEMINI_BASE_URL": server.url}
    environment.configure(checks={"tests": CHECK}, models={"large": {"provider": "gemini"}})


def main():
    with create_temporary_environment() as environment, ModelServer(respond_to_request) as server:
        prepare_project(environment, server)
        base_commit = environment.run_git("rev-parse", "HEAD")

        def time_job(command, set_up=None):
            environment.run_git("reset", "-q", "--hard", base_commit)
            if set_up:
                set_up()
            elapsed_seconds = time_command(environment, command)
            assert environment.run_git("show", "HEAD:calc.py") == FIXED.strip(), command
            return elapsed_seconds

        def time_work_command():
            add_command = [*CRUCIBLE, "task", "add", GOAL, "--route", "quick"]
            return time_job(
                [*CRUCIBLE, "work", "--approve", "ship"], lambda: time_command(environment, add_command)
            )

        def queue_for_takt():
            shutil.rmtree(environment.repo / ".takt", ignore_errors=True)
            environment.run_git("update-ref", "-d", "refs/heads/takt/fix")
            environment.write_files({".takt/tasks.yaml": TAKT_TASKS})

        measurements = {
            "plain": lambda: time_job(PLAIN_SCRIPT),
            "work": time_work_command,
            "run": lambda: time_job([*CRUCIBLE, "run", "--approve", "ship", "Please fix add."]),
        }
        if TAKT.exists():
            (environment.home / ".takt" / "workflows").mkdir(parents=True)
            (environment.home / ".takt" / "config.yaml").write_text(
                "provider: claude\nlanguage: en\nnotification_sound: false\n"
            )
            (environment.home / ".takt" / "workflows" / "job.yaml").write_text(TAKT_WORKFLOW)
            merge = "list --non-interactive --action merge --branch takt/fix"
            measurements["takt"] = lambda: time_job(f"{TAKT} run && {TAKT} {merge}", queue_for_takt)
        times = measure_medians(RUN_COUNT, **measurements)

    print_ratio("plain script: two agents, the tests, git commit", times["plain"], times["plain"])
    print_ratio("crucible work: three agents, the tests, a merge", times["work"], times["plain"], 1.7)
    print_ratio("crucible run: the same, with the supervisor", times["run"], times["plain"], 2.8)
    if "takt" in times:
        print_ratio("TAKT: three agents, a merge", times["takt"], times["plain"])
        print_ratio("crucible work, against TAKT", times["work"], times["takt"], 0.36)


if __name__ == "__main__":
    main()
