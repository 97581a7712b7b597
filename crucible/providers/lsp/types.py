"""Language server results. Lines and columns are 1-based, and columns count characters."""

import re
from dataclasses import dataclass
from pathlib import Path

from crucible.errors import CrucibleError, UsageError

MAX_SOURCE_BYTES = 5_000_000


class LspError(CrucibleError):
    """A language server failed to start or to respond."""


@dataclass(frozen=True, order=True)
class SourceLocation:
    path: Path
    line: int
    column: int
    text: str  # The full source line.

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: {self.text}"


@dataclass(frozen=True, order=True)
class Diagnostic:
    line: int
    column: int
    severity: str
    message: str
    source: str = ""

    def __str__(self) -> str:
        source = f" ({self.source})" if self.source else ""
        return f"{self.line}:{self.column}: {self.severity}: {self.message}{source}"


def read_source(path: Path) -> str:
    """Read a source file, with line endings normalized to LF."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
            raise OSError(f"expected a regular file of at most {MAX_SOURCE_BYTES:,} bytes")
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error}.", "Pass the path of a source file.") from None


def find_symbol(source: str, line: int | None, symbol: str) -> dict[str, int]:
    """Return the LSP position (0-based, in UTF-16 code units) of `symbol`. For `a.b`, it points at `b`."""
    pattern = re.compile(rf"(?<!\w){re.escape(symbol.strip())}(?!\w)")
    for line_index, text in enumerate(source.split("\n")):
        if symbol.strip() and line in (None, line_index + 1) and (match := pattern.search(text)):
            last_name_offset = max((name.start() for name in re.finditer(r"\w+", match[0])), default=0)
            utf16_offset = len(text[: match.start() + last_name_offset].encode("utf-16-le")) // 2
            return {"line": line_index, "character": utf16_offset}
    scope = "in the file" if line is None else f"on line {line}"
    raise UsageError(f'"{symbol}" was not found {scope}.', "Pass the symbol exactly as it is spelled there.")


def decode_position(lines: list[str], position: dict[str, int]) -> tuple[int, int]:
    """Convert an LSP `position` to a 1-based line and column."""
    line, utf16_offset = position["line"], position["character"]
    text = lines[line] if line < len(lines) else ""
    prefix = text.encode("utf-16-le")[: utf16_offset * 2].decode("utf-16-le", errors="ignore")
    return line + 1, len(prefix) + 1
