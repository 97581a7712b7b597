"""Graph algorithms on a mapping from each task id to the ids of its dependencies."""

from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter

type DependencyGraph = Mapping[str, Sequence[str]]
_MAX_LISTED_CYCLE_IDS = 12


def compute_waves(graph: DependencyGraph) -> list[list[str]]:
    """Group the ids so that each wave depends only on earlier waves. Ids outside `graph` are ignored."""
    indexes = {task_id: index for index, task_id in enumerate(graph)}
    sorter = TopologicalSorter(
        {task_id: [dependency for dependency in graph[task_id] if dependency in graph] for task_id in graph}
    )
    sorter.prepare()
    waves = []
    while wave := sorter.get_ready():
        waves.append(sorted(wave, key=indexes.__getitem__))
        sorter.done(*wave)
    return waves


def find_cycles(graph: DependencyGraph) -> Iterator[list[str]]:
    """Yield one cycle per back edge, whereas graphlib reports only the first. Long cycles are truncated."""
    visited: set[str] = set()
    for start in graph:
        path, depths, edge_iterators = [start], {start: 0}, [iter(graph[start])]
        while path and start not in visited:
            dependency = next(edge_iterators[-1], None)
            if dependency is None:
                edge_iterators.pop()
                visited.add(path[-1])
                del depths[path.pop()]
            elif dependency in depths:
                start_index = depths[dependency]
                cycle = [path[-1], *path[start_index : start_index + _MAX_LISTED_CYCLE_IDS]]
                if len(path) - start_index > _MAX_LISTED_CYCLE_IDS:
                    cycle += ["…", path[-1]]
                yield cycle
            elif dependency in graph and dependency not in visited:
                depths[dependency] = len(path)
                path.append(dependency)
                edge_iterators.append(iter(graph[dependency]))
