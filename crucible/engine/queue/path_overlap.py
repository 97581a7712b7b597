"""Decides whether two `allowed_paths` patterns can match the same file."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache

from crucible.git.repository import Repository

type PathSegments = tuple[str, ...]
_WILDCARD_PATTERN = re.compile(r"[*?]|\[[^]]*\]")


class PathOverlapDetector:
    """A bare name such as `util.py` matches at any depth, so strictly it overlaps every directory.

    This class anchors it at the project root and at each tracked file or directory of that name.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._get_expansions = cache(self._expand_pattern)

    def __call__(self, left_pattern: str, right_pattern: str) -> bool:
        return any(
            _do_paths_overlap(left, right)
            for left in self._get_expansions(left_pattern)
            for right in self._get_expansions(right_pattern)
        )

    def _expand_pattern(self, pattern: str) -> list[PathSegments]:
        if pattern.startswith("!"):  # A negation only narrows a scope.
            return []
        segments = tuple(part for part in pattern.strip().split("/") if part not in ("", "."))
        is_file = bool(segments) and "." in segments[-1][1:] and not pattern.endswith("/")
        return [path if is_file else (*path, "**") for path in self._anchor_pattern(pattern, segments)]

    def _anchor_pattern(self, pattern: str, segments: PathSegments) -> Iterator[PathSegments]:
        if "/" in pattern.rstrip("/") or not segments:
            yield segments
        elif _WILDCARD_PATTERN.search(pattern):
            yield "**", *segments
        else:
            yield from {segments, *self._tracked_paths_by_name.get(segments[0], ())}

    @cached_property
    def _tracked_paths_by_name(self) -> dict[str, set[PathSegments]]:
        if not self._repository.is_git:
            return {}
        paths_by_name: dict[str, set[PathSegments]] = {}
        for path in self._repository.git.read_fields("ls-files", "-z"):
            segments = tuple(path.split("/"))
            for depth, name in enumerate(segments, 1):
                paths_by_name.setdefault(name, set()).add(segments[:depth])
        return paths_by_name


@lru_cache(maxsize=4096)
def _do_paths_overlap(left: PathSegments, right: PathSegments) -> bool:
    if not left or not right:
        return {*left, *right} <= {"**"}
    if right[0] == "**":
        left, right = right, left
    if left[0] == "**":
        return _do_paths_overlap(left[1:], right) or _do_paths_overlap(left, right[1:])
    may_be_ancestor = len(left) == 1 or len(right) == 1
    return _do_segments_overlap(left[0], right[0]) and (
        may_be_ancestor or _do_paths_overlap(left[1:], right[1:])
    )


def _do_segments_overlap(left_segment: str, right_segment: str) -> bool:
    left, right = _WILDCARD_PATTERN.split(left_segment), _WILDCARD_PATTERN.split(right_segment)
    if len(left) == 1 or len(right) == 1:
        return fnmatchcase(left_segment, right_segment) or fnmatchcase(right_segment, left_segment)
    has_common_prefix = left[0].startswith(right[0]) or right[0].startswith(left[0])
    return has_common_prefix and (left[-1].endswith(right[-1]) or right[-1].endswith(left[-1]))
