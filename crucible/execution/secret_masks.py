"""Keeps the secrets in copied files from stations, because a model receives whatever its station prints.

Setup, checks and `run` tasks have the real files, and their output is redacted.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from crucible.analysis.secret_placeholders import build_placeholders, replace_secrets
from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.sandbox.variables import select_inherited_variables
from crucible.backends.settings import BackendSettings
from crucible.execution.check_environments import get_environments_directory
from crucible.execution.copied_files import CopiedFileScan, iterate_files, register_copied_secrets
from crucible.execution.secret_scan import SecretOccurrences, find_occurrences
from crucible.git.private_index import is_under
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.globs import filter_matching_paths
from crucible.utils.substrings import SubstringIndex

# An agent CLI needs these to reach its model.
_AGENT_VARIABLE_GLOBS = (
    *("ANTHROPIC_*", "CLAUDE_*", "OPENAI_*", "CODEX_*", "GEMINI_*", "GOOGLE_*", "COPILOT_*", "OPENCODE_*"),
    *("AWS_*", "AZURE_*", "*_PROXY", "*_proxy"),
)
# Each masked file in the checkout costs a mount, so a copied directory with more of them is hidden instead.
_MAX_MOUNT_COUNT = 50
_MAX_IN_PLACE_MOUNT_COUNT = 2000  # The station has no other copy. Bubblewrap accepts 9,000 arguments.
_MAX_MOUNTED_BYTES = 2**20  # Beside a worktree's masked copy, a larger one is not worth creating again.


@frozen_dataclass
class MaskPlan:
    placeholders: dict[str, str]  # By secret value.
    masked_files: dict[str, frozenset[str]]  # The values to replace, by path.
    withheld_files: dict[str, str]  # The reason for each path.

    def build_text(self, directory: Path, path: str) -> str:
        """Return what a station sees instead of the file at `path`."""
        if reason := self.withheld_files.get(path):
            return (
                f"Crucible withholds {path} from stations, because it {reason}. "
                "To allow it, add it to `workspace.unmasked`.\n"
            )
        placeholders = {value: self.placeholders[value] for value in self.masked_files[path]}
        return replace_secrets(os.fsdecode((directory / path).read_bytes()), placeholders)


def build_mask_plan(scan: CopiedFileScan, unmasked_patterns: Sequence[str]) -> MaskPlan:
    placeholders = build_placeholders(scan.secrets, unmasked_patterns)
    masked_files, withheld_files = {}, dict(scan.unsearchable_files)
    for path, occurrences in scan.occurrences.items():
        if values := frozenset(filter(placeholders.__contains__, occurrences.values)):
            if occurrences.problem:
                withheld_files.setdefault(path, occurrences.problem)
            elif path not in withheld_files:
                masked_files[path] = values
    for path in filter_matching_paths(unmasked_patterns, [*masked_files, *withheld_files]):
        masked_files.pop(path, None)
        withheld_files.pop(path, None)
    return MaskPlan(placeholders, masked_files, withheld_files)


def mask_worktree_files(
    checkout: Path, directory: Path, roots: Iterable[str], settings: BackendSettings
) -> None:
    """Replace the secrets in the copied files, and in those under `roots` that setup created."""
    scan = register_copied_secrets(checkout, settings.copy_patterns)
    occurrences = scan.occurrences | dict(_search_setup_output(checkout, directory, roots, scan))
    plan = build_mask_plan(replace(scan, occurrences=occurrences), settings.unmasked_secrets)
    for path in (*plan.masked_files, *plan.withheld_files):
        if (file := directory / path).is_file() and file.resolve() == directory.resolve() / path:
            mode, text = file.stat().st_mode, plan.build_text(directory, path)
            file.unlink()  # It may be read-only.
            file.write_bytes(os.fsencode(text))
            file.chmod(mode)


def mask_station_environment(
    environment: ExecutionEnvironment, worktrees_directory: Path, settings: BackendSettings
) -> ExecutionEnvironment:
    """Mask the checkout's own files, and hide the project's other directories, which have real copies."""
    checkout = Path(environment.checkout)
    scan = register_copied_secrets(checkout, settings.copy_patterns)
    plan = build_mask_plan(scan, settings.unmasked_secrets)
    if not (plan.placeholders or plan.withheld_files):
        return environment
    paths = [*plan.masked_files, *plan.withheld_files]
    is_in_place = environment.directory == environment.checkout
    max_count = _MAX_IN_PLACE_MOUNT_COUNT if is_in_place else _MAX_MOUNT_COUNT
    counts = Counter(str(parent) for path in paths for parent in Path(path).parents)
    hidden_paths = {root for root in scan.roots if counts[root] > max_count}
    paths = [path for path in paths if not is_under(path, hidden_paths)]
    if not is_in_place:
        hidden_paths |= {path for path in paths if (checkout / path).stat().st_size > _MAX_MOUNTED_BYTES}
    checks_directory = get_environments_directory(worktrees_directory)
    hidden = (worktrees_directory, checks_directory, *(checkout / path for path in sorted(hidden_paths)))
    # A path such as `../library` resolves through these links, also in setup's output.
    check_roots = list(checks_directory.glob("[0-9]*/files"))
    parents = (worktrees_directory, *check_roots, *(root / checkout.parent.name for root in check_roots))
    siblings = {*parent.glob("*") for parent in parents}
    return replace(
        environment,
        env=_mask_variables(plan.placeholders, settings) | environment.env,
        masked_files={path: plan.build_text(checkout, path) for path in paths if path not in hidden_paths},
        hidden=(*environment.hidden, *map(str, hidden)),
        symlinks=tuple(str(path) for path in sorted(siblings) if path.is_symlink()),
    )


def _search_setup_output(
    checkout: Path, directory: Path, roots: Iterable[str], scan: CopiedFileScan
) -> Iterator[tuple[str, SecretOccurrences]]:
    if not scan.secrets:
        return
    index, copied_roots = SubstringIndex(os.fsencode(secret.value) for secret in scan.secrets), {*scan.roots}
    roots = list(roots)
    generated_paths = [*_list_generated_paths(directory, root) for root in roots]
    for file in (
        *iterate_files(directory, roots, skips_dependencies=True),
        *iterate_files(directory, generated_paths),
    ):
        with suppress(OSError):
            is_copy = is_under(file.path, copied_roots) and _has_same_mtime(checkout, directory, file.path)
            if not is_copy and (occurrences := find_occurrences(directory / file.path, index)):
                yield file.path, occurrences


def _list_generated_paths(directory: Path, root: str) -> list[str]:
    """List what setup generates among the packages in `root`. A tool such as Prisma can inline a variable."""
    globs = (
        (".*", ".pnpm/*/node_modules/.prisma") if Path(root).name == "node_modules" else ("bin/*activate*",)
    )
    paths = [*(directory / root).glob(glob) for glob in globs]
    return [
        str(path.relative_to(directory))
        for path in paths
        if path.name not in (".pnpm", ".bun", ".bin", ".store")
    ]


def _has_same_mtime(checkout: Path, directory: Path, path: str) -> bool:
    original = checkout / path
    return original.exists() and original.stat().st_mtime_ns == (directory / path).stat().st_mtime_ns


def _mask_variables(placeholders: Mapping[str, str], settings: BackendSettings) -> dict[str, str]:
    """Mask the secrets that a tool such as direnv has exported, unless `sandbox.env` names them."""
    return {
        name: placeholders[value]
        for name, value in select_inherited_variables(settings).items()
        if value in placeholders
        and not any(fnmatchcase(name, glob) for glob in (*settings.sandbox.env, *_AGENT_VARIABLE_GLOBS))
    }
