"""Two minimal dispatches of a real agent, for `doctor --live`: a tool call, then a resumed turn."""

import asyncio
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path

from crucible.backends.requests import DispatchRequest, DispatchResult, ExecutionEnvironment, ToolPermission
from crucible.backends.runner import BackendRunner
from crucible.backends.settings import build_backend_settings
from crucible.config.paths import get_worktrees_root
from crucible.config.project import Project
from crucible.config.stations import Station, StationOptions
from crucible.domain.events import Activity, Answer
from crucible.domain.usage import Usage
from crucible.errors import CrucibleError
from crucible.git.command import Git
from crucible.utils.text import truncate_to_line

ESTIMATED_AGENT_TOKENS = 60_000  # Three model calls, each with the agent's own system prompt and tools.
_CODE_FILE_NAME = "code.txt"


class _UnattendedCallbacks:
    """Denies every permission request, because reading a file requires none."""

    def report_activity(self, activity: Activity) -> None:
        pass

    def is_budget_exhausted(self) -> bool:
        return False

    async def request_permission(self, permission: ToolPermission) -> Answer:
        return Answer(0, allow=False, text=f"Only read {_CODE_FILE_NAME}, with your tool for reading files.")

    async def request_manual_step(self, brief: str) -> None:
        return None

    async def receive_note(self) -> str:
        return await asyncio.Future[str]()

    async def get_diff(self) -> str:
        return ""


async def probe_agent(project: Project, name: str, station: Station, usages: list[Usage]) -> None:
    """Run `station` read-only in a temporary repository, and append each dispatch's usage to `usages`."""
    code = secrets.token_hex(4)
    runner = BackendRunner(build_backend_settings(project.config, yolo=False), project.config)
    options = StationOptions(mode="plan", effort=station.options.effort)
    station = station.model_copy(update={"declared_role": "advise", "options": options, "fallback": ()})

    async def run_step(request: DispatchRequest, step: str) -> DispatchResult:
        result = await runner.run_dispatch(request, _UnattendedCallbacks())
        usages.append(result.usage)
        if result.failure:
            raise CrucibleError(f"{step}: {result.failure.cause}", result.failure.remedy)
        if code not in result.text:
            raise CrucibleError(f'{step}: the reply lacks the code: "{truncate_to_line(result.text, 300)}"')
        return result

    get_worktrees_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=get_worktrees_root()) as parent_directory:
        code_path = Path(parent_directory, "repository", _CODE_FILE_NAME)
        code_path.parent.mkdir()
        code_path.write_text(f"{code}\n")
        await asyncio.to_thread(Git(code_path.parent), "init", "--quiet")
        environment = ExecutionEnvironment(str(code_path.parent), str(code_path.parent))
        brief = f"Read the file {code_path}, and reply with the code in it."
        request = DispatchRequest(name, station, environment, brief, f"{parent_directory}/dispatch.log")
        try:
            result = await run_step(request, "Tool call")
            code_path.unlink()  # Only the resumed session still has the code.
            brief = "Repeat the code, without calling a tool."
            await run_step(
                replace(request, brief=brief, follow_up=brief, resume_token=result.resume_token),
                "Resumed turn",
            )
        finally:
            await runner.close()
