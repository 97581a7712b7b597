"""Derives a check's outcome, summary, excerpt and failure signature from its log."""

import hashlib
import re
from collections import deque
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from crucible.analysis.check_log.result_counts import count_results, has_final_failure
from crucible.domain.evidence import EvidenceOutcome
from crucible.utils.text import strip_control_characters, truncate_middle, truncate_to_line

_CHUNK_BYTES = 1 << 20
SANDBOX_NOTICE_PREFIX = "[denied] "  # Starts each line that explains a denial, at the end of a failed log.
TRUNCATION_PATTERN = r"(?m)^\[… [\d,]+ characters omitted …\]$"  # Marks the gap in a bounded log.
LOW_COVERAGE_SUMMARY = "coverage is below its threshold"  # In the summary of a check in which no test failed.
COVERAGE_FAILURE_PATTERN = (
    r"Required test coverage of .* not reached|Coverage failure: total of|coverage threshold for .* not met"
    r"|(?i:coverage) .*does not meet .*threshold"
)
_TAIL_BYTES = 20_000
_STARTUP_ERROR_TAIL_BYTES = 2000
_MAX_LINE_CHARACTERS = 400
_MAX_SIGNATURE_LINES = 20_000
_CONTEXT_LINES_BEFORE = 4
_CONTEXT_LINES_AFTER = 12
_MAX_SECTION_LINES = 200
_OVERLAP_LINE_COUNT = 4
_SECTION_SEPARATOR = "\n[…]\n"
_SHELL_ERROR_PATTERN = (
    r"(?m)^(?:\S*\b(?:ba|da|z)?sh|\S*env): .*"
    r"(?:not found|No such file or directory|Permission denied|Is a directory|cannot open|bad interpreter)"
)
_LAUNCHER_ERROR_PATTERN = (
    r"(?m)^(?:"
    r"\S*python[\d.]*: (?:No module named|can't open file|Error while finding module specification)"
    r"|\S*sh: (?:\d+|-c): .*(?:[Ss]yntax error|unexpected EOF|can't cd|cannot open)"
    r"|pyenv: .*(?:command not found|is not installed)"
    r"|ERROR: file or directory not found: |.*: error: unrecognized arguments: .*\n  inifile: "
    r"|ImportError: Start directory is not importable"
    r"|g?make(?:\[\d+\])?: \*\*\* (?:No rule to make target [^,]*Stop\.|No targets|.*Error 12[67]$)"
    r"|npm (?:ERR!|error) (?:Missing script|enoent Could not read package\.json|could not determine exec)"
    r"|.*ERR_PNPM_NO_(?:SCRIPT|IMPORTER_MANIFEST_FOUND|PKG_MANIFEST)|error Command \".*\" not found"
    r"|Could not find '.*'$"
    r"|error: (?:Failed to spawn|no such (?:sub)?command|could not find `Cargo\.toml`|Script not found)"
    r"|error: (?:'cargo-\w+' is not installed|rustup could not choose|toolchain '.*' is not installed)"
    r"|go: (?:go\.mod file not found|cannot find main module)"
    r"|.*directory prefix \S+ does not contain main module"
    r")"
)
_NO_TESTS_PATTERN = (
    r"(?m)^(?:[Ee]rror: )?No test(?:s| files) found|^no packages to test|^g?make\S*: \*\*\* .* Error 5$"
)
_FAILURE_LINE_PATTERN = (
    r"(?m)^(?:"
    r"E   |(?:FAILED|ERROR|FAIL)\b|_{3,} .+ _{3,}$|Traceback \(most|"
    r"[\w.]*(?:Error|Exception)(?: \[\w+\])?:"
    r"|[ \t]*+(?:--- FAIL|not ok \d|[●✖✗×] |FAIL |\(fail\)|\d+\) \S|\w*Error(?: \[\w+\])?: |error: "
    r"|\w+_test\.go:\d+: )"
    r"|panic: |fatal\b|thread '.*panicked|---- .* stdout ----|error(?:\[\w+\])?: |assertion .*failed"
    r"|[^\s:(]{1,200}(?::\d+:(?:\d+:)?|\(\d+,\d+\):) (?!note|warning|\w*Warning)|[A-Z]{1,4}\d{3,4} "
    r").*"
)
_PASSING_LINE_PATTERN = (
    r"(?m)^(?:[^\s:]++::.{1,400} PASSED(?: +\[ *\d+%\])?|(?:test[ _]).{1,400} \.\.\. ok"
    r"|[ \t]*+(?:--- PASS: |[✓✔] ).*)\n"
)
_ERROR_COUNT_PATTERN = r"(?m)^(?:Found \d+ errors?|✖ \d+ problems?)"
_JVM_BUILD_ERROR_PATTERN = r"(?m)^\[ERROR\] (?:\S+:\[\d|Failed to execute goal)|(?<=^\* What went wrong:\n)."
_ASSERTION_DETAIL_PATTERN = r"(?m)^[ \t]*+(?:[Ee]xpected|[Rr]eceived|actual|left|right): .*"
_VOLATILE_TEXT_PATTERN = (
    r"(?<!\S)\S*(?:\.\.\.|'/)\S*"  # A quoted path, which test runners truncate depending on its length.
    r"|0x[0-9a-f]+|\b[0-9a-f]{8,}(?:-[0-9a-f]{4,})*\b|(?:/private)?/(?:tmp|var/folders)/[^\s'\"]*"
    r"|\d{4}[-/]\d\d[-/]\d\d\S*|\d\d?:\d\d:\d\d\S*|\b[\d.]+ ?(?:[nµm]?s|seconds?)\b|duration_ms:? [\d.]+"
    r"|(?<=\w):\d+(?::\d+)?|\(\d+(?:,\d+)?\)|\b(?:line|pid|seed|not ok)[ =:]+\d+|^\s*\d+\) |[_=]{3,}"
)


