"""The task list page."""

import math
from collections import Counter
from typing import NamedTuple

from crucible.domain.task import TaskRow
from crucible.engine.client import EngineClient
from crucible.integrations.dashboard.layout import (
    DashboardTheme,
    build_url,
    format_timestamp,
    render_task_link,
)
from crucible.integrations.dashboard.markup import (
    Html,
    join_html,
    render_panel,
    render_placeholder,
    render_tab,
    render_table,
    render_tag,
)
from crucible.utils.text import format_count, truncate_to_line

_TASKS_PER_PAGE = 100


class TaskFilter(NamedTuple):
    """The page's query parameters. An empty one matches every task."""

    state: str  # One or more, separated by commas.
    epic: str  # The exact name.
    q: str  # Terms that must all occur in the id, the title or the epic.


def render_task_list(
    client: EngineClient, theme: DashboardTheme, task_filter: TaskFilter, page_number: int
) -> Html:
    """Render one page of the tasks that match `task_filter`, most recently updated first."""
    terms = task_filter.q.casefold().split()
    matching_rows = [
        row
        for row in reversed(client.queries.list_task_rows())
        if task_filter.epic in ("", row.epic)
        and all(term in f"{row.id} {row.title} {row.epic or ''}".casefold() for term in terms)
    ]
    rows = [
        row for row in matching_rows if not task_filter.state or row.state in task_filter.state.split(",")
    ]
    rows.sort(key=lambda row: row.updated, reverse=True)
    page_count = max(1, math.ceil(len(rows) / _TASKS_PER_PAGE))
    page_number = min(max(page_number, 1), page_count)
    page_rows = rows[(page_number - 1) * _TASKS_PER_PAGE : page_number * _TASKS_PER_PAGE]
    page_links = (
        render_tab(label, build_url("tasks", **task_filter._asdict(), page=target_page))
        for label, target_page in (("Newer", page_number - 1), ("Older", page_number + 1))
        if 1 <= target_page <= page_count
    )
    note = format_count(len(rows), "task")
    if page_count > 1:
        note += f", page {page_number} of {page_count}"
    table = (
        _render_task_table(theme, page_rows)
        if page_rows
        else render_placeholder("No tasks match the filter.")
    )
    return join_html(
        [
            _render_filter_toolbar(theme, task_filter, matching_rows),
            render_panel(f"Epic {task_filter.epic}" if task_filter.epic else "Tasks", table, note=note),
            render_tag("nav.tabs", page_links),
        ]
    )


def _render_filter_toolbar(theme: DashboardTheme, task_filter: TaskFilter, rows: list[TaskRow]) -> Html:
    counts = Counter(row.state for row in rows)
    tab_counts = [
        ("", len(rows)),
        *((state, counts[state]) for state in theme.state_tones if state in counts),
    ]
    tabs = (
        render_tab(
            f"{state or 'all'} {count:,}",
            build_url("tasks", **task_filter._replace(state=state)._asdict()),
            is_current=state in task_filter.state.split(","),
        )
        for state, count in tab_counts
    )
    hidden_fields = (
        render_tag("input", type="hidden", name=name, value=value)
        for name, value in (("state", task_filter.state), ("epic", task_filter.epic))
        if value
    )
    search_field = render_tag(
        "input",
        type="search",
        name="q",
        value=task_filter.q,
        placeholder="Id, title or epic",
        aria_label="Search",
    )
    return render_tag(
        "div.toolbar", render_tag("nav.tabs", tabs), render_tag("form", hidden_fields, search_field)
    )


def _render_task_table(theme: DashboardTheme, rows: list[TaskRow]) -> Html:
    return render_table(
        ["task.nowrap", "state.nowrap", "title.text", "reason.text.muted", "updated.nowrap.muted"],
        (
            [
                render_task_link(row.id),
                theme.render_state_badge(row.state),
                row.title,
                truncate_to_line(row.reason, 90),
                format_timestamp(row.updated),
            ]
            for row in rows
        ),
    )
