"""Translates pre-commit hooks into commands that run the same tools, at the same versions, on the same files.

pre-commit itself is not run, because it clones each hook's repository into a cache that the sandbox protects.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from crucible.analysis.documents import get_list, get_strings, get_table, get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.shell import Command, parse_script
from crucible.analysis.toolchains.commands.tools import get_option_values, remove_options

CONFIG_FILE_NAME = ".pre-commit-config.yaml"

_PYTHON_FILES = ("*.py", "*.pyi")
# Hook id -> (entry, default arguments, file globs). The package is named after the entry's program.
_KNOWN_HOOKS = {
    "ruff": ("ruff check --force-exclude", "", (*_PYTHON_FILES, "*.ipynb")),
    "ruff-check": ("ruff check --force-exclude", "", (*_PYTHON_FILES, "*.ipynb")),
    "ruff-format": ("ruff format --force-exclude", "", (*_PYTHON_FILES, "*.ipynb")),
    "black": ("black", "", _PYTHON_FILES),
    "isort": ("isort --filter-files", "", _PYTHON_FILES),
    "flake8": ("flake8", "", ("*.py",)),
    "mypy": ("mypy", "--ignore-missing-imports --scripts-are-modules", _PYTHON_FILES),
    "codespell": ("codespell", "", ("*",)),
}
_GLOBS_BY_FILE_TYPE = {"python": "*.py", "pyi": "*.pyi", "jupyter": "*.ipynb"}


def list_hook_commands(manifests: ProjectManifests, parent: Command) -> Iterator[Command]:
    """Yield the commands of the known and local hooks that the pre-commit invocation `parent` runs."""
    config = manifests.read_yaml(CONFIG_FILE_NAME)
    value_options = r"--(?:from-ref|to-ref|hook-stage|color|config|files)|-c"
    requested_ids = remove_options(parent.argv[2:], r"-.*|.*\$.*", value_options)
    requested_stages = _normalize_stages(get_option_values(parent.argv, "--hook-stage") or ["commit"])
    parent = replace(parent, cwd=".", requirements=(), origin=(*parent.origin, "pre-commit"))
    for repository in get_list(config, "repos"):
        version = _find_version(manifests, get_text(repository, "rev"))
        for hook in map(get_table, get_list(repository, "hooks")):
            hook_id = get_text(hook, "id")
            stages = get_strings(hook.get("stages", config.get("default_stages")))
            if stages and not _normalize_stages(stages) & requested_stages:
                continue
            if requested_ids and hook_id not in requested_ids:
                continue
            if hook_id in parent.env.get("SKIP", "").split(","):
                continue
            requirements = get_strings(hook.get("additional_dependencies"))
            globs: tuple[str, ...]
            if get_text(repository, "repo") == "local":
                entry, default_arguments, globs = get_text(hook, "entry"), "", ("*",)
            elif hook_id in _KNOWN_HOOKS and version:
                entry, default_arguments, globs = _KNOWN_HOOKS[hook_id]
                requirements.insert(0, f"{entry.split()[0]}=={version}")
            else:
                continue
            file_list_command = _build_file_list_command(config, hook, globs)
            if file_list_command is not None:
                arguments = shlex.join(get_strings(hook["args"])) if "args" in hook else default_arguments
                context = replace(
                    parent, requirements=tuple(requirements), file_list_command=file_list_command
                )
                yield from parse_script(f"{entry} {arguments}", context)


def _normalize_stages(names: list[str]) -> set[str]:
    return {name.removeprefix("pre-") for name in names}  # `commit` is the old name of `pre-commit`.


def _find_version(manifests: ProjectManifests, revision: str) -> str | None:
    """Return the version that `revision` names, directly or in the comment of `autoupdate --freeze`."""
    if not revision:
        return None
    comment = re.search(
        rf"{re.escape(revision)}\W*# *(?:frozen: *)?(\S+)", manifests.read_text(CONFIG_FILE_NAME)
    )
    candidates = (
        re.fullmatch(r"v?(\d+\.\d[\w.]*)", text) for text in (revision, comment[1] if comment else "")
    )
    return next((match[1] for match in candidates if match), None)


def _build_file_list_command(
    config: dict[str, Any], hook: dict[str, Any], globs: tuple[str, ...]
) -> str | None:
    """Return "" if the hook takes no file names, and None if its filters have no equivalent for grep."""
    if get_text(hook, "pass_filenames").lower() == "false":
        return ""
    if file_types := get_strings(hook.get("types_or")) or get_strings(hook.get("types")):
        globs = tuple(_GLOBS_BY_FILE_TYPE[name] for name in file_types if name in _GLOBS_BY_FILE_TYPE)
    filters = []
    for level in (config, hook):
        for key, flags in (("files", "-E"), ("exclude", "-vE")):
            if pattern := get_text(level, key):
                if (extended_pattern := _convert_to_extended_regex(pattern)) is None:
                    return None
                filters.append(f"grep {flags} -e {shlex.quote(extended_pattern)}")
    if not globs:
        return None
    if not filters:
        return f"git grep --untracked -Ilz '' -- {shlex.join(globs)}"
    listing = f"git -c core.quotePath=false grep --untracked -Il '' -- {shlex.join(globs)}"
    return " | ".join([listing, *filters, r"tr '\n' '\0'"])


def _convert_to_extended_regex(pattern: str) -> str | None:
    pattern = pattern.strip()
    if pattern.startswith("(?x)"):
        pattern = re.sub(r"\s+|#.*", "", pattern.removeprefix("(?x)"))
    pattern = pattern.replace("(?:", "(").replace(r"\d", "[0-9]").replace(r"\/", "/").replace(r"\-", "-")
    pattern = re.sub(r"([*+])\?", r"\1", pattern)
    return None if re.search(r"\(\?|\\[A-Za-z]|\n", pattern) else pattern
