"""Runs the processes of one executor request, and stores their logs as artifacts."""

import hashlib
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from crucible.analysis.toolchains.environment import build_worktree_env, is_trusted_by_mise
from crucible.backends.requests import CommandRequest, CommandResult, DispatchRequest, ExecutionEnvironment
from crucible.backends.runner import BackendRunner
from crucible.errors import CrucibleError, UntrustedError
from crucible.execution.messages import ExecutionChannel, SetupHostsContacted, SetupStarted
from crucible.execution.requests import (
    ActionRequest,
    ArtifactRef,
    CheckResult,
    CheckSpec,
    SetupSpec,
    StationRequest,
    WorkspaceSpec,
)
from crucible.git.repository import Repository
from crucible.store.artifacts import ArtifactStore
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.hosts import describe_denied_hosts, find_loopback_ports, format_service
lazy from crucible.analysis.check_log.network_errors import is_caused_by_denial
lazy from crucible.analysis.check_log.parser import extract_excerpt
lazy from crucible.execution.check_process import CheckProcess
lazy from crucible.execution.clean_checkout import CleanCheckout
lazy from crucible.git.hooks import GitHooks

_SETUP_TIMEOUT_SECONDS = 3600
_MAX_RESULT_ENV_BYTES = 100_000  # For all dependency results. `exec` rejects a much larger environment.


class SetupError(CrucibleError):
    def __init__(
        self, command: str, excerpt: str, log: ArtifactRef, denied_hosts: tuple[str, ...] = ()
    ) -> None:
        remedy = (
            describe_denied_hosts(denied_hosts)
            if denied_hosts
            else "Fix the command, or set `workspace.setup`."
        )
        super().__init__(f"Setup failed: {command}\n{excerpt}\n", remedy)
        self.denied_hosts = denied_hosts
        self.command = command
        self.log = log


def build_untrusted_error(subject: str) -> UntrustedError:
    """Build the error for a detected command, which is the repository's code, when there is no sandbox."""
    return UntrustedError(
        f"No sandbox is available, so running this project's {subject} requires trust.", "Run: crucible trust"
    )


def build_execution_environment(
    repository: Repository,
    directory: Path,
    trusted: bool,
    *,
    owns_git_directory: bool = False,
    rules_directory: str = "",
) -> ExecutionEnvironment:
    protected_paths = [repository.common_dir, *(() if owns_git_directory else (directory / ".git",))]
    if directory == repository.checkout and repository.is_git:  # `core.hooksPath` may be in the tree.
        protected_paths.append(GitHooks(repository).directory)
    env = build_worktree_env(repository.checkout, directory)
    if directory != repository.checkout:
        trusts_mise_config = trusted or owns_git_directory or is_trusted_by_mise(repository.checkout)
        env |= _build_isolation_env(directory, trusts_mise_config=trusts_mise_config)
    return ExecutionEnvironment(
        directory=str(directory),
        checkout=str(repository.checkout),
        protected=tuple(str(path) for path in protected_paths if not directory.is_relative_to(path)),
        trusted=trusted,
        env=env,
        owns_git_directory=owns_git_directory,
        rules_directory=rules_directory,
        hidden=(str(repository.data_dir),),
        readable=(rules_directory,) if rules_directory else (),
    )


def _build_isolation_env(directory: Path, *, trusts_mise_config: bool) -> dict[str, str]:
    """Return variables that keep installed dependencies in `directory`, sharing no file with other copies."""
    env = {
        "POETRY_VIRTUALENVS_IN_PROJECT": "true",
        "PIPENV_VENV_IN_PROJECT": "1",
        "pnpm_config_package_import_method": "clone-or-copy",
    }
    if sys.platform == "linux":  # The default is a hard link to uv's cache.
        env["UV_LINK_MODE"] = "copy"
    if trusts_mise_config:  # mise trusts a config file by its path.
        trusted_paths = (os.environ.get("MISE_TRUSTED_CONFIG_PATHS"), str(directory))
        env["MISE_TRUSTED_CONFIG_PATHS"] = os.pathsep.join(filter(None, trusted_paths))
    return env


def build_dispatch_request(request: StationRequest, environment: ExecutionEnvironment) -> DispatchRequest:
    return DispatchRequest(
        request.name,
        request.station,
        environment,
        brief=request.brief,
        resume_token=request.resume_token,
        follow_up=request.follow_up,
        mcp=request.mcp,
        idle_timeout_seconds=request.idle_timeout_seconds,
        budget_usd=request.budget_usd,
    )


