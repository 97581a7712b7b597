"""`crucible install skill`, `install hook`, and the hidden command that the git hooks run."""

import os
import sys
from pathlib import Path
lazy import asyncio

import click

from crucible.cli.options import CliGroup, json_option, open_client, open_project
from crucible.cli.output import echo, echo_json, echo_table
from crucible.cli.tables.model import OutputTable, build_columns
from crucible.errors import RefusedError, UsageError
from crucible.utils.text import truncate_middle
from crucible.utils.time_format import format_local_time
lazy from crucible.cli.engine_session import run_interruptibly
lazy from crucible.config.paths import find_project_root
lazy from crucible.config.project import Project
lazy from crucible.domain.hook_bypass import HookBypass
lazy from crucible.engine.active_config import resolve_effective_config
lazy from crucible.engine.client import EngineClient
lazy from crucible.git.repository import Repository
lazy from crucible.integrations.install.agents import get_known_agents
lazy from crucible.integrations.install.hook_checks import (
    HookCandidate,
    clear_hook_environment,
    get_staged_candidate,
    iterate_pushed_candidates,
    record_bypass,
    run_hook_checks,
)
lazy from crucible.integrations.install.hooks import HookInstaller
lazy from crucible.integrations.install.recursion_guard import is_inside_task
lazy from crucible.integrations.install.skills import SkillInstallChange, install_skill

_GIT_COMMANDS_BY_HOOK = {"pre-commit": "commit", "pre-push": "push"}
_MAX_CHECK_OUTPUT_CHARACTERS = 3000


@click.command(cls=CliGroup)
def install() -> None:
    """Install the skill for other agents, or the git hooks."""


@install.command(short_help="Install the Crucible skill for other agents.")
@click.argument("names", nargs=-1, metavar="[AGENT]...")
@click.option(
    "--project/--user",
    "for_project",
    help="Install for this project only, or for the current user (default).",
)
@click.option("--dry-run", is_flag=True, help="Show the changes without making them.")
@json_option
def skill(names: tuple[str, ...], for_project: bool, dry_run: bool, as_json: bool) -> None:
    """Install the Crucible skill for other agents, and register the MCP server with them.

    AGENT is claude, codex, cursor, windsurf, copilot, vscode, gemini, opencode or all. The default is every
    installed agent. Your own files and settings are never overwritten.
    """
    known_agents, requested_names = get_known_agents(), [name.lower() for name in names]
    remedy = f"Specify one of: {', '.join(known_agents)}, all."
    if unknown_names := [name for name in requested_names if name not in (*known_agents, "all")]:
        raise UsageError(f"There is no agent {unknown_names[0]}.", remedy)
    if requested_names:
        agents = [agent for name, agent in known_agents.items() if {name, "all"} & set(requested_names)]
    else:
        agents = [agent for agent in known_agents.values() if agent.is_installed]
    if not agents:
        raise UsageError("No agent was found on this machine.", remedy)
    project_root = find_project_root(Path.cwd()) if for_project else None
    changes = list(install_skill(agents, project_root, dry_run=dry_run))
    if as_json:
        echo_json(
            [{key: value for key, value in vars(change).items() if key != "text"} for change in changes]
        )
    else:
        _print_skill_changes(changes, project_root, dry_run)
    click.get_current_context().exit(any(change.outcome == "by hand" for change in changes))


@install.command(short_help="Reject commits and pushes without passing checks.")
@click.option("--uninstall", is_flag=True, help="Remove the hooks and restore the previous ones.")
@click.option("--status", "show_status", is_flag=True, help="Only show the installed hooks and every bypass.")
@json_option
def hook(uninstall: bool, show_status: bool, as_json: bool) -> None:
    """Install git hooks that reject a commit or a push unless the required checks pass on its tree.

    Existing hooks still run. CRUCIBLE_BYPASS=reason skips the checks for one commit or push, and records the
    reason.
    """
    if uninstall and show_status:
        raise click.UsageError("--uninstall cannot be combined with --status.")
    project = open_project(require_trust=not (uninstall or show_status))
    installer = HookInstaller(Repository(project.root, project.data_dir))
    check_names = [name for name, check in resolve_effective_config(project).checks.items() if check.required]
    if uninstall:
        installer.uninstall_hooks()
    elif not show_status:
        if not check_names:
            raise UsageError("This project has no required check for a hook to run.", "Run: crucible init")
        installer.install_hooks(["--data-dir", str(project.data_dir)] if project.flags.data_dir else [])
    hook_names = installer.list_installed_hooks()
    bypasses = open_client(project).git_hooks.list_bypasses() if show_status else []
    if as_json:
        report = {"installed": hook_names, "folder": installer.hooks_directory, "checks": check_names}
        echo_json(
            {**report, "bypasses": [bypass._asdict() for bypass in bypasses]} if show_status else report
        )
        return
    if hook_names:
        echo(
            f"Installed in {_abbreviate_path(installer.hooks_directory, project.root)}: "
            f"{' and '.join(hook_names)}. Required: {', '.join(check_names) or 'no check'}."
        )
    else:
        echo("No Crucible hook is installed.")
    if bypasses:
        echo()
        echo_table(_build_bypass_table(bypasses))


