"""The worker process of the `grep` tool. Unlike a thread, a process can be killed during a regex match.

It reads a pattern and a list of file names from stdin as JSON, and writes one JSON line per match.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BLOCK_CHARACTERS = 1 << 20
_MAX_LINE_CHARACTERS = 5000
# Regex syntax that can match a single line but not the same line inside a block.
_CONTEXT_SENSITIVE_SYNTAX = r"\(\?[!<s>]|\\[AZ]|\[\^"


def find_matches(pattern: re.Pattern[str], path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each matching line.

    Where the pattern allows, a block without a match is skipped, which is much faster than testing each line.
    """
    must_test_each_line = re.search(_CONTEXT_SENSITIVE_SYNTAX, pattern.pattern)
    first_line_number = 1
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while (block := file.read(_BLOCK_CHARACTERS)) and "\0" not in block:
            block += file.readline()
            if must_test_each_line or pattern.search(block):
                lines = enumerate(block.removesuffix("\n").split("\n"), first_line_number)
                yield from ((line_number, line) for line_number, line in lines if pattern.search(line))
            first_line_number += block.count("\n")


def main() -> None:
    pattern_text, names = json.load(sys.stdin)
    try:
        pattern = re.compile(pattern_text, re.MULTILINE)
    except (re.error, Warning, OverflowError) as error:
        sys.exit(f"The pattern is not a valid Python regular expression: {error}.")
    for path in map(Path, names):
        with suppress(OSError):  # The file was deleted or is not readable.
            if not path.is_file():
                continue
            for line_number, line in find_matches(pattern, path):
                if path.resolve() != path.absolute():  # A symlink can point outside the readable files.
                    break
                print(json.dumps([str(path), line_number, line[:_MAX_LINE_CHARACTERS]]), flush=True)


if __name__ == "__main__":
    main()
