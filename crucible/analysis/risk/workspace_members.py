"""Reads which directories are members of a lock file's workspace."""

import posixpath
from pathlib import PurePosixPath

from crucible.analysis.documents import get_list, get_strings, get_table, parse_json, parse_toml, parse_yaml
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.globs import expand_braces

_MAX_BRACE_EXPANSIONS = 100


@frozen_dataclass
class MemberPatterns:
    """Globs that are relative to the lock file's directory."""

    included: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()

    def matches_directory(self, directory: str) -> bool:
        """A wildcard selects no hidden directory and no installed package."""
        path = PurePosixPath(directory)
        if any(part.startswith(".") or part == "node_modules" for part in path.parts):
            return directory in self.included
        ancestors = (path, *path.parents[:-1])
        is_excluded = any(ancestor.full_match(glob) for glob in self.excluded for ancestor in ancestors)
        return bool(path.parts) and not is_excluded and any(map(path.full_match, self.included))


def read_member_patterns(name: str, root_manifest: str, pnpm_workspace: str) -> MemberPatterns:
    """`name` is that of the lock file. The other arguments are the content of files next to it."""
    if name in ("uv.lock", "Cargo.lock"):
        keys = ("tool", "uv", "workspace") if name == "uv.lock" else ("workspace",)
        table = get_table(parse_toml(root_manifest), *keys)
        return MemberPatterns(_normalize_globs(table.get("members")), _normalize_globs(table.get("exclude")))
    if name == "pnpm-lock.yaml":
        entries = parse_yaml(pnpm_workspace).get("packages")
    elif name in ("package-lock.json", "npm-shrinkwrap.json", "yarn.lock"):
        root = parse_json(root_manifest)
        entries = get_list(root, "workspaces") or get_list(root, "workspaces", "packages")
    else:
        entries = []
    globs = get_strings(entries)
    return MemberPatterns(
        _normalize_globs([glob for glob in globs if not glob.startswith("!")]),
        _normalize_globs([glob[1:] for glob in globs if glob.startswith("!")]),
    )


def _normalize_globs(value: object) -> tuple[str, ...]:
    globs = (*expand_braces(glob, _MAX_BRACE_EXPANSIONS) for glob in get_strings(value))
    normalized = [*map(posixpath.normpath, globs)]
    # `a/**` also matches `a` itself.
    return tuple(dict.fromkeys([*normalized, *(glob.removesuffix("/**") for glob in normalized)]))
