"""Builds the environment variables that make stations and checks use a worktree's code and tools."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from crucible.utils.files import read_text_or_empty

TOOLS_DIRECTORY = ".crucible-tools"  # Setup installs a missing or pinned package manager here.
HOOK_FILE_NAME = "crucible-imports.pth"

# Contains the `sitecustomize` module that redirects editable installs to the worktree.
_SITECUSTOMIZE_DIRECTORY = Path(__file__).with_name("pythonpath")
_VERSION_DIRECTORIES = ("versions", "installs/python")  # Next to the `shims` of pyenv, asdf and mise.


def build_worktree_env(checkout: Path, directory: Path, cwd: str = ".") -> dict[str, str]:
    """Return overrides for the inherited environment. For an in-place task, `directory` is `checkout`.

    `cwd` is the process's working directory, relative to `directory`. The tools nearest to it come first.
    """
    virtualenv = directory / cwd / ".venv"
    bin_directories = []
    for ancestor in (Path(cwd), *Path(cwd).parents):
        names = (".venv/bin", "node_modules/.bin", f"{TOOLS_DIRECTORY}/bin")
        bin_directories += [directory / ancestor / name for name in names]
        if checkout_virtualenv := find_checkout_virtualenv(checkout / ancestor):
            bin_directories.append(checkout_virtualenv / "bin")
    bin_directories += _map_to_worktree(_read_search_path("PATH"), checkout, directory)
    import_directories = [_SITECUSTOMIZE_DIRECTORY, *_find_source_roots(directory / cwd)]
    env = {
        "PATH": _join_search_path([*bin_directories, *_read_search_path("PATH", os.defpath)]),
        "PYTHONPATH": _join_search_path([*import_directories, *_read_search_path("PYTHONPATH")]),
        "CRUCIBLE_IMPORTS_FROM": str(checkout),
        "CRUCIBLE_IMPORTS_TO": str(directory),
        # Python validates bytecode by size and mtime in seconds, and a file can change within one second.
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    if directory != checkout:  # The inherited values would direct installs and builds to the checkout.
        output_directories = {
            "VIRTUAL_ENV": virtualenv,
            "UV_PROJECT_ENVIRONMENT": virtualenv,
            "CARGO_TARGET_DIR": directory / "target",
        }
        env |= {name: str(path) for name, path in output_directories.items() if name in os.environ}
    return env


def find_checkout_virtualenv(checkout: Path) -> Path | None:
    """Return the operator's virtualenv for the project: one inside `checkout`, otherwise the active one."""
    active = [Path(path)] if (path := os.environ.get("VIRTUAL_ENV")) else []
    conventional = [checkout / name for name in (".venv", "venv", "env", ".env")]
    candidates = [*(venv for venv in active if venv.is_relative_to(checkout)), *conventional, *active]
    return next((venv for venv in candidates if (venv / "pyvenv.cfg").is_file()), None)


def find_editable_installs(checkout: Path, program_directories: Iterable[Path]) -> list[Path]:
    """Return one `.pth` file that imports from `checkout` for each Python in `program_directories`."""
    prefixes = []
    for directory in dict.fromkeys(map(str, [*program_directories, Path.home() / ".local/bin"])):
        parent, _, name = directory.rpartition("/")
        if name == "bin":
            prefixes.append(parent)
        elif name == "shims":
            prefixes += [*_list_entries(f"{parent}/{versions}") for versions in _VERSION_DIRECTORIES]
    site_directories = (
        f"{library}/{name}"
        for prefix in prefixes
        for library in _list_entries(f"{prefix}/lib", ("python", "pypy"))
        for name in ("site-packages", "dist-packages")
    )
    pth_files = []
    for site_directory in site_directories:
        with suppress(OSError):
            pth_files.append(_find_pth_file(site_directory, checkout, os.stat(site_directory).st_mtime_ns))  # noqa: PTH116
    return list(filter(None, pth_files))


