"""Resolves a task's route to stages of stations, based on its actual diff."""

from collections.abc import Iterator

from crucible.config.schema import Config
from crucible.domain.task import Task
from crucible.errors import UsageError
from crucible.rules.required_checks import select_reproducer_checks
from crucible.utils.globs import filter_matching_paths

type Stages = tuple[tuple[str, ...], ...]
_MAX_QUICK_ROUTE_FILES = 1
_MAX_QUICK_ROUTE_LINES = 10


def require_route(name: str, config: Config) -> None:
    if name not in config.routes:
        raise UsageError(f'There is no route "{name}".', f"The routes are: {', '.join(config.routes)}.")


def resolve_route_name(task: Task, config: Config) -> str:
    """Return the effective route: `quick` becomes `standard` if the diff is large or has a critical path."""
    line_count = sum(file.added + file.removed for file in task.files)
    critical_paths = filter_matching_paths(
        config.workspace.critical_paths, (file.path for file in task.files)
    )
    is_large = len(task.files) > _MAX_QUICK_ROUTE_FILES or line_count > _MAX_QUICK_ROUTE_LINES
    return "standard" if task.spec.route == "quick" and (is_large or critical_paths) else task.spec.route


def build_stages(task: Task, config: Config) -> Stages:
    """Return the route's stages, with inactive stations removed and required stations inserted."""
    scheduled: set[str] = set()

    def expand_stage(stage: tuple[str, ...], dependents: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
        stage = tuple(
            name for name in stage if is_station_active(name, task, config) and name not in dependents
        )
        for name in stage:
            for requirement in config.stations[name].requires:
                yield from expand_stage((requirement,), (*dependents, name))
        if stage := tuple(name for name in stage if name not in scheduled):
            scheduled.update(stage)
            yield stage

    return tuple(*expand_stage(stage) for stage in config.routes[resolve_route_name(task, config)])


def select_code_stages(stages: Stages, config: Config) -> Stages:
    """Return `stages` from the first writer on, for a change that exists already and so needs no design."""
    writer_indexes = (index for index, stage in enumerate(stages) if config.stations[stage[0]].is_code_writer)
    return stages[next(writer_indexes, 0) :]


def select_judge_stages(stages: Stages, config: Config) -> Stages:
    """Return `stages` with only the judges of the code."""
    judge_stages = (
        tuple(name for name in stage if config.stations[name].role == "judge")
        for stage in select_code_stages(stages, config)
    )
    return tuple(filter(None, judge_stages))


def select_attempt_stages(stages: Stages, config: Config) -> Stages:
    """Return `stages` up to the last writer. Only the chosen attempt is judged and delivered."""
    writer_indexes = (
        index for index, stage in enumerate(stages) if config.stations[stage[0]].role == "write"
    )
    return stages[: max(writer_indexes, default=-1) + 1]


def is_station_active(name: str, task: Task, config: Config) -> bool:
    station = config.stations[name]
    if station.reproduces and not (task.spec.kind == "goal" and select_reproducer_checks(task, config)):
        return False
    return not station.disabled and (station.when == "always" or bool(task.change and task.change.stale_docs))


def find_delivery_station(task: Task, config: Config) -> str:
    """Return the station whose gate precedes delivery, even if it is inactive or not in the route."""
    route = [*stage for stage in config.routes.get(resolve_route_name(task, config), ())]
    candidates = (*route, *config.stations)
    return next((name for name in candidates if config.stations[name].role == "deliver"), "deliver")
