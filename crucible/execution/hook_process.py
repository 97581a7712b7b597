"""Runs one of the operator's git hooks in the sandbox, because it usually runs the change's code."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

from crucible.backends.requests import CommandRequest
from crucible.execution.clean_checkout import CleanCheckout
from crucible.execution.process_runner import ProcessRunner
from crucible.git.hooks import HOOK_ENV, GitHooks
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.hosts import describe_denied_hosts
from crucible.utils.time_format import format_duration
lazy from crucible.analysis.check_log.network_errors import is_caused_by_denial
lazy from crucible.analysis.check_log.parser import extract_denials, extract_excerpt
lazy from crucible.execution.editable_installs import redirect_editable_installs

_HOOK_TIMEOUT_SECONDS = 3600


@frozen_dataclass
class HookFailure:
    output: str
    denials: tuple[str, ...]  # What the sandbox denied and the output refers to, each with its remedy.


async def run_hook(
    processes: ProcessRunner,
    hooks: GitHooks,
    name: str,
    checkout: CleanCheckout | None,
    *args: str,
    stdin: str = "",
) -> HookFailure | None:
    """Without `checkout`, the hook runs in the operator's checkout, whose git data is then read-only."""
    is_clean_checkout = checkout is not None
    directory = checkout.directory if checkout else processes.repository.checkout
    environment = replace(
        processes.build_environment(directory, owns_git_directory=is_clean_checkout),
        readable=hooks.list_required_paths(name),
        setup_tree=checkout.setup_tree if checkout else "",
    )
    command = shlex.join(["git", *hooks.build_git_arguments(name, *args, stdin=stdin)])
    env = {**HOOK_ENV, "GIT_LFS_SKIP_PUSH": "1"}  # Delivery uploads LFS objects itself.
    if is_clean_checkout and name != "pre-push":
        env["GIT_INDEX_FILE"] = ".git/index"  # As `git commit` sets it.
    with tempfile.NamedTemporaryFile(prefix="crucible-") as log_file:
        request = CommandRequest(command, environment, log_file.name, _HOOK_TIMEOUT_SECONDS, env)
        if is_clean_checkout and not await processes.backend_runner.can_mount():
            request = await run_in_thread(redirect_editable_installs, request)
        result = await processes.backend_runner.run_command(request)
        if result.exit_code == 0:
            return None
        output = extract_excerpt(Path(log_file.name)).strip()
    denials = extract_denials(output)
    if is_caused_by_denial(output, result.denied_hosts):
        denials.append(describe_denied_hosts(result.denied_hosts))
    if result.exit_code is None and not result.exceeded_limit:
        output += f"\nThe hook timed out after {format_duration(_HOOK_TIMEOUT_SECONDS)}."
    return HookFailure(output or f"The hook exited with code {result.exit_code}.", tuple(denials))
