"""Detects that the supervisor has no usable model, and runs the setup screens."""

from crucible.config.project import Project
from crucible.providers.model_selection import NoModelError, select_model
from crucible.ui.screens.backend_readiness import get_backend_readiness
lazy from crucible.ui.setup.screens import ProviderSetupScreen
lazy from crucible.ui.widgets.viewer_app import ViewerApp


def is_setup_required(project: Project) -> bool:
    """Return whether no model is usable. Claude Code is usable if it is logged in or named in the config."""
    config = project.config
    try:
        account = select_model(config, "large").account
    except NoModelError:
        return True
    if account.type != "claude-code" or config.models.large.provider or account.id in config.providers:
        return False
    return not get_backend_readiness("claude").is_ready


async def run_setup(project: Project) -> Project | None:
    """Return the project with its new settings, or None if the operator quit without selecting a model."""
    screen = ProviderSetupScreen(project)
    await ViewerApp(project.config.options.tui).run_screens(screen)
    return screen.project if screen.has_usable_model else None