def classify_outcome(exit_code: int | None, log: Path) -> EvidenceOutcome:
    """Classify a check from its `exit_code` (None after a timeout) and its `log`."""
    if exit_code is None:
        return "failed"
    counts = count_results(read_chunks(log))
    if counts and (counts["passed"] or counts["failed"]):
        # Exit code 0 is not sufficient: a pipe into `tee` or the code under test can hide a failure.
        has_failed = exit_code or (counts["failed"] and has_final_failure(read_chunks(log)))
        return "failed" if has_failed else "passed"
    if exit_code == 0:
        return "passed" if counts is None else "no_tests"
    tail = _read_tail(log, _STARTUP_ERROR_TAIL_BYTES)
    if re.search(_LAUNCHER_ERROR_PATTERN, tail) or _is_shell_error(exit_code, tail):
        return "cannot_start"
    if (exit_code == 5 and counts is not None) or re.search(_NO_TESTS_PATTERN, tail):
        return "no_tests"
    return "failed"


def _is_shell_error(exit_code: int, tail: str) -> bool:
    """Return whether the shell could not execute the command.

    npm propagates the shell's exit code. pnpm exits with 1 and prints ELIFECYCLE.
    """
    has_shell_exit_code = exit_code in (126, 127) or (exit_code == 1 and "ELIFECYCLE" in tail)
    return has_shell_exit_code and bool(re.search(_SHELL_ERROR_PATTERN, tail))


def summarize_log(log: Path) -> str:
    """Return a one-line summary, such as "2 failed, 10 passed"."""
    counts = count_results(read_chunks(log))
    tail = _read_tail(log, _TAIL_BYTES).replace("Traceback (most recent call last):", "")
    if counts:
        parts = [
            f"{counts[result]:,} {result}" for result in ("failed", "passed", "skipped") if counts[result]
        ]
        if not counts["failed"] and any(
            re.search(COVERAGE_FAILURE_PATTERN, line[:_MAX_LINE_CHARACTERS]) for line in tail.splitlines()
        ):
            parts.append(LOW_COVERAGE_SUMMARY)
        return ", ".join(parts)
    tail = tail.partition(f"\n{SANDBOX_NOTICE_PREFIX}")[0]
    for pattern in (
        _LAUNCHER_ERROR_PATTERN,
        _SHELL_ERROR_PATTERN,
        _ERROR_COUNT_PATTERN,
        _JVM_BUILD_ERROR_PATTERN,
        _FAILURE_LINE_PATTERN,
    ):
        if match := re.search(pattern, tail):
            return truncate_to_line(tail[match.start() :].partition("\n")[0])
    lines = (line for line in reversed(tail.split("\n")) if re.search(r"[^\W_]", line))  # Not a separator.
    return truncate_to_line(next(lines, "")) if counts is None else "no tests ran"


def extract_denials(output: str) -> list[str]:
    """Return the lines with which the sandbox explained a failure, without their prefix."""
    return re.findall(rf"(?m)^{re.escape(SANDBOX_NOTICE_PREFIX)}(.+)", output)


