"""The full-screen viewers. Each uses the terminal until it is closed, while the engine continues to run."""

from crucible.ui.screens.live_updates import run_viewer
lazy from crucible.engine.client import EngineClient
lazy from crucible.supervisor.conversation import Conversation
lazy from crucible.ui.screens.artifacts import ArtifactsScreen
lazy from crucible.ui.screens.equipment import EquipmentScreen
lazy from crucible.ui.screens.files import load_files_screen
lazy from crucible.ui.screens.review import load_diff_screen
lazy from crucible.ui.screens.task_board import TaskBoardScreen
lazy from crucible.ui.screens.transcript import build_session_transcript


async def show_transcript(client: EngineClient, session_id: str) -> None:
    await run_viewer(client, build_session_transcript(client, session_id))


async def show_tasks(client: EngineClient) -> None:
    await run_viewer(client, TaskBoardScreen(client))


async def show_diff(client: EngineClient, task_id: str) -> None:
    await run_viewer(client, await load_diff_screen(client, task_id))


async def show_files(client: EngineClient, task_id: str) -> None:
    await run_viewer(client, await load_files_screen(client, task_id))


async def show_artifacts(client: EngineClient, task_id: str | None = None) -> None:
    """Show a task's artifacts. If `task_id` is None, show those of all tasks and of checkout dispatches."""
    await run_viewer(client, ArtifactsScreen(client, task_id))


async def show_equipment(client: EngineClient, conversation: Conversation) -> None:
    await run_viewer(client, EquipmentScreen(client, conversation))
