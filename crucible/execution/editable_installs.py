"""Redirects editable installs where no sandbox can mount the import hook, and finds those that remain."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from crucible.analysis.toolchains.environment import find_editable_installs
from crucible.analysis.toolchains.virtualenv_mirror import find_virtualenv, mirror_editable_virtualenvs
from crucible.backends.requests import CommandRequest
from crucible.git.command import Git
from crucible.utils.files import read_text_or_empty

# What makes Python ignore the hook in PYTHONPATH.
_BYPASS_PATTERN = (
    r"""(python[0-9.]*|PY[A-Z]*[)}]?|executable)["', ]+(-[A-Za-z]+["', ]+)*-[BbdqsuO]*[IE]"""
    r"""|\bPYTHONPATH["'\]]* *(:?=|: )(?!.*PYTHONPATH)|env -i|(unset|-u) PYTHONPATH"""
)
_CANDIDATE_LINE_PATTERN = "python|PY|executable|env -i"  # For `git grep`, which has no lookahead.
_PROGRAM_DIRECTORY_PATTERN = r"""(?<![^\s"'=!])(~|\$[({]?HOME[)}]?)?(/[^\s"';&|]{0,500}/bin)/"""
_MAX_LINE_CHARACTERS = 2000
_TASK_FILE_NAMES = ("Makefile", "justfile", "package.json")
_DOCUMENT_PATHSPECS = (":!*.md", ":!*.rst", ":!*.yml", ":!*.yaml")


def redirect_editable_installs(request: CommandRequest) -> CommandRequest:
    environment = request.environment
    search_path = mirror_editable_virtualenvs(
        environment.env["PATH"], Path(environment.checkout), Path(environment.directory)
    )
    return replace(request, environment=replace(environment, env=environment.env | {"PATH": search_path}))


def find_unredirected_install(request: CommandRequest, cwd: str) -> Path | None:
    """Return the `.pth` file through which `request` may import the operator's checkout.

    That takes a Python that has no mirror, and a command that bypasses the hook in PYTHONPATH.
    """
    checkout, directory = Path(request.environment.checkout), Path(request.environment.directory)
    text = "\n".join(_read_scripts(request, directory / cwd))
    named_directories = [
        Path(f"{Path.home() if home else ''}{path}")
        for home, path in re.findall(_PROGRAM_DIRECTORY_PATTERN, text)
    ]
    search_path = map(Path, os.get_exec_path(request.environment.env))
    pth_files = [
        *(find_editable_installs(checkout, named_directories) if named_directories else ()),
        *(file for file in find_editable_installs(checkout, search_path) if not find_virtualenv(file)),
    ]
    if not pth_files:
        return None
    # A test or a nested script can start Python too.
    lines = Git(directory).try_read("grep", "-hIE", _CANDIDATE_LINE_PATTERN, "--", *_DOCUMENT_PATHSPECS) or ""
    short_lines = (line[:_MAX_LINE_CHARACTERS] for line in f"{text}\n{lines}".splitlines())
    return pth_files[0] if any(re.search(_BYPASS_PATTERN, line) for line in short_lines) else None


def _read_scripts(request: CommandRequest, directory: Path) -> Iterator[str]:
    """Yield the command, its variables, and the files that it is likely to run."""
    yield request.command
    yield from (f"{name}={value}" for name, value in request.env.items())
    for name in (
        *_TASK_FILE_NAMES,
        *re.findall(r"(?<!\S)(?:\./[\w./-]{1,200}|\w[\w./-]{0,200}\.sh)", request.command),
    ):
        if (directory / name).is_file(follow_symlinks=False):
            yield read_text_or_empty(directory / name)
