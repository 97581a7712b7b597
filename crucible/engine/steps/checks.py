"""Runs checks on an executor, and records their evidence."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from crucible.domain.events import Notice
from crucible.domain.evidence import Evidence
from crucible.domain.task import Task, require_change
from crucible.engine.approvals.broker import ApprovalBroker
from crucible.engine.resources import ProjectResources
from crucible.engine.steps.check_evidence import (
    build_check_evidence,
    build_check_specs,
    build_submodule_objection,
    mention_hidden_paths,
)
from crucible.engine.steps.check_lock import lock_checks
from crucible.engine.steps.check_requests import send_checks_request
from crucible.engine.steps.rule_checks import evaluate_rule
from crucible.engine.task_recorder import TaskRecorder
from crucible.engine.task_workspaces import TaskWorkspaces
from crucible.execution.requests import CheckResult, CheckSpec, ChecksRequest, SetupSpec
from crucible.rules.required_checks import (
    RequiredCheck,
    is_opaque_failure,
    is_static_check,
    select_checks_with_base_run,
)
from crucible.rules.steps import ConfirmReproducer
from crucible.utils.concurrency import run_in_thread
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.text import truncate_to_line
lazy from crucible.analysis.coverage.changed_lines import select_changed_lines
lazy from crucible.analysis.proof.trees import is_test_path
lazy from crucible.engine.approvals.finding_commands import FindingCommandApprover
lazy from crucible.engine.steps.check_diagnosis import CheckDiagnoser, interpret_base_config_result
lazy from crucible.engine.steps.reproducer import ReproducerRunner
lazy from crucible.engine.steps.test_proof import ProofRunner


@frozen_dataclass
class UnrecordedChecks:
    evidence: list[Evidence]
    modified_paths: tuple[str, ...]  # If not empty, a pass does not apply to the tree.


@frozen_dataclass
class CheckRunner:
    resources: ProjectResources
    recorder: TaskRecorder
    broker: ApprovalBroker
    workspaces: TaskWorkspaces

    async def run_phase(self, task: Task, checks: Sequence[RequiredCheck]) -> None:
        """Run one phase of a task's checks, and record the results."""
        await self._require_trust_for_added_checks(task)
        if checks[0].purpose == "rule":
            await self.recorder.add_evidence(
                task.id, [await evaluate_rule(self.resources, task, item) for item in checks]
            )
        elif checks[0].purpose == "new_findings":
            evidence = [await self._compare_findings(task, check) for check in checks]
            await self.recorder.add_evidence(task.id, evidence)
        elif checks[0].purpose in ("finding", "finding_validation"):
            for check in checks:
                await self.recorder.add_evidence(task.id, [await self._run_finding_command(task, check)])
        elif checks[0].is_rerun:
            for check in checks:
                await self._rerun_alone(self.resources.store.tasks.get(task.id), check)
        else:
            async with lock_checks(self.resources.project):
                await self._run_beside_base(task, checks)

    async def _require_trust_for_added_checks(self, task: Task) -> None:
        """If the base has no checks, preparing the workspace has not required trust."""
        if task.change and task.change.added_checks:
            await self.workspaces.require_trust_for_detected_checks(task)

    async def _run_beside_base(self, task: Task, checks: Sequence[RequiredCheck]) -> None:
        """Run and record `checks`. Where two runs cannot share a port, start the proofs' base runs too."""

        async def run_and_record() -> list[Evidence]:
            evidence = await self._run_commands(task, checks)
            await self.recorder.add_evidence(task.id, evidence)
            return evidence

        names = select_checks_with_base_run(task, self.resources.config)
        base_checks = [check for check in checks if check.purpose == "command" and check.name in names]
        if base_checks and await self._has_private_ports(task):
            await (await self._build_proof_runner(task)).run_base_concurrently(base_checks, run_and_record())
        else:
            await run_and_record()

    async def _has_private_ports(self, task: Task) -> bool:
        return await self.workspaces.select_executor(task).has_private_ports(self.workspaces.backend_settings)

    async def confirm_reproducer(self, task: Task, step: ConfirmReproducer) -> None:
        await self._require_trust_for_added_checks(task)
        async with lock_checks(self.resources.project):
            result = await (await self._build_reproducer_runner(task)).confirm_failure(step.station)
        if result.outcome == "failed" and step.discards_rejected_files:
            task, change = await self.workspaces.capture(task), require_change(task)
            if task.tree == change.tree:  # Otherwise a person has edited the files meanwhile.
                await self.workspaces.rebase(task, change.base, change.base_tree, [result])
                return
        await self.recorder.add_evidence(task.id, [result])

    async def _run_finding_command(self, task: Task, check: RequiredCheck) -> Evidence:
        """Run a judge's command in its own checkout. Without a sandbox, it needs the operator's approval."""
        tree, approver_name = check.alternate_tree or task.tree, None
        if not await self.workspaces.is_sandboxed(task):
            approver = FindingCommandApprover(self.resources.store, self.broker, self.recorder.session_id)
            if (approver_name := await approver.request_approval(task.id, check)) is None:
                summary = "not run: there is no sandbox, and the command is not approved"
                return Evidence(
                    "check", check.name, tree, "cannot_start", summary, key=check.key, required=False
                )
        async with lock_checks(self.resources.project):
            (result,) = await self._run_on_alternate_tree(task, [check])
        return replace(result, tree=tree, by=approver_name or "", rerun=check.is_rerun)

    async def _build_reproducer_runner(self, task: Task) -> ReproducerRunner:
        return ReproducerRunner(await self._build_proof_runner(task), self.resources.load_progress(task.id))

    async def _build_proof_runner(self, task: Task) -> ProofRunner:
        run_check, is_sandboxed = (
            partial(self._run_test_files, task),
            await self.workspaces.is_sandboxed(task),
        )
        return ProofRunner(self.resources, self.recorder, task, run_check, is_concurrent=is_sandboxed)

    async def _compare_findings(self, task: Task, check: RequiredCheck) -> Evidence:
        """If the command stops at its first failure, run all its parts on both trees first."""
        if is_opaque_failure(check.compared_results[0]):  # The rules have compared the signatures.
            summary = f"the base fails in the same way: {check.compared_results[0].summary}"
            return Evidence("check", check.name, task.tree, "passed", summary, key=check.key)
        if not is_static_check(check.check):
            summary = "the tests pass, and the base misses the coverage threshold too"
            return Evidence("check", check.name, task.tree, "passed", summary, key=check.key)
        diagnoser, results = CheckDiagnoser(self.resources, task), list(check.compared_results)
        exhaustive_check = await run_in_thread(diagnoser.build_exhaustive_check, check)
        if exhaustive_check and exhaustive_check.check != check.check:
            async with lock_checks(self.resources.project):
                for index, tree in enumerate(result.tree for result in check.compared_results):
                    tree_check = replace(exhaustive_check, alternate_tree=tree)
                    (result,) = await self._run_on_alternate_tree(task, [tree_check])
                    results[index] = replace(result, tree=tree)
        return await run_in_thread(diagnoser.compare_findings, check, results)

    async def _rerun_alone(self, task: Task, check: RequiredCheck) -> None:
        """Without a private network, other tasks' checks can hold a port, so they must end first."""
        await self.recorder.publish(Notice(f"{check.name} failed. Rerunning it alone.", task_id=task.id))
        is_exclusive = not await self._has_private_ports(task)
        async with lock_checks(self.resources.project, is_exclusive=is_exclusive):
            evidence = await self._run_commands(task, [check])
        await self.recorder.add_evidence(
            task.id, [replace(item, rerun=item.name == check.name) for item in evidence]
        )

    async def _run_commands(self, task: Task, checks: Sequence[RequiredCheck]) -> list[Evidence]:
        if checks[0].purpose == "reproducer":
            return [await (await self._build_reproducer_runner(task)).check_pass(checks[0])]
        if checks[0].is_proof:
            return await (await self._build_proof_runner(task)).run_proofs(checks)
        if checks[0].purpose == "base_config":
            return [*map(interpret_base_config_result, await self._run_on_alternate_tree(task, checks))]
        if checks[0].purpose == "baseline":
            return await self._run_on_base(task, checks)
        return await self._annotate_failures(task, checks, await self._run_on_snapshot(task, checks))

    async def _run_on_base(self, task: Task, checks: Sequence[RequiredCheck]) -> list[Evidence]:
        """Return the base's result of each check, from another task where `allows_cached_result` is set."""
        find_cached_baseline = CheckDiagnoser(self.resources, task).find_cached_baseline
        results = {
            check.name: result
            for check in checks
            if check.allows_cached_result and (result := await run_in_thread(find_cached_baseline, check))
        }
        if uncached_checks := [check for check in checks if check.name not in results]:
            for result in await self._run_on_alternate_tree(task, uncached_checks):
                results[result.name] = replace(result, kind="baseline", tree=checks[0].alternate_tree or "")
        return await self._annotate_failures(task, checks, [results[check.name] for check in checks])

    async def _annotate_failures(
        self, task: Task, checks: Sequence[RequiredCheck], evidence: list[Evidence]
    ) -> list[Evidence]:
        if all(item.passed for item in evidence):
            return evidence
        diagnoser = CheckDiagnoser(self.resources, task)
        is_sandboxed = await self.workspaces.is_sandboxed(task)
        return await run_in_thread(diagnoser.annotate_failures, checks, evidence, is_sandboxed=is_sandboxed)

    def _build_specs(self, checks: Sequence[RequiredCheck]) -> tuple[CheckSpec, ...]:
        return build_check_specs(checks, self.resources.config)

    async def _run_on_alternate_tree(self, task: Task, checks: Sequence[RequiredCheck]) -> list[Evidence]:
        """Run `checks`, which all have the same `alternate_tree`. The evidence has the task's tree."""
        spec = self.workspaces.build_spec(task)
        request = ChecksRequest(spec, self._build_specs(checks), checks[0].alternate_tree)
        return build_check_evidence(
            checks, await send_checks_request(self.workspaces, task, request), task.tree, task.id
        )

    async def _run_test_files(
        self, task: Task, check: RequiredCheck, test_files: tuple[str, ...]
    ) -> Evidence:
        spec = replace(self._build_specs([check])[0], test_files=test_files)
        request = ChecksRequest(self.workspaces.build_spec(task), (spec,), check.alternate_tree)
        return build_check_evidence(
            [check], await send_checks_request(self.workspaces, task, request), task.tree, task.id
        )[0]

    async def run_on_merged_tree(
        self, task: Task, checks: Sequence[RequiredCheck], base: str, tree: str
    ) -> UnrecordedChecks:
        """Run `checks` on `tree`, as a commit on top of `base`, with the executor and setup of `task`."""
        spec = replace(self.workspaces.build_spec(task), base=base)
        request = ChecksRequest(spec, self._build_specs(checks), tree, reports_modified_paths=True)
        async with lock_checks(self.resources.project):
            response = await send_checks_request(self.workspaces, task, request)
        return UnrecordedChecks(
            build_check_evidence(checks, response, tree, task.id), response.workspace.modified_paths
        )

    async def run_in_temporary_workspace(
        self, checks: Sequence[RequiredCheck], base: str, tree: str, setup: SetupSpec | None = None
    ) -> UnrecordedChecks:
        await self.workspaces.require_trust_for_detected_checks(None)
        spec = await self.workspaces.build_temporary_spec(base, tree, setup)
        response = await send_checks_request(
            self.workspaces, None, ChecksRequest(spec, self._build_specs(checks), reports_modified_paths=True)
        )
        return UnrecordedChecks(
            build_check_evidence(checks, response, tree, ""), response.workspace.modified_paths
        )

    async def _run_on_snapshot(self, task: Task, checks: Sequence[RequiredCheck]) -> list[Evidence]:
        """Accept results only if the tree is the same before and after the checks."""
        has_rewritten_files = False
        while True:
            checked_tree = task.tree
            code_paths = tuple(file.path for file in task.files if file.added and not is_test_path(file.path))
            specs = tuple(replace(spec, coverage_paths=code_paths) for spec in self._build_specs(checks))
            request = ChecksRequest(self.workspaces.build_spec(task), specs)
            response = await send_checks_request(self.workspaces, task, request)
            if response.modified_submodules:
                return [build_submodule_objection(checked_tree, response.modified_submodules)]
            task = await self.workspaces.record_result(task, response.workspace)
            evidence = build_check_evidence(checks, response, checked_tree, task.id)
            if task.tree == checked_tree:
                evidence = [mention_hidden_paths(item, response.hidden_paths) for item in evidence]
                return [
                    await self._add_untested_lines(task, item, result)
                    for item, result in zip(evidence, response.results, strict=True)
                ]
            if has_rewritten_files:
                return await self._fail_for_unstable_tree(evidence, checked_tree, task.tree)
            has_rewritten_files = True
            await self.recorder.publish(
                Notice("A check rewrote files. Checking the result.", task_id=task.id)
            )

    async def _add_untested_lines(self, task: Task, evidence: Evidence, result: CheckResult) -> Evidence:
        if not result.untested_lines:
            return evidence
        git, base_tree = self.resources.repository.git, require_change(task).base_tree
        lines = await run_in_thread(select_changed_lines, git, base_tree, task.tree, result.untested_lines)
        return replace(evidence, untested_lines=lines)

    async def _fail_for_unstable_tree(
        self, evidence: list[Evidence], old_tree: str, new_tree: str
    ) -> list[Evidence]:
        changes = await run_in_thread(self.resources.repository.list_changes, old_tree, new_tree)
        paths = truncate_to_line(", ".join(change.path for change in changes))
        summary = f"a check rewrites {paths} each time it runs, so no result applies to the tree"
        detail = "If those files are a check's output, delete them and add them to .gitignore."
        return [
            replace(item, tree=new_tree, outcome="failed", summary=summary, detail=detail, signature="")
            for item in evidence
        ]
