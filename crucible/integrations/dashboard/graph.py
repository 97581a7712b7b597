"""The dependency graph page: one SVG for each connected component, with its waves from left to right."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from statistics import fmean

from crucible.domain.task import OPEN_STATES, QueueEntry
from crucible.engine.client import EngineClient
from crucible.engine.plans.dependency_graph import compute_waves
from crucible.integrations.dashboard.layout import DashboardTheme, build_url
from crucible.integrations.dashboard.markup import Html, render_panel, render_placeholder, render_tag
from crucible.utils.text import format_count, truncate_to_line

type _Point = tuple[int, int]

MAX_NODES = 200
_MAX_EDGES = 2000
_NODE_WIDTH, _NODE_HEIGHT, _COLUMN_WIDTH, _ROW_HEIGHT = 216, 48, 272, 62  # Pixels.


def render_dependency_graph(client: EngineClient, theme: DashboardTheme, focus_id: str | None = None) -> Html:
    """Render the component of `focus_id`, or else all components, starting with those that have open tasks.

    A component that exceeds `MAX_NODES` is limited to the nodes nearest to its starting task.
    """
    entries = {entry.id: entry for entry in client.queries.list_queue_entries(list(theme.state_tones))}
    neighbours: dict[str, list[str]] = defaultdict(list)
    for entry in entries.values():
        for dependency_id in entry.depends_on:
            neighbours[entry.id].append(dependency_id)
            neighbours[dependency_id].append(entry.id)
    connected_ids = sorted(neighbours, key=lambda task_id: _get_sort_key(entries[task_id]))
    rendered_ids: set[str] = set()
    components = []
    for start_id in [focus_id] if focus_id else connected_ids:
        if start_id not in rendered_ids and len(rendered_ids) < MAX_NODES - 1:
            reachable_ids = _traverse_breadth_first(start_id, neighbours, rendered_ids)
            component = {
                task_id: entries[task_id] for task_id in islice(reachable_ids, MAX_NODES - len(rendered_ids))
            }
            rendered_ids.update(component)
            components.append(_render_component(theme, component, focus_id))
    if not components:
        return render_panel("Dependencies", render_placeholder("No task depends on another."))
    if focus_id:
        is_complete = all(rendered_ids.issuperset(neighbours.get(task_id, ())) for task_id in rendered_ids)
        note = f"around {focus_id}" if is_complete else f"the {len(rendered_ids)} nearest to {focus_id}"
    else:
        note = format_count(len(connected_ids), "task")
        if len(rendered_ids) < len(connected_ids):
            note = f"{len(rendered_ids)} of {note}; each task's page links to its own subgraph"
    return render_panel("Dependencies", render_tag("div.components", components), note=note)


def _get_sort_key(entry: QueueEntry) -> tuple[int, int]:
    """Order started tasks before queued tasks, both oldest first, and then finished tasks, newest first."""
    if entry.state not in OPEN_STATES:
        return 2, -entry.number
    return entry.state == "queued", entry.number


def _traverse_breadth_first(
    start_id: str, neighbours: Mapping[str, list[str]], excluded_ids: set[str]
) -> Iterator[str]:
    visited_ids, pending_ids = {start_id, *excluded_ids}, deque([start_id])
    while pending_ids:
        yield (task_id := pending_ids.popleft())
        new_ids = [neighbour for neighbour in neighbours.get(task_id, ()) if neighbour not in visited_ids]
        visited_ids.update(new_ids)
        pending_ids.extend(new_ids)


def _render_component(theme: DashboardTheme, component: dict[str, QueueEntry], focus_id: str | None) -> Html:
    entries = sorted(component.values())
    dependencies = {
        entry.id: [task_id for task_id in entry.depends_on if task_id in component] for entry in entries
    }
    positions = _compute_positions(dependencies)
    edges = (
        _render_edge(positions[dependency_id], positions[task_id])
        for task_id, dependency_ids in dependencies.items()
        for dependency_id in dependency_ids
    )
    nodes = (
        _render_node(theme, entry, positions[entry.id], is_focus=entry.id == focus_id) for entry in entries
    )
    max_x, max_y = map(max, zip(*positions.values(), strict=True))
    content = render_tag("g", islice(edges, _MAX_EDGES), nodes, transform="translate(2 2)")
    return render_tag(
        "div.scroll",
        render_tag("svg.graph", content, width=max_x + _NODE_WIDTH + 4, height=max_y + _ROW_HEIGHT),
        render_tag("div.waves", _render_waves(theme, component, dependencies)),
    )


def _render_waves(
    theme: DashboardTheme, component: dict[str, QueueEntry], dependencies: dict[str, list[str]]
) -> Iterator[Html]:
    """Render the component as a list, which replaces the SVG on a narrow screen."""
    for number, wave in enumerate(compute_waves(dependencies), 1):
        yield render_tag("h3", f"Wave {number}")
        for entry in map(component.__getitem__, wave):
            needs = truncate_to_line(f"Needs {', '.join(entry.depends_on)}") if entry.depends_on else ""
            yield render_tag(
                f"a.card.{theme.state_tones[entry.state]}",
                render_tag(
                    "span.card-header", render_tag("span.id", entry.id), theme.render_state_badge(entry.state)
                ),
                render_tag("strong", entry.title),
                render_tag("span.line", needs),
                href=build_url("task", id=entry.id),
            )


def _compute_positions(dependencies: dict[str, list[str]]) -> dict[str, _Point]:
    """Assign one column to each wave. Each task gets the first free row from its dependencies' mean."""
    positions: dict[str, _Point] = {}
    for column_index, wave in enumerate(compute_waves(dependencies)):
        preferred_y = {
            task_id: fmean([positions[dependency_id][1] for dependency_id in dependencies[task_id]] or [0])
            for task_id in wave
        }
        y = -_ROW_HEIGHT
        for task_id in sorted(wave, key=preferred_y.__getitem__):
            y = max(y + _ROW_HEIGHT, round(preferred_y[task_id] / _ROW_HEIGHT) * _ROW_HEIGHT)
            positions[task_id] = column_index * _COLUMN_WIDTH, y
    return positions


