"""Runs one check in a prepared directory, and reads its log and its per-test results."""

import os
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

from crucible.analysis.check_log.parser import (
    classify_outcome,
    compute_failure_signature,
    extract_excerpt,
    summarize_log,
)
from crucible.analysis.coverage.collector import CoverageCollector
from crucible.analysis.test_results.collector import ResultCollector
from crucible.analysis.test_results.go_test import remove_passing_output
from crucible.analysis.test_results.log_results import read_lines
from crucible.analysis.test_results.records import FAILURE_STATUSES, CaseResults, write_results
from crucible.analysis.toolchains.environment import build_worktree_env, install_import_hook
from crucible.backends.requests import CommandRequest, CommandResult, ExecutionEnvironment
from crucible.backends.runner import BackendRunner
from crucible.config.interpolation import interpolate_values
from crucible.domain.events import CheckStarted
from crucible.domain.evidence import WRONG_IMPORT_SUMMARY
from crucible.execution.messages import ExecutionChannel
from crucible.execution.requests import ArtifactRef, CheckResult, CheckSpec
from crucible.store.artifacts import ArtifactStore
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.hosts import describe_denied_hosts, format_service
from crucible.utils.text import truncate_to_line
from crucible.utils.time_format import format_duration
lazy from crucible.analysis.check_log.network_errors import find_refused_ports, is_caused_by_denial
lazy from crucible.execution.editable_installs import find_unredirected_install, redirect_editable_installs

_MAX_SUMMARY_CHARACTERS = 200