@install.command("run-hook", hidden=True)
@click.argument("hook_name", metavar="NAME", type=click.Choice(list(_GIT_COMMANDS_BY_HOOK)))
@click.argument("remote", default="")
def run_hook(hook_name: str, remote: str) -> None:
    """Run the required checks for an installed git hook."""
    if hook_name == "pre-commit" and is_inside_task(Path.cwd()):
        return  # The engine checks a task's tree itself before delivery.
    bypass_reason = os.environ.get("CRUCIBLE_BYPASS", "").strip()
    project = open_project(require_trust=not bypass_reason)
    repository = Repository(project.root, project.data_dir)
    if hook_name == "pre-commit":
        candidates = [get_staged_candidate(repository)]
    else:
        candidates = list(iterate_pushed_candidates(repository, remote, sys.stdin))
    clear_hook_environment(repository)
    if not bypass_reason:
        run_interruptibly(_require_passing_checks(project, _GIT_COMMANDS_BY_HOOK[hook_name], candidates))
        return
    client = open_client(project)
    for candidate in candidates:
        asyncio.run(record_bypass(client, hook_name, candidate, bypass_reason))
        echo(f"Crucible skipped the checks for {candidate.subject} and recorded the reason.", err=True)


async def _require_passing_checks(
    project: Project, git_command: str, candidates: list[HookCandidate]
) -> None:
    async with EngineClient(project) as client:
        for candidate in candidates:
            results = await run_hook_checks(client, candidate, lambda text: echo(text, err=True))
            failures = [result for result in results if not result.passed]
            for failure in failures:
                log_path = _abbreviate_path(
                    client.queries.get_artifact_path(None, failure.artifact), project.root
                )
                excerpt = truncate_middle(failure.detail, _MAX_CHECK_OUTPUT_CHARACTERS).strip()
                echo("\n".join(filter(None, (f"\n{failure}", excerpt, f"Log: {log_path}\n"))), err=True)
            check_names = ", ".join(result.name for result in failures or results)
            if failures:
                raise RefusedError(
                    f"Crucible refuses this {git_command}: {check_names} did not pass.",
                    f'Fix the failure, or run: CRUCIBLE_BYPASS="your reason" git {git_command} ...',
                )
            outcome = f"{check_names} passed on" if results else "no required check covers"
            echo(f"Crucible: {outcome} tree {candidate.tree[:10]}.", err=True)


def _print_skill_changes(changes: list[SkillInstallChange], project_root: Path | None, dry_run: bool) -> None:
    outcome_labels = {"added": "would add", "updated": "would update"} if dry_run else {}
    rows = [
        [
            change.agent,
            change.what,
            outcome_labels.get(change.outcome, change.outcome),
            _abbreviate_path(change.path, project_root),
        ]
        for change in changes
    ]
    echo_table(OutputTable(build_columns("agent", "what", "outcome", "file"), rows))
    for note in dict.fromkeys(change.note for change in changes if change.note):
        echo(f"\n{note.rstrip()}")
    if not dry_run and any(change.outcome in ("added", "updated") for change in changes):
        echo("\nRestart the agent, then ask it to use Crucible.")


def _build_bypass_table(bypasses: list[HookBypass]) -> OutputTable:
    rows = [
        [
            format_local_time(bypass.time),
            bypass.who,
            bypass.hook,
            bypass.subject,
            bypass.tree[:10],
            bypass.reason,
        ]
        for bypass in bypasses
    ]
    return OutputTable(build_columns("bypassed", "by", "hook", "on", "tree", "reason"), rows)


def _abbreviate_path(path: Path | None, project_root: Path | None) -> str:
    """Return `path` relative to `project_root` or the home directory, if it is inside either."""
    for base_directory, prefix in ((project_root, ""), (Path.home(), "~/")):
        if path and base_directory and path.is_relative_to(base_directory):
            return f"{prefix}{path.relative_to(base_directory)}"
    return str(path or "")
