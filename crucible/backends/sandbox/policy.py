"""Decide which files a station, a check or setup can read and write."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from crucible.analysis.toolchains.environment import (
    build_import_hook_line,
    find_checkout_virtualenv,
    find_editable_installs,
)
from crucible.backends.repository_trust import EXECUTABLE_CONFIG_PATHS
from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.sandbox import checkout_paths, config_files, package_caches, sockets, temp_paths
from crucible.backends.sandbox import toolchain_paths as toolchains
from crucible.backends.sandbox.access_rules import (
    OverlayMethod,
    PolicyBuilder,
    SandboxPolicy,
    ensure_directory,
)
from crucible.backends.sandbox.cache_catalog import list_used_names
from crucible.backends.sandbox.package_caches import ProcessKind
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.backends.sandbox.station_git import StationGitDirectory
from crucible.backends.settings import BackendSettings
from crucible.config.layers import CONFIG_FILE_NAME
from crucible.config.paths import (
    expand_home,
    find_git_directories,
    get_user_config_dir,
    get_user_data_dir,
    get_worktrees_root,
)
from crucible.utils.files import read_text_or_empty
from crucible.utils.frozen import frozen_dataclass

# These can move credentials out of the home directory.
_PRIVATE_PATH_VARIABLES = (
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME"),
    *("COPILOT_HOME", "GEMINI_CLI_HOME", "GNUPGHOME", "DOCKER_CONFIG", "GH_CONFIG_DIR", "CLOUDSDK_CONFIG"),
    *("AZURE_CONFIG_DIR", "KUBECONFIG", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"),
)
# In Crucible's user directories: config files, with their backups and temporary copies, and session sockets.
_PRIVATE_NAME_PREFIXES = (CONFIG_FILE_NAME, "tmp", "servers", "workers", "worktrees")
_GIT_ENTRY_NAMES = (".git", ".gitignore", ".gitattributes", ".gitmodules")
# Without a private /tmp: the process's TMPDIR, and what macOS's tools and the CLIs create regardless of it.
_TEMP_ENTRY_GLOBS = ("tmp.*", "xcrun_db*", "TemporaryItems", "sh-thd*", "zsh*", "claude*", "codex*")


@frozen_dataclass
class ProcessNeeds:
    """What one process needs, in addition to its `ExecutionEnvironment`."""

    kind: ProcessKind
    can_write: bool = True  # Applies to its working directory.
    has_network: bool = True
    command_words: Sequence[str] = ()  # The programs that these name are readable.
    readable_paths: Sequence[Path] = ()
    state_directories: Sequence[StateDirectory] = ()
    station_git: StationGitDirectory | None = None


def build_sandbox_policy(
    environment: ExecutionEnvironment,
    settings: BackendSettings,
    needs: ProcessNeeds,
    *,
    can_mount: bool = False,
    find_overlay_method: Callable[[Path], OverlayMethod | None] = lambda _: None,
) -> SandboxPolicy:
    """Build the policy for a process. Paths without a rule are read-only. Blocks on files and git."""
    builder = PolicyBuilder(can_mount=can_mount)
    directory, checkout = Path(environment.directory), Path(environment.checkout)
    programs = list(toolchains.list_programs(needs.command_words))
    toolchain_paths = toolchains.list_toolchain_paths()
    _add_temp_rules(builder, environment, [*toolchain_paths, *programs])
    _hide_user_paths(builder, checkout, needs)
    _hide_checkout_paths(builder, environment, settings, needs)
    toolchain_paths += toolchains.list_installation_paths(programs, [Path.home(), checkout])
    _expose_toolchains(builder, environment, toolchain_paths)
    config_files.expose_package_config(builder, has_credentials=needs.kind == "setup")
    used_names = list_used_names(directory, needs.command_words)
    if can_mount:
        package_caches.mount_package_caches(builder, environment, needs.kind, used_names, find_overlay_method)
    else:
        package_caches.redirect_package_caches(builder, environment, needs.kind, used_names)
    builder.set_access("read", needs.readable_paths)
    for state_directory in needs.state_directories:
        state_directory.add_rules(builder, checkout)
    _add_git_rules(builder, environment, needs)
    readable_paths = [checkout / expand_home(path) for path in settings.sandbox.readable]
    writable_paths = [checkout / expand_home(path) for path in settings.sandbox.writable]
    builder.set_access("read", readable_paths)
    builder.set_access("write", [*writable_paths, *environment.writable])
    hidden_paths = (checkout / expand_home(path) for path in settings.sandbox.hidden)
    builder.set_access("hidden", filter(os.path.exists, hidden_paths))
    _add_project_rules(builder, environment, needs)
    for path, masked_text in environment.masked_files.items():
        config_files.mask_file(builder, checkout / path, masked_text)
    if can_mount and directory != checkout:
        _redirect_editable_installs(builder, environment, programs)
    config_files.add_login_profile(builder)
    allowed_sockets = [path.resolve() for path in (*readable_paths, *writable_paths) if path.is_socket()]
    own_paths = [*allowed_sockets, *([directory] if directory != checkout else [])]
    sockets.hide_visible_sockets(
        builder,
        own_paths,
        temp_paths.list_temp_directories(),
        allows_databases=not environment.is_cache_warmup,
    )
    return builder.build_policy(has_network=needs.has_network)


def _add_temp_rules(
    builder: PolicyBuilder, environment: ExecutionEnvironment, tool_paths: list[Path]
) -> None:
    """Hide the host's temporary files, except for the projects, toolchains and caches among them."""
    temp_directories, checkout = temp_paths.list_temp_directories(), Path(environment.checkout)
    inherited_directories = temp_paths.list_inherited_directories(temp_directories)
    required_paths = [checkout, Path(environment.directory), *find_git_directories(checkout)]
    required_paths += [*inherited_directories, *tool_paths]
    if checkout.parent in temp_directories:
        required_paths += temp_paths.list_projects(checkout.parent)
    entries = temp_paths.find_top_level_entries(required_paths, temp_directories, builder.resolver)
    builder.set_access("read", entries)
    builder.set_access("temporary", temp_directories)
    builder.volatile_globs |= dict.fromkeys(temp_directories, _TEMP_ENTRY_GLOBS)


