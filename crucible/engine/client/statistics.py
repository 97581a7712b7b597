"""Read models of cost, token usage and first-pass rates."""

from crucible.config.schema import Config
from crucible.domain.usage import BuilderTotals, CostTotal, FirstPassRate, UsageGrouping, UsageTotals
from crucible.store import Store
lazy from crucible.store import stats


class UsageQueries:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get_cost(self, *, session_id: str | None = None, task_id: str | None = None) -> CostTotal:
        return self._store.usage.get_cost(session_id=session_id, task_id=task_id)

    def get_session_costs(self, session_ids: list[str] | None = None) -> dict[str, float | None]:
        return stats.get_session_costs(self._store.database, session_ids)

    def get_totals(self, grouping: UsageGrouping, since: float = 0) -> list[UsageTotals]:
        return stats.get_usage_totals(self._store.database, grouping, since)

    def get_task_first_pass_rate(self, since: float = 0) -> FirstPassRate:
        return stats.get_task_first_pass_rate(self._store.database, since)

    def get_judge_first_pass_rates(self, since: float = 0) -> dict[str, FirstPassRate]:
        return stats.get_judge_first_pass_rates(self._store.database, since)

    def get_builder_totals(self, config: Config, since: float = 0) -> list[BuilderTotals]:
        writers = [name for name, station in config.stations.items() if station.is_code_writer]
        return stats.get_builder_totals(self._store.database, writers, since)
