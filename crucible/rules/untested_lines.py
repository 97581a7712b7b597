"""Describes the changed lines that no test executed. This informs judges and the gate, and never blocks."""

from collections.abc import Iterable
from itertools import groupby

from crucible.domain.evidence import Evidence
from crucible.utils.text import format_count, truncate_to_line

_MAX_LISTED_FILES = 10
_MAX_LINE_CHARACTERS = 300


def describe_untested_lines(evidence: Iterable[Evidence]) -> list[str]:
    """Return a sentence for each file. A line is tested if any check in `evidence` executed it."""
    files = [*item.untested_lines for item in evidence]
    sentences = []
    for path in sorted({file.path for file in files}):
        measurements = [set(file.lines) for file in files if file.path == path and file.is_measured]
        if not measurements:
            sentences.append(f"The coverage report omits {path}: no test loads it, or it is excluded.")
        elif lines := set.intersection(*measurements):
            sentences.append(f"No test executed these changed lines of {path}: {format_line_ranges(lines)}.")
    if omitted_count := len(sentences[_MAX_LISTED_FILES:]):
        sentences[_MAX_LISTED_FILES:] = [
            f"There are untested changes in {format_count(omitted_count, 'more file')}."
        ]
    return [truncate_to_line(sentence, _MAX_LINE_CHARACTERS) for sentence in sentences]


def format_line_ranges(lines: Iterable[int]) -> str:
    """Format line numbers as in `3-5, 9`."""
    runs = (
        [line for _, line in run]
        for _, run in groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