def _render_edge(source: _Point, target: _Point) -> Html:
    x1, y1 = source[0] + _NODE_WIDTH, source[1] + _NODE_HEIGHT // 2
    x2, y2 = target[0], target[1] + _NODE_HEIGHT // 2
    bend_x, bend_y, path = x2 - (_COLUMN_WIDTH - _NODE_WIDTH), y1, f"M{x1} {y1}"
    if bend_x > x1:  # The edge crosses a column, so it is routed between the rows.
        bend_y = y1 + _ROW_HEIGHT // 2
        path += f"C{x1 + 28} {y1} {x1 + 28} {bend_y} {x1 + 56} {bend_y}"
    path += f"H{bend_x}C{bend_x + 30} {bend_y} {x2 - 36} {y2} {x2 - 6} {y2}H{x2}"
    arrowhead = "m-6 -4l6 4l-6 4"
    return render_tag("path.edge", d=path + arrowhead)


def _render_node(theme: DashboardTheme, entry: QueueEntry, position: _Point, *, is_focus: bool) -> Html:
    x, y = position
    return render_tag(
        f"a.node.{theme.state_tones[entry.state]}{'.focus' if is_focus else ''}",
        render_tag("title", f"{entry.id}: {entry.title}"),
        render_tag("rect.box", x=x, y=y, width=_NODE_WIDTH, height=_NODE_HEIGHT),
        render_tag("rect", x=x, y=y, width=3, height=_NODE_HEIGHT),
        render_tag("text.id", truncate_to_line(entry.id, 16), x=x + 12, y=y + 19),
        render_tag("text.state", entry.state, x=x + _NODE_WIDTH - 9, y=y + 19),
        render_tag("text", truncate_to_line(entry.title, 26), x=x + 12, y=y + 37),
        href=build_url("task", id=entry.id),
    )
