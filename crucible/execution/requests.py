"""The requests that an executor accepts and the results that it returns. All are serializable as JSON."""

from dataclasses import field
from typing import Literal

from crucible.backends.requests import DispatchResult
from crucible.backends.settings import BackendSettings
from crucible.config.providers import McpServer
from crucible.config.stations import Station
from crucible.domain.evidence import EvidenceOutcome, UntestedLines
from crucible.utils.frozen import frozen_dataclass


@frozen_dataclass
class ArtifactRef:
    name: str
    sha256: str


@frozen_dataclass
class SetupSpec:
    command: str | None
    copy_patterns: tuple[str, ...] = ()
    is_detected: bool = False  # Detected from the repository's files, so it needs the sandbox or trust.
    is_forced: bool = False  # Run it even if the workspace is already set up.
    input_patterns: tuple[str, ...] = ("*",)  # Globs of the files that the command is known to depend on.

    @property
    def fingerprint(self) -> tuple[str, ...]:
        """The `workspace` settings. Setup runs again when they change."""
        return ("" if self.is_detected else self.command or "", *self.copy_patterns)


@frozen_dataclass
class WorkspaceSpec:
    """The files that a request runs on. The executor chooses the directory."""

    key: str | None  # Requests with one key share a directory. None selects a temporary one.
    task_id: str | None  # The owner of the artifacts.
    base: str
    snapshot: str
    tree: str
    settings: BackendSettings
    setup: SetupSpec | None = None  # None skips setup.
    is_trusted: bool = False
    in_place: bool = False
    base_branch: str | None = None  # Checks see this branch at `base`.
    allowed_hosts: tuple[str, ...] = ()  # Allowed by the operator, or contacted by setup on a base commit.
    rules_directory: str = ""  # If set, agents get their instructions from here instead of the checkout.
    is_assumed_sandboxed: bool = False  # The engine relies on `is_sandboxed`, so checks must have a sandbox.


@frozen_dataclass
class WorkspaceResult:
    directory: str
    output_snapshot: str  # Equal to the request's snapshot unless the task's files changed.
    modified_paths: tuple[str, ...] = ()  # Existing files that were modified, and that were then restored.


@frozen_dataclass
class StationRequest:
    workspace: WorkspaceSpec
    access: Literal["read", "write"]  # With "read", the station's edits are saved as a patch and reverted.
    name: str
    station: Station
    mcp: dict[str, McpServer]
    idle_timeout_seconds: float
    budget_usd: float | None
    dispatch_id: int = 0  # Idempotency key: a repeated request returns the first result.
    brief: str = ""
    resume_token: str | None = None
    follow_up: str = ""  # Replaces the brief if the conversation resumes.
    brief_digest: str = ""  # An orphaned dispatch is collected only if it has the same digest.
    orphaned_dispatch_ids: tuple[int, ...] = ()  # Never recorded, so they may be collected.


@frozen_dataclass
class StationResponse:
    result: DispatchResult
    workspace: WorkspaceResult
    worker: str = ""  # Empty if it ran on this machine.


@frozen_dataclass
class CheckSpec:
    name: str
    command: str
    timeout_seconds: float
    env: dict[str, str] = field(default_factory=dict)  # The executor interpolates these, to protect secrets.
    cwd: str = "."  # Relative to the repository's root.
    collects_test_results: bool = False
    junit_xml: str | None = None  # A glob, relative to `cwd`.
    test_files: tuple[str, ...] = ()  # If not empty, the runner may omit the other test files.
    coverage_paths: tuple[str, ...] = ()  # The files to look up in any coverage report that it writes.
    pool: str | None = None
    is_configured: bool = False  # It is one of the project's checks, not a task's or a judge's command.


@frozen_dataclass
class ChecksRequest:
    workspace: WorkspaceSpec
    checks: tuple[CheckSpec, ...]
    alternate_tree: str | None = None  # Run on this tree, and keep no formatter's edits.
    reports_modified_paths: bool = False  # For an alternate tree or a temporary workspace. Costs a scan.


@frozen_dataclass
class CheckResult:
    outcome: EvidenceOutcome
    summary: str
    log: ArtifactRef
    seconds: float
    excerpt: str = ""
    signature: str = ""  # Equal for two runs that failed in the same way.
    test_results: ArtifactRef | None = None  # Set if a known test runner started, even if no test ran.
    denied_hosts: tuple[str, ...] = ()  # Set only if they explain a failure.
    has_exceeded_limit: bool = False
    contacted_hosts: tuple[str, ...] = ()
    untested_lines: tuple[UntestedLines, ...] = ()  # Of `coverage_paths`, including unchanged lines.
    worker: str = ""


@frozen_dataclass
class ChecksResponse:
    results: tuple[CheckResult, ...]  # In the request's order. Empty if `modified_submodules` is not.
    workspace: WorkspaceResult
    hidden_paths: tuple[str, ...] = ()  # After a failure: the workspace's ignored paths that checks lacked.
    modified_submodules: tuple[str, ...] = ()
    lacks_dependencies: bool = False  # A check failed without a dependency directory that the workspace has.


@frozen_dataclass
class ActionRequest:
    """The shell command of a `run` task. Its edits become the task's change."""

    workspace: WorkspaceSpec
    command: str
    timeout_seconds: float
    log_name: str  # The engine reserves this artifact first, to detect an interrupted attempt.
    dependency_results: dict[str, str]


@frozen_dataclass
class ActionResponse:
    exit_code: int | None  # None after a timeout, or with `exceeded_limit`.
    log: ArtifactRef
    workspace: WorkspaceResult
    exceeded_limit: str = ""
    denied_hosts: tuple[str, ...] = ()
    worker: str = ""