def _hide_user_paths(builder: PolicyBuilder, checkout: Path, needs: ProcessNeeds) -> None:
    home = Path.home()
    if builder.can_mount:
        sockets.hide_runtime_directories(builder)
    if home != home.parent:
        # A write by setup must fail, because a check would not find what it discarded.
        is_read_only = needs.kind == "setup" and home.resolve() not in temp_paths.list_temp_directories()
        builder.set_access("hidden" if is_read_only else "ephemeral", [home])
    if home.resolve() == checkout:  # The checkout's own rule replaces the one above.
        builder.set_access("hidden", (path for path in home.glob(".*") if path.name not in _GIT_ENTRY_NAMES))
    for path in toolchains.find_absolute_paths(os.environ.get(name, "") for name in _PRIVATE_PATH_VARIABLES):
        if builder.is_visible(path.resolve()) and not home.is_relative_to(path):
            builder.set_access("ephemeral" if path.is_dir() else "hidden", [path])


def _hide_checkout_paths(
    builder: PolicyBuilder, environment: ExecutionEnvironment, settings: BackendSettings, needs: ProcessNeeds
) -> None:
    directory, checkout = Path(environment.directory), Path(environment.checkout)
    builder.set_access("read", [checkout])
    for project in checkout_paths.list_path_dependencies(checkout):
        builder.set_access("read", [project])
        builder.set_access("hidden", checkout_paths.list_ignored_paths(project, (), only_credentials=True))
    allowed_paths = [
        checkout / expand_home(path) for path in (*settings.sandbox.readable, *environment.readable)
    ]
    allowed_paths = [path for path in allowed_paths if path.is_relative_to(checkout)]
    is_in_place = directory == checkout  # It must be able to write its build output.
    copy_patterns = settings.copy_patterns if needs.can_write else ()
    paths = checkout_paths.list_ignored_paths(checkout, copy_patterns, only_credentials=is_in_place)
    if copy_patterns != settings.copy_patterns:  # Plan mode runs no tests, so its model needs no secret.
        paths += checkout_paths.list_ignored_paths(directory, (), only_credentials=True)
    builder.set_access("hidden", (path for path in paths if not any(map(path.is_relative_to, allowed_paths))))


