"""The steps that precede the chat in a new server: the trust prompt and first-run setup."""

import sys

from crucible.config.project import Project, load_project
from crucible.ui.remote.terminal import RemoteTerminal
from crucible.ui.setup.first_run import is_setup_required, run_setup


async def prepare_project(terminal: RemoteTerminal, project: Project) -> Project | None:
    """Return `project` once it is trusted and has a model, or None if the operator quits.

    What was typed in advance is kept for the chat, so that it cannot answer either step.
    """
    if project.untrusted:
        await terminal.run_program([sys.executable, "-P", "-m", "crucible", "trust", "--ask"], project.cwd)
        project = load_project(project.flags)
        project.require_trust()
    if not is_setup_required(project):
        return project
    typeahead = await terminal.pop_typeahead()
    with terminal.activate_terminal():
        configured_project = await run_setup(project)
    terminal.unread_input.extendleft(reversed(typeahead))
    return configured_project