@frozen_dataclass
class ProcessRunner:
    repository: Repository
    artifacts: ArtifactStore
    backend_runner: BackendRunner
    spec: WorkspaceSpec
    channel: ExecutionChannel

    def build_environment(self, directory: Path, *, owns_git_directory: bool = False) -> ExecutionEnvironment:
        environment = build_execution_environment(
            self.repository,
            directory,
            self.spec.is_trusted,
            owns_git_directory=owns_git_directory,
            rules_directory=self.spec.rules_directory,
        )
        return replace(environment, base=self.spec.base, allowed_hosts=self.spec.allowed_hosts)

    def build_check_environment(self, directory: Path) -> ExecutionEnvironment:
        """Build the environment for a clean checkout, whose git directory is disposable."""
        return self.build_environment(directory, owns_git_directory=True)

    def create_artifact(self, name: str) -> Path:
        return self.artifacts.create(self.spec.task_id, name)

    def get_artifact_ref(self, path: Path) -> ArtifactRef:
        return ArtifactRef(path.name, self.artifacts.compute_sha256(self.spec.task_id, path.name))

    def save_patch(self, name: str, patch: bytes) -> ArtifactRef:
        path = self.create_artifact(f"{name}.patch")
        path.write_bytes(patch)
        return self.get_artifact_ref(path)

    async def require_setup_permission(self, setup: SetupSpec) -> None:
        if setup.is_detected and not self.spec.is_trusted and not await self.backend_runner.is_sandboxed():
            raise build_untrusted_error(f"setup (`{setup.command}`)")

    async def run_setup(self, setup: SetupSpec, directory: Path, tree: str) -> None:
        """On the base's `tree`, which no station has edited, setup may reach any host."""
        assert setup.command
        log_path = self.create_artifact("setup.log")
        self.channel.send(SetupStarted(setup.command))
        environment = self.build_check_environment(directory)
        is_on_base = tree == await run_in_thread(
            self.repository.git, "rev-parse", f"{self.spec.base}^{{tree}}"
        )
        if is_on_base:
            environment = replace(environment, allowed_hosts=(*environment.allowed_hosts, "*"))
        else:
            environment = replace(environment, setup_tree=tree)
        env = {"UV_COMPILE_BYTECODE": "1"}  # Checks do not write bytecode, so each would compile it again.
        result = await self.backend_runner.run_command(
            CommandRequest(
                setup.command, environment, str(log_path), _SETUP_TIMEOUT_SECONDS, env, is_setup=True
            )
        )
        if is_on_base and result.contacted_hosts:
            self.channel.send(SetupHostsContacted(result.contacted_hosts))
        if result.exit_code != 0:
            excerpt = extract_excerpt(log_path, 1500)
            denied_hosts = result.denied_hosts if is_caused_by_denial(excerpt, result.denied_hosts) else ()
            raise SetupError(setup.command, excerpt, self.get_artifact_ref(log_path), denied_hosts)

    async def run_check(
        self, check: CheckSpec, checkout: CleanCheckout, *, is_cache_warmup: bool = False
    ) -> CheckResult:
        process = CheckProcess(self.artifacts, self.backend_runner, self.channel, self.spec.task_id)
        environment = self.build_check_environment(checkout.directory)
        # A model writes other commands, and an in-place change can edit those that are detected.
        ports = find_loopback_ports(check.command) if check.is_configured and not self.spec.in_place else ()
        environment = replace(
            environment,
            setup_tree=checkout.setup_tree,
            cache_scope=self.compute_cache_scope(check),
            is_cache_warmup=is_cache_warmup,
            allowed_hosts=(*environment.allowed_hosts, *map(format_service, ports)),
        )
        return await process.run_check(check, environment)

    def compute_cache_scope(self, check: CheckSpec) -> str:
        """In place, a change can choose the commands, so only runs of the same commands share downloads."""
        if not self.spec.in_place:
            return "project"
        inputs = [check.command, check.cwd, check.env, self.spec.setup and self.spec.setup.command]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]

    async def run_action(self, request: ActionRequest, directory: Path) -> tuple[CommandResult, ArtifactRef]:
        log_path = self.artifacts.reserve(self.spec.task_id, request.log_name)
        env = {"CRUCIBLE_TASK": self.spec.task_id or "", **self._export_results(request.dependency_results)}
        readable_paths = tuple(filter(None, [env.get("CRUCIBLE_RESULTS")]))
        result = await self.backend_runner.run_command(
            CommandRequest(
                request.command,
                replace(self.build_environment(directory), readable=readable_paths),
                str(log_path),
                request.timeout_seconds,
                env,
            )
        )
        return result, self.get_artifact_ref(log_path)

    def _export_results(self, results: dict[str, str]) -> dict[str, str]:
        """Write all `results` to a file, and return variables for that file and for each result that fits."""
        if not results:
            return {}
        name = self.artifacts.write(self.spec.task_id, "results.json", json.dumps(results))
        env = {"CRUCIBLE_RESULTS": str(self.artifacts.get_path(self.spec.task_id, name))}
        remaining_bytes = _MAX_RESULT_ENV_BYTES
        for task_id, result in results.items():
            variable = f"CRUCIBLE_RESULT_{re.sub('[.-]', '_', task_id).upper()}"
            if (size := len(f"{variable}={result}".encode())) <= remaining_bytes:
                env[variable] = result.replace("\0", "")
                remaining_bytes -= size
        return env