def _expose_toolchains(builder: PolicyBuilder, environment: ExecutionEnvironment, paths: list[Path]) -> None:
    checkout = Path(environment.checkout)
    # These stay read-only in place too, because their files are hard links to the user's caches.
    installations = [find_checkout_virtualenv(checkout), checkout / "node_modules/.pnpm"]
    installations += (checkout / "node_modules" for _ in checkout.glob("bun.lock*"))
    builder.set_access("read", filter(os.path.exists, filter(None, installations)))
    hidden_roots = (Path.home().resolve(), *temp_paths.list_temp_directories())
    private_names = {*map(str, (root, *root.parents)) for root in hidden_roots}
    for path in filter(os.path.exists, dict.fromkeys(paths)):
        is_own_path = f"{path}/".startswith(f"{environment.directory}/")
        if not is_own_path and str(builder.resolver.resolve_path(path)) not in private_names:
            builder.set_access("read", [path])


def _redirect_editable_installs(
    builder: PolicyBuilder, environment: ExecutionEnvironment, programs: Sequence[Path]
) -> None:
    """Load the import hook from a `.pth` file too, because a command can replace or ignore PYTHONPATH."""
    directory, checkout = Path(environment.directory), Path(environment.checkout)
    program_directories = [*map(Path, os.get_exec_path(environment.env)), *(path.parent for path in programs)]
    for path in find_editable_installs(checkout, program_directories):
        text = f"{read_text_or_empty(path)}\n{build_import_hook_line(checkout, directory)}\n"
        config_files.mask_file(builder, path, text)


def _add_git_rules(builder: PolicyBuilder, environment: ExecutionEnvironment, needs: ProcessNeeds) -> None:
    directory = Path(environment.directory)
    checkout_git_directories = find_git_directories(Path(environment.checkout))
    builder.set_access("read", [*environment.protected, *checkout_git_directories])
    git_directories = [] if environment.owns_git_directory else find_git_directories(directory)
    builder.set_access("read", git_directories)
    config_files.expose_git_config(builder, checkout_git_directories[-1:])
    if environment.owns_git_directory:
        builder.set_access("write" if needs.can_write else "read", [directory / ".git"])
    elif station_git := needs.station_git:
        builder.replace_path("write", station_git.mount_point, station_git.path)
        builder.set_access("read", [station_git.mount_point / "modules"])
    elif git_directories:  # The LFS clean filter writes files even for `git status`.
        lfs_directory = git_directories[-1] / "lfs"
        if builder.can_mount:
            builder.set_access("ephemeral", [lfs_directory])
        elif lfs_directory.is_dir():
            builder.set_access("write", [lfs_directory / "tmp"])


def _add_project_rules(
    builder: PolicyBuilder, environment: ExecutionEnvironment, needs: ProcessNeeds
) -> None:
    """Add the rules that no setting overrides."""
    directory, checkout = Path(environment.directory), Path(environment.checkout)
    for root in map(ensure_directory, (get_user_config_dir(), get_user_data_dir())):
        builder.set_access("hidden", [root, root / CONFIG_FILE_NAME])
        builder.set_access(
            "read", (entry for entry in root.glob("*") if not entry.name.startswith(_PRIVATE_NAME_PREFIXES))
        )
    if directory.is_relative_to(worktrees_root := get_worktrees_root()):  # Only this project's worktrees.
        name = directory.relative_to(worktrees_root).parts[0].removesuffix(".checks")
        builder.set_access("read", [worktrees_root / name, worktrees_root / f"{name}.checks"])
    git_directories = find_git_directories(checkout)
    builder.set_access("read", [*git_directories, *([checkout] if builder.is_visible(checkout) else [])])
    builder.set_access("hidden", [*environment.hidden, *(path / "crucible" for path in git_directories[-1:])])
    builder.keep_symlinks(environment.symlinks)
    builder.set_access("read", environment.readable)
    builder.set_access("write" if needs.can_write else "read", [directory])
    if directory == checkout:
        config_paths = (checkout / name for name in EXECUTABLE_CONFIG_PATHS)
        builder.set_access("read", [path for path in config_paths if builder.is_visible(path.resolve())])