def build_import_hook_line(checkout: Path, directory: Path) -> str:
    """Return a `.pth` line that loads `sitecustomize` without PYTHONPATH, as `python -I` requires."""
    variables = {"CRUCIBLE_IMPORTS_FROM": str(checkout), "CRUCIBLE_IMPORTS_TO": str(directory)}
    hook = ascii(str(_SITECUSTOMIZE_DIRECTORY))
    statements = [f"os.environ.setdefault({name!a}, {value!a})" for name, value in variables.items()]
    return "; ".join(["import os, sys", *statements, f"{hook} in sys.path or sys.path.insert(0, {hook})"])


def install_import_hook(checkout: Path, directory: Path, cwd: str) -> None:
    """Make the virtualenvs that setup created in `directory` load `sitecustomize` without PYTHONPATH."""
    for ancestor in (Path(cwd), *Path(cwd).parents):
        for site_directory in (directory / ancestor / ".venv/lib").glob("py*/site-packages"):
            if site_directory.resolve().is_relative_to(directory.resolve()):  # A change can add a symlink.
                with suppress(OSError), (site_directory / HOOK_FILE_NAME).open("x") as file:
                    file.write(f"{build_import_hook_line(checkout, directory)}\n")


def is_trusted_by_mise(checkout: Path) -> bool:
    """Return whether the operator has run `mise trust` in `checkout`, which mise records as a symlink."""
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    links = Path(os.environ.get("MISE_STATE_DIR") or state_home / "mise").glob("trusted-configs/*")
    return any(link.is_symlink() and link.readlink() == checkout for link in links)


def _list_entries(directory: str, name_prefix: str | tuple[str, ...] = "") -> list[str]:
    """This runs before every process, and `Path.glob` takes several times as long."""
    with suppress(OSError):
        return [f"{directory}/{name}" for name in os.listdir(directory) if name.startswith(name_prefix)]  # noqa: PTH208
    return []


@lru_cache(maxsize=256)
def _find_pth_file(site_directory: str, checkout: Path, mtime_ns: int) -> Path | None:
    """`mtime_ns` is a cache key."""
    pth_files = (Path(path) for path in _list_entries(site_directory) if path.endswith(".pth"))
    return next((file for file in pth_files if _imports_from_checkout(file, checkout)), None)


def _imports_from_checkout(pth_file: Path, checkout: Path) -> bool:
    """Return whether `pth_file` has a path in `checkout`, or imports an adjacent module that names one."""
    for line in read_text_or_empty(pth_file).splitlines():
        if match := re.match(r"import (\w*editable\w*)", line):
            if str(checkout) in read_text_or_empty(pth_file.with_name(f"{match[1]}.py")):
                return True
        elif (
            line.startswith("/")
            and "\0" not in line
            and Path(line.rstrip()).resolve().is_relative_to(checkout)
        ):
            return True
    return False


def _find_source_roots(directory: Path) -> list[Path]:
    """Return `src` if the project has a src layout, so that it takes precedence over an installed copy."""
    source = directory / "src"
    is_python = any((directory / name).exists() for name in ("pyproject.toml", "setup.py", "setup.cfg"))
    return [source] if is_python and source.is_dir() and not (source / "__init__.py").exists() else []


def _read_search_path(variable: str, default: str = "") -> list[Path]:
    return [Path(entry) for entry in os.environ.get(variable, default).split(os.pathsep) if entry]


def _map_to_worktree(paths: Iterable[Path], checkout: Path, directory: Path) -> Iterator[Path]:
    """Yield the equivalent under `directory` of each of `paths` that is inside `checkout`."""
    for path in paths:
        if path.is_relative_to(checkout):
            yield directory / path.relative_to(checkout)


def _join_search_path(paths: Iterable[Path]) -> str:
    return os.pathsep.join(dict.fromkeys(map(str, paths)))