def extract_excerpt(log: Path, max_characters: int = 6000) -> str:
    """Return the first failures with their context, and the end of the log, within `max_characters`.

    The lines of passing tests are omitted.
    """
    if log.stat().st_size <= max_characters:
        return _remove_passing_lines("".join(read_chunks(log))).strip("\n")
    full_tail = "\n".join(_compact_lines(_read_tail(log, max_characters * 4)))
    tail = full_tail[-(max_characters // 3) :]
    tail = tail.partition("\n")[2] or tail
    remaining_characters = max_characters - len(tail)
    sections = []
    for section in _iterate_failure_sections(log):
        if remaining_characters < 100:
            break
        if section not in tail:
            sections.append(section[: remaining_characters - 10])
            remaining_characters -= len(sections[-1]) + len(_SECTION_SEPARATOR)
    if not sections:
        return truncate_middle(full_tail, max_characters - 60)[-max_characters:]
    section_end = "\n".join(sections[-1].split("\n")[-_OVERLAP_LINE_COUNT:])
    _, overlap, remainder = tail.partition(section_end)
    if overlap.strip():  # The tail starts inside the last section.
        return _SECTION_SEPARATOR.join(sections) + remainder
    return _SECTION_SEPARATOR.join([*sections, tail])


def _remove_passing_lines(text: str) -> str:
    """Keep the last line, because after a timeout it shows how far the run got."""
    return re.sub(_PASSING_LINE_PATTERN, "", text.rstrip("\n"))


def compute_failure_signature(log: Path, directory: Path) -> str:
    """Hash the failures in `log`, ignoring `directory`, timestamps, order and passing tests.

    Signatures are stored in evidence, so the result for a given log must not change between releases.
    """
    path_prefixes = sorted({str(directory), str(directory.resolve())}, key=len, reverse=True)

    def normalize_line(line: str) -> str:
        for prefix in path_prefixes:
            line = line.replace(prefix, "")
        return " ".join(re.sub(_VOLATILE_TEXT_PATTERN, "", line[:_MAX_LINE_CHARACTERS]).split())

    patterns = (_FAILURE_LINE_PATTERN, _ASSERTION_DETAIL_PATTERN)
    failure_lines = (*re.findall(pattern, chunk) for chunk in read_chunks(log) for pattern in patterns)
    lines = sorted(set(map(normalize_line, islice(failure_lines, _MAX_SIGNATURE_LINES))))
    lines = lines or list(map(normalize_line, _read_tail(log, _TAIL_BYTES).splitlines()[-40:]))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _iterate_failure_sections(log: Path) -> Iterator[str]:
    """Yield each group of failure lines with its context lines. A repeated failure line starts no section."""
    failure_pattern, seen_lines = re.compile(_FAILURE_LINE_PATTERN), set[str]()
    for chunk in filter(failure_pattern.search, read_chunks(log)):
        preceding_lines: deque[str] = deque(maxlen=_CONTEXT_LINES_BEFORE)
        section: list[str] = []
        remaining_line_count = 0
        for line in _compact_lines(chunk):
            if failure_pattern.match(line) and line not in seen_lines:
                seen_lines.add(line)
                section += preceding_lines
                preceding_lines.clear()
                remaining_line_count = 1 + _CONTEXT_LINES_AFTER
            if remaining_line_count:
                section.append(line)
                remaining_line_count -= 1
            else:
                preceding_lines.append(line)
            if section and (not remaining_line_count or len(section) > _MAX_SECTION_LINES):
                yield "\n".join(section)
                section = []
        if section:
            yield "\n".join(section)


def _compact_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` without consecutive duplicates, truncating long lines in the middle."""
    half_length = _MAX_LINE_CHARACTERS // 2
    for line, _ in groupby(_remove_passing_lines(text).rstrip().split("\n")):
        yield line if len(line) <= _MAX_LINE_CHARACTERS else f"{line[:half_length]}…{line[-half_length:]}"


def read_chunks(log: Path) -> Iterator[str]:
    """Yield `log` in chunks of whole lines. The last chunk is large, so the final summary is not split."""
    size = log.stat().st_size
    with log.open("rb") as file:
        while data := file.read(_CHUNK_BYTES if size - file.tell() > 2 * _CHUNK_BYTES else 2 * _CHUNK_BYTES):
            yield strip_control_characters((data + file.readline(_CHUNK_BYTES)).decode(errors="replace"))


def _read_tail(log: Path, byte_count: int) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - byte_count))
        return strip_control_characters(file.read().decode(errors="replace"))