@frozen_dataclass
class CheckProcess:
    artifacts: ArtifactStore
    backend_runner: BackendRunner
    channel: ExecutionChannel
    task_id: str | None

    async def run_check(self, check: CheckSpec, environment: ExecutionEnvironment) -> CheckResult:
        log_path = self.artifacts.create(self.task_id, f"{check.name}.log")
        self.channel.send(CheckStarted(check.name, check.command, task_id=self.task_id))
        if not Path(environment.directory, check.cwd).is_dir():
            summary = f"checks.{check.name}.cwd={check.cwd} is not a directory"
            log_path.write_text(f"{summary}\n")
            return CheckResult("cannot_start", summary, self._get_artifact_ref(log_path), 0, summary)
        request = await _build_request(check, environment, log_path)
        if await self.backend_runner.can_mount():  # The sandbox redirects editable installs.
            return await self._run_request(check, request, log_path)
        request = await run_in_thread(redirect_editable_installs, request)
        pth_file = await run_in_thread(find_unredirected_install, request, check.cwd)
        result = await self._run_request(check, request, log_path)
        if pth_file is None:
            return result
        return replace(result, summary=f"{result.summary} ({WRONG_IMPORT_SUMMARY} through {pth_file})")

    async def _run_request(self, check: CheckSpec, request: CommandRequest, log_path: Path) -> CheckResult:
        environment, root = request.environment, Path(request.environment.directory)
        if not check.collects_test_results:
            process = await self.backend_runner.run_command(request)
            return await run_in_thread(self._read_result, check, process, log_path, root)
        install_import_hook(Path(environment.checkout), root, check.cwd)
        with tempfile.TemporaryDirectory(prefix="crucible-", ignore_cleanup_errors=True) as report_directory:
            collector = await run_in_thread(
                ResultCollector, root, check.cwd, Path(report_directory), check.junit_xml
            )
            coverage = await run_in_thread(CoverageCollector, root, check.cwd, check.coverage_paths)
            env = collector.build_env(
                {**os.environ, **request.environment.env}, request.env, check.test_files
            )
            environment = replace(request.environment, writable=(*environment.writable, report_directory))
            process = await self.backend_runner.run_command(
                replace(request, environment=environment, env=env)
            )
            result = await run_in_thread(self._read_test_result, check, process, log_path, root, collector)
        if result.outcome != "passed":
            return result
        return replace(result, untested_lines=await run_in_thread(coverage.collect_untested_lines))

    def _read_result(
        self,
        check: CheckSpec,
        process: CommandResult,
        log_path: Path,
        root: Path,
        failure_log: Path | None = None,
    ) -> CheckResult:
        outcome = classify_outcome(process.exit_code, log_path)
        if process.exceeded_limit:
            summary = process.exceeded_limit
        elif process.exit_code is None:
            summary = f"timed out after {format_duration(check.timeout_seconds)}"
        elif outcome == "no_tests":
            summary = "no tests were collected"
        else:
            summary = summarize_log(log_path) or f"exit {process.exit_code}"
        summary = truncate_to_line(summary, _MAX_SUMMARY_CHARACTERS)
        result = CheckResult(outcome, summary, self._get_artifact_ref(log_path), process.seconds)
        result = replace(result, contacted_hosts=process.contacted_hosts)
        if outcome == "passed":
            return result
        log = failure_log or log_path
        # A station has the files in another directory.
        excerpt = extract_excerpt(log).replace(f"{root}/", "")
        result = replace(result, excerpt=excerpt, signature=compute_failure_signature(log, root))
        if process.exceeded_limit:
            return replace(result, has_exceeded_limit=True)
        denied_ports = find_refused_ports(result.excerpt, process.unforwarded_ports)
        return _report_denied_hosts(result, (*process.denied_hosts, *map(format_service, denied_ports)))

    def _read_test_result(
        self, check: CheckSpec, process: CommandResult, log_path: Path, root: Path, collector: ResultCollector
    ) -> CheckResult:
        try:
            tests, problem = collector.collect_results(log_path, process.exit_code), "matches no new file"
        except (ValueError, OSError) as error:
            tests, problem = None, f"is unreadable: {error}"
        if tests and collector.is_go_project and process.exit_code != 0:
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="crucible-") as file:
                file.writelines(
                    f"{line}\n" for line in remove_passing_output(read_lines(log_path), tests.values())
                )
                file.flush()
                result = self._read_result(check, process, log_path, root, Path(file.name))
        else:
            result = self._read_result(check, process, log_path, root)
        if check.junit_xml and result.outcome == "passed":
            problem = problem if tests is None else _describe_failures(tests)
            if problem:
                summary = truncate_to_line(f"junit_xml={check.junit_xml} {problem}", _MAX_SUMMARY_CHARACTERS)
                excerpt = f"{extract_excerpt(log_path)}\n{summary}"
                result = replace(
                    result, outcome="failed", summary=summary, excerpt=excerpt, signature=summary
                )
        if tests is None:
            return result
        results_path = self.artifacts.create(self.task_id, f"{check.name}.results.jsonl")
        write_results(results_path, tests.values())
        return replace(result, test_results=self._get_artifact_ref(results_path))

    def _get_artifact_ref(self, path: Path) -> ArtifactRef:
        return ArtifactRef(path.name, self.artifacts.compute_sha256(self.task_id, path.name))


async def _build_request(
    check: CheckSpec, environment: ExecutionEnvironment, log_path: Path
) -> CommandRequest:
    env = await run_in_thread(interpolate_values, check.env, f"checks.{check.name}.env") if check.env else {}
    command = check.command
    if check.cwd != ".":
        command = f"cd {shlex.quote(f'./{check.cwd}')} || exit; {command}"
        cwd_env = build_worktree_env(Path(environment.checkout), Path(environment.directory), check.cwd)
        environment = replace(environment, env=environment.env | cwd_env)
    return CommandRequest(command, environment, str(log_path), check.timeout_seconds, env)


def _report_denied_hosts(result: CheckResult, hosts: tuple[str, ...]) -> CheckResult:
    if not hosts:
        return result
    denial = describe_denied_hosts(hosts)
    if is_caused_by_denial(result.excerpt, hosts):
        result = replace(result, summary=denial, denied_hosts=hosts)
    else:
        result = replace(result, summary=f"{result.summary} ({denial})")
    return replace(result, excerpt=f"{result.excerpt}\n\n{denial}")


def _describe_failures(tests: CaseResults) -> str:
    failed_ids = sorted(test.id for test in tests.values() if test.status in FAILURE_STATUSES)
    return f"reports failures: {', '.join(failed_ids[:10])}" if failed_ids else ""
