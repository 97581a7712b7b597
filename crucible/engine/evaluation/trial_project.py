"""The disposable project in which one route replays one commit, with no access to later history."""

from dataclasses import replace
from pathlib import Path

from crucible.analysis.toolchains.environment import find_checkout_virtualenv
from crucible.analysis.toolchains.virtualenv_mirror import mirror_virtualenv
from crucible.config.project import Project
from crucible.config.schema import Config, Delivery
from crucible.engine.active_config import ActiveConfig, resolve_effective_config
from crucible.engine.resources import ProjectResources
from crucible.errors import UsageError
from crucible.execution.cache_cleanup import iterate_cache_entries
from crucible.execution.check_environments import get_environments_directory
from crucible.execution.copy_untracked import copy_untracked
from crucible.execution.local_submodules import list_local_submodules
from crucible.git.command import Git
from crucible.git.repository import Repository
from crucible.utils.files import remove_path

BASELINE_ROUTE = "baseline"
_HISTORY_DEPTH = 100


class _FixedConfig(ActiveConfig):
    """Ignores the config files of the commit that is checked out."""

    def __init__(self, project: Project, config: Config) -> None:
        super().__init__(project)
        self._fixed_config = config

    def resolve(self) -> Config:
        return self._fixed_config

    async def reload(self, *, require_trust: bool = True) -> None:
        return


def build_route_config(config: Config, route: str) -> Config:
    """Return `config`, or for the baseline, one whose route is a single writer with no check or repair."""
    if route != BASELINE_ROUTE:
        return config
    stations = (name for stage in config.routes["standard"] for name in stage)
    writers = (name for name in stations if config.stations[name].is_code_writer)
    if (name := next((name for name in writers if not config.stations[name].disabled), None)) is None:
        raise UsageError("The route standard has no station that edits files, so there is no baseline.")
    writer = config.stations[name].model_copy(update={"requires": (), "escalation": (), "when": "always"})
    return config.model_copy(
        update={
            "stations": {name: writer},
            "routes": {BASELINE_ROUTE: ((name,),)},
            "checks": {},
            "limits": config.limits.model_copy(update={"rounds": 0}),
        }
    )


def list_route_stations(config: Config, route: str) -> list[str]:
    """Return the stations that a task on `route` can run. A large change leaves `quick` for `standard`."""
    stages = (*config.routes[route], *(config.routes["standard"] if route == "quick" else ()))
    names = [*stage for stage in stages]
    for name in names:  # The loop also visits the names that it appends.
        names += [required for required in config.stations[name].requires if required not in names]
    return [name for name in dict.fromkeys(names) if not config.stations[name].disabled]


def build_trial_project(source: ProjectResources, directory: Path) -> Project:
    """Return the operator's project, moved to `directory`, with every copy of its history hidden."""
    project, repository = source.project, source.repository
    fields = repository.git.read_fields("worktree", "list", "--porcelain", "-z")
    worktrees = [field.removeprefix("worktree ") for field in fields if field.startswith("worktree ")]
    hidden_paths = map(str, [project.root, repository.common_dir, project.data_dir, *worktrees])
    config, root = project.config, directory / project.root.name
    readable_paths = map(str, filter(None, [find_checkout_virtualenv(project.root)]))
    sandbox_paths = {
        "hidden": (*config.sandbox.hidden, *hidden_paths),
        "readable": (*config.sandbox.readable, *readable_paths),
    }
    overrides = {
        "sandbox": config.sandbox.model_copy(update=sandbox_paths),
        "options": config.options.model_copy(update={"worktree": True, "data_directory": None}),
        "delivery": Delivery.model_validate({"mode": "merge"}),
        "docs": config.docs.model_copy(update={"vault": None}),
    }
    return replace(project, root=root, cwd=root, layers=(), config=config.model_copy(update=overrides))


def open_trial_resources(project: Project, route: str) -> ProjectResources:
    """Unless they are configured, the checks and the setup are detected from the trial's own checkout."""
    config = build_route_config(resolve_effective_config(project), route)
    project = replace(project, config=project.config.model_copy(update={"routes": config.routes}))
    resources = ProjectResources(project)
    resources.active_config = _FixedConfig(project, config)
    return resources


def create_trial_repository(source: ProjectResources, project: Project, parent: str) -> None:
    """Create a repository with no remote, whose objects are only those that `parent` reaches."""
    checkout, staging_root = source.project.root, project.root.with_name(f"{project.root.name}.partial")
    remove_path(staging_root)
    _clone_commit(source.repository, parent, staging_root)
    for submodule in list_local_submodules(source.repository, parent):
        _clone_commit(submodule.clone, submodule.commit, staging_root / submodule.path)
    copied_paths = copy_untracked(checkout, staging_root, project.config.workspace.copy_files)
    if (virtualenv := find_checkout_virtualenv(checkout)) and not (staging_root / ".venv").exists():
        new_paths = {checkout: project.root, virtualenv: project.root / ".venv"}
        mirror_virtualenv(virtualenv, staging_root / ".venv", new_paths)
    (staging_root / ".git" / "info").mkdir(exist_ok=True)
    excluded_paths = "".join(f"/{path}\n" for path in (".venv", *copied_paths))
    (staging_root / ".git" / "info" / "exclude").write_text(excluded_paths, errors="surrogateescape")
    staging_root.rename(project.root)


def _clone_commit(source: Repository, commit: str, root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    git = Git(root, {"GIT_LFS_SKIP_SMUDGE": "1"})
    object_format = source.git("rev-parse", "--show-object-format")
    git("init", "--quiet", "--template=", "--initial-branch=main", f"--object-format={object_format}")
    fetch_options = ("--quiet", "--no-tags", "--no-write-fetch-head", f"--depth={_HISTORY_DEPTH}")
    git("-c", "protocol.version=2", "fetch", *fetch_options, str(source.checkout), commit)
    git("reset", "--quiet", "--hard", commit)
    if (source.common_dir / "lfs" / "objects").is_dir():  # The task's checkout reports a missing object.
        git.try_read("lfs", "fetch", source.common_dir.as_uri(), commit)


def import_tree(destination: Repository, source: Repository, parent: str, tree: str) -> None:
    """Copy the objects of `tree` that commit `parent` lacks. No ref is created."""
    commit = source.create_internal_commit(tree, [parent])
    pack = source.git.read_bytes(
        "pack-objects", "--revs", "--stdout", stdin=f"{commit}\n^{parent}\n".encode()
    )
    destination.git("unpack-objects", "-q", stdin=pack)


def delete_trial_project(project: Project) -> None:
    """Delete the repository last, so that the next run finds what an interrupted deletion left."""
    if project.root.exists():
        repository = Repository(project.root, project.data_dir)
        for entry in iterate_cache_entries(repository, project.worktrees_dir):
            entry.delete_files()
        remove_path(get_environments_directory(project.worktrees_dir))
        remove_path(project.worktrees_dir)
    remove_path(project.root.parent)
