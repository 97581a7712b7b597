"""A task, its evidence and the config: the only inputs of a decision."""

from dataclasses import replace
from functools import cached_property

from crucible.config.schema import Config
from crucible.config.stations import StationRole
from crucible.domain.evidence import Evidence
from crucible.domain.task import Task, require_change
from crucible.rules.evidence_log import EvidenceLog
from crucible.rules.finding_checks import list_finding_checks
from crucible.rules.required_checks import (
    NEW_FINDINGS,
    RequiredCheck,
    is_listed_by_task,
    is_opaque_failure,
    is_tolerable_failure,
    list_check_phases,
)
from crucible.rules.routes import (
    Stages,
    build_stages,
    find_delivery_station,
    select_attempt_stages,
    select_code_stages,
    select_judge_stages,
)

ACTION_NAME = "task"  # The evidence name for a task that is a command, a question or a call.


class TaskProgress:
    def __init__(self, task: Task, evidence: tuple[Evidence, ...], config: Config) -> None:
        self.task = task
        self.config = config
        self.evidence_log = EvidenceLog(evidence, task.tree)

    @cached_property
    def stages(self) -> Stages:
        """The route's stages. Empty if the task needs no station or its route is not in the config."""
        task = self.task
        needs_stations = self._has_revert_feedback if task.spec.revert else task.spec.goal or task.files
        if task.spec.route not in self.config.routes or not needs_stations:
            return ()
        stages = build_stages(task, self.config)
        if task.parent_id:
            return select_attempt_stages(stages, self.config)
        if task.review:
            return select_judge_stages(stages, self.config)
        return select_code_stages(stages, self.config) if task.spec.revert else stages

    @property
    def _has_revert_feedback(self) -> bool:
        """Whether a revert needs its route: after a conflict, or once a person asks for a change."""
        has_failed_check = False
        for item in self.evidence_log.evidence:
            has_failed_check |= item.kind == "check" and item.required and not item.passed
            if (
                item.kind in ("objection", "comment")
                or (item.kind == "report" and item.name != ACTION_NAME)
                or (item.kind == "approval" and not item.passed and item.detail)
                or (item.kind == "retry" and item.by and has_failed_check)
            ):
                return True
        return False

    @cached_property
    def route(self) -> list[str]:
        return [*stage for stage in self.stages]

    @cached_property
    def check_phases(self) -> list[list[RequiredCheck]]:
        phases = list_check_phases(self.task, self.evidence_log.evidence, self.config, self.reproducer)
        phases.append(list_finding_checks(self.evidence_log, self.last_write_index))
        return [[*self._expand_existing_failure(check) for check in phase] for phase in phases]

    def _expand_existing_failure(self, check: RequiredCheck) -> list[RequiredCheck]:
        """If the base has a tolerable failure too, make a comparison block instead of `check`."""
        log = self.evidence_log
        result = log.find_check_result(check) if check.purpose == "command" and check.is_blocking else None
        if not (result and is_tolerable_failure(check, result)) or log.find_waiver(check.name):
            return [check]
        baseline = log.find_check_result(check.as_baseline(require_change(self.task).base_tree))
        if not (baseline and is_tolerable_failure(check, baseline)) or is_listed_by_task(check, self.task):
            return [check]
        has_same_signature = result.signature and result.signature == baseline.signature
        if not has_same_signature and any(is_opaque_failure(item) for item in (result, baseline)):
            return [check]
        comparison = RequiredCheck(
            f"{NEW_FINDINGS}:{check.name}", check.check, "new_findings", compared_results=(result, baseline)
        )
        return [replace(check, is_blocking=False), comparison]

    @property
    def checks(self) -> list[RequiredCheck]:
        return [*phase for phase in self.check_phases]

    @property
    def delivery_station(self) -> str:
        return find_delivery_station(self.task, self.config)

    @property
    def has_delivery_gate(self) -> bool:
        """Only a delivery station that is in the route can disable the gate."""
        return self.delivery_station not in self.route or self.config.stations[self.delivery_station].gate

    @property
    def builder(self) -> str | None:
        """The route's first writer of code, which repairs failures by default."""
        return next((name for name in self.route if self.config.stations[name].is_code_writer), None)

    @property
    def reproducer_station(self) -> str | None:
        return next((name for name in self.route if self.config.stations[name].reproduces), None)

    @cached_property
    def reproducer(self) -> Evidence | None:
        """The confirmed reproducer, unless the operator has waived its station."""
        station = self.reproducer_station
        if station is None or self.find_station_waiver(station):
            return None
        result = self.evidence_log.find_latest("reproducer", station)
        return result if result and result.passed else None

    @property
    def last_write_index(self) -> int:
        """The index of the latest report from any writer, in the route or not, or of a later restart."""
        writers = [name for name, station in self.config.stations.items() if station.role == "write"]
        log = self.evidence_log
        return max(log.find_last_index("report", [*writers, ACTION_NAME]), log.last_restart_index)

    @property
    def has_rounds_left(self) -> bool:
        return self.evidence_log.round_count < self.config.limits.rounds

    def get_role(self, name: str) -> StationRole:
        return self.config.stations[name].role

    def list_stations_with_role(self, role: StationRole) -> list[str]:
        return [name for name in self.route if self.get_role(name) == role]

    def list_tree_judges(self) -> list[str]:
        return list(filter(self.is_tree_judge, self.list_stations_with_role("judge")))

    def list_upstream_stations(self, name: str) -> list[str]:
        """Return the advisers and writers that precede `name`, or all of them if it is not in the route."""
        upstream: list[str] = []
        for stage in self.stages:
            if name in stage:
                break
            upstream += [other for other in stage if self.get_role(other) in ("advise", "write")]
        return upstream

    def is_tree_judge(self, name: str) -> bool:
        """Return whether the judge evaluates the tree. One that precedes the builder evaluates a report."""
        return self.builder is None or self.builder in self.list_upstream_stations(name)

    def find_author(self, judge: str) -> str | None:
        """Return the station whose output `judge` evaluates."""
        if self.is_tree_judge(judge):
            return self.builder
        return next(reversed(self.list_upstream_stations(judge)), None)

    def find_verdict(self, judge: str) -> Evidence | None:
        """Return the judge's current verdict. A failed one is current until the author runs again."""
        log = self.evidence_log
        if self.is_tree_judge(judge):
            verdict = log.find_current("verdict", judge)
            invalidation_index = -1 if verdict and verdict.passed else self.last_write_index
        else:
            verdict = log.find_latest("verdict", judge)
            invalidation_index = log.find_last_index("report", self.list_upstream_stations(judge))
        return verdict if verdict and log.get_index(verdict) > invalidation_index else None

    def find_station_waiver(self, name: str) -> Evidence | None:
        """Return the station's waiver. A tree judge's covers one patch; any other is permanent."""
        log = self.evidence_log
        if self.get_role(name) == "judge" and self.is_tree_judge(name):
            return log.find_waiver(name, "station")
        waivers = (item for item in log.evidence if (item.kind, item.key) == ("waiver", "station"))
        return next((waiver for waiver in waivers if waiver.name == name), None)

    def has_passed(self, name: str) -> bool:
        """Return whether the station is waived, or has a result that is newer than its inputs."""
        log = self.evidence_log
        if self.find_station_waiver(name):
            return True
        if self.get_role(name) == "judge":
            return bool((verdict := self.find_verdict(name)) and verdict.passed)
        if self.get_role(name) == "deliver":
            return log.find_current("report", name) is not None
        run_index = self.last_write_index if name == self.builder else log.find_last_index("report", [name])
        upstream = self.list_upstream_stations(name) if name in self.route else []
        restart_index = log.last_restart_index if self.config.stations[name].is_code_writer else -1
        return run_index > max(log.find_last_index("report", upstream), restart_index)

    def is_approved(self, name: str) -> bool:
        """Return whether an approval is valid. It covers one patch, and one dispatch or commit message."""
        log = self.evidence_log
        approval = log.find_current("approval", name)
        if approval is None or not approval.passed:
            return False
        run_index = max(log.find_last_index("report", [name]), log.find_last_index("verdict", [name]))
        if name != self.delivery_station:
            return log.get_index(approval) > run_index
        rewrite_index = run_index if approval.commit_message else -1
        return log.get_index(approval) > max(
            rewrite_index, log.find_last_index("message"), log.find_last_index("comment")
        )

    def has_dispatch_gate(self, name: str) -> bool:
        """Return whether a dispatch needs approval. A read-only delivery station's gate guards delivery."""
        station = self.config.stations[name]
        return station.gate and (station.role, station.mode) != ("deliver", "plan")

    def _find_current_result(self, check: RequiredCheck) -> Evidence | None:
        result = self.evidence_log.find_check_result(check)
        is_superseded = is_tolerable_failure(check, result) and not check.is_blocking
        return replace(result, required=False) if result and is_superseded else result

    def list_current_evidence(self) -> tuple[Evidence, ...]:
        """Return the check results, verdicts and waivers that apply to the current tree."""
        all_judges = [name for name, station in self.config.stations.items() if station.role == "judge"]
        candidates = (
            *map(self._find_current_result, self.checks),
            *map(self.find_verdict, dict.fromkeys([*self.list_stations_with_role("judge"), *all_judges])),
            *map(self.find_station_waiver, self.route),
            *(item for item in self.evidence_log.patch_evidence if item.kind == "waiver"),
        )
        return tuple(dict.fromkeys(item for item in candidates if item))
