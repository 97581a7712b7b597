"""The result of one test, and the artifact that stores a run's results as JSON lines."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from crucible.utils.redaction import redact

CaseStatus = Literal[
    "passed",
    "failed",
    "load_error",  # It failed because a module or a name could not be imported or compiled.
    "skipped",  # Includes expected failures.
    "unfinished",  # It was collected or started, and the runner exited without a result for it.
]
FAILURE_STATUSES = ("failed", "load_error")
_MAX_MESSAGE_CHARACTERS = 200
_LOAD_ERROR_PATTERN = re.compile(
    r"\b(?:ImportError|ModuleNotFoundError|NameError|ReferenceError|NoClassDefFoundError|NoSuchMethodError)\b"
    r"|\bAttributeError: (?!'NoneType').* (?:has no|does not have the) attribute"
    r"|\bTypeError: .*(?:is not a (?:function|constructor)|got an unexpected keyword argument)"
    r"|Cannot find (?:module|package)|does not provide an export named|Named export '.*' not found"
    r"|\[build failed\]|could not compile|cannot find symbol|\berror TS\d+|undefined reference to"
)


class CaseResult(NamedTuple):
    suite: str  # The test's file if the runner reports it, otherwise its package, class or executable.
    name: str  # Unique within `suite`. Empty for a result of the entire suite, such as an import error.
    status: CaseStatus
    path: str = ""  # Relative to the repository's root. Empty if the runner does not report it.
    message: str = ""  # The start of a failure's message, if the runner reports it.

    @property
    def id(self) -> str:
        return "::".join(filter(None, (self.suite, self.name)))


CaseResults = dict[str, CaseResult]  # By id.


def classify_failure(message: str) -> CaseStatus:
    """Return `load_error` if `message` shows that the test used a name that does not exist."""
    is_assertion = message.lstrip().startswith(("assert ", "AssertionError", "Failed: DID NOT RAISE"))
    return "load_error" if not is_assertion and _LOAD_ERROR_PATTERN.search(message) else "failed"


def write_results(path: Path, results: Iterable[CaseResult]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for suite, name, status, test_path, message in results:
            messages = (
                [redact(message).strip().partition("\n")[0][:_MAX_MESSAGE_CHARACTERS]] if message else []
            )
            file.write(f"{json.dumps([suite, redact(name), status, test_path, *messages])}\n")


def read_results(path: Path) -> CaseResults:
    with path.open(encoding="utf-8") as file:
        results = (CaseResult(*json.loads(line)) for line in file)
        return {result.id: result for result in results}
