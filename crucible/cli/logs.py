"""`crucible logs`: prints the last lines of the log, including rotated files."""

import gc
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import click

from crucible.cli.options import CliCommand, json_option, open_project
from crucible.cli.output import echo, echo_json
lazy from crucible.config.log_file import MAX_BACKUP_FILES, find_log_path

_POLL_INTERVAL_SECONDS = 0.2
_LOG_RECORD_PATTERN = re.compile(
    r"(?P<time>\d{4}-\S+ \S+) (?P<level>[A-Z]+) (?P<logger>\S+): (?P<message>.*)"
)


@click.command(cls=CliCommand)
@click.option("-f", "--follow", is_flag=True, help="Print new lines as they are written.")
@click.option(
    "-t", "--tail", type=click.IntRange(0), default=1000, show_default=True, help="Print this many lines."
)
@json_option
def logs(follow: bool, tail: int, as_json: bool) -> None:
    """Print the project's log. Run a command with -d to enable debug logging."""
    path = find_log_path(open_project(require_trust=False))
    if not path.exists():
        echo(f"There is no log yet at {path}.", err=True)
    last_lines: deque[bytes] = deque(maxlen=tail)
    for backup_number in range(MAX_BACKUP_FILES, 0, -1):
        with suppress(FileNotFoundError):
            last_lines += path.with_name(f"{path.name}.{backup_number}").read_bytes().splitlines()
    batches = _read_line_batches(path)
    last_lines += next(batches)
    for line in last_lines:
        _print_log_line(line, as_json)
    while follow:
        gc.enable()
        time.sleep(_POLL_INTERVAL_SECONDS)
        for line in next(batches):
            _print_log_line(line, as_json)


def _print_log_line(raw_line: bytes, as_json: bool) -> None:
    line = raw_line.decode(errors="replace").rstrip("\n")
    if not as_json:
        echo(line)
    elif record := _LOG_RECORD_PATTERN.fullmatch(line):
        echo_json(record.groupdict())
    else:
        echo_json({"message": line})


def _read_line_batches(path: Path) -> Iterator[list[bytes]]:
    """Yield the complete lines written since the previous batch. A rotated file is read to its end first."""
    file: BinaryIO | None = None
    buffer = b""
    with ExitStack() as stack:
        while True:
            with suppress(FileNotFoundError):
                if file is None or not os.path.samestat(path.stat(), os.fstat(file.fileno())):
                    buffer += file.read() if file else b""
                    file = None
                    stack.close()
                    file = stack.enter_context(path.open("rb"))
            *lines, buffer = (buffer + (file.read() if file else b"")).split(b"\n")
            yield lines
