"""Find the toolchains that must stay readable although the home directory is hidden."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path

from crucible.config.paths import expand_home

_PATH_PATTERN = re.compile(r"""(?<![\w.~}-])~?/[^\s:;,'"`|&<>()]+""")
_SYSTEM_PROGRAM_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".jar")
# Version managers, what they install, and the files that select a version. None stores a credential.
_HOME_TOOLCHAINS = (
    *(".pyenv", ".nvm", ".fnm", ".nodenv", ".volta", ".rustup", ".rbenv", ".rvm", ".rubies", ".goenv"),
    *(".asdf", ".sdkman", ".jenv", ".jdks", ".ghcup", ".opam", ".juliaup", ".proto", ".pixi/envs"),
    *(".nix-profile", ".linuxbrew", ".conda/envs", ".virtualenvs", ".gem/ruby", ".bun/install/global"),
    *(".local/lib", ".local/pipx/venvs", ".local/state/mise", ".cargo/bin", ".cargo/env"),
    *(".dotnet/tools", ".m2/toolchains.xml", "sdk", "Android/Sdk", "Library/Android/sdk", "Library/Java"),
    *("Library/Python", "Library/Developer/Toolchains", "Library/Application Support/fnm"),
    *(".tool-versions", ".asdfrc", ".nvmrc", ".node-version", ".python-version", ".ruby-version"),
)
_DATA_HOME_TOOLCHAINS = (
    *("mise", "fnm", "pipx/venvs", "pipx/shared", "pypoetry/venv", "pdm/python", "pnpm/global", "gem/ruby"),
    *("virtualenvs", "hatch/pythons", "fonts"),
)
# Variables whose values name toolchains, libraries or CA certificates.
_TOOLCHAIN_VARIABLE_PATTERN = re.compile(
    r"(JAVA|JDK|ANDROID(_SDK|_NDK)?|DOTNET|PYENV|RBENV|RUSTUP|VOLTA|GEM|CUDA|MAVEN|M2|GRADLE|FLUTTER)_(HOME|ROOT)"
    r"|(NVM|FNM|SDKMAN|ASDF|ASDF_DATA|MISE_DATA)_DIR|GOROOT|CONDA_PREFIX|VIRTUAL_ENV|CC|CXX|SHELL"
    r"|(PYTHON|NODE_|GEM_|CLASS|C|(C|CPLUS)_INCLUDE_|(LD_|DYLD_)?LIBRARY_|PKG_CONFIG_|CMAKE_PREFIX_)PATH|PERL5LIB"
    r"|(PIP|UV)_(FIND_LINKS|CONSTRAINT)|PIP_CERT|SSL_CERT_(FILE|DIR)|\w*_(CA_BUNDLE|CA_CERTS|CAINFO|CAFILE)"
)
# A directory with one of these files is a self-contained installation.
_INSTALLATION_MARKERS = ("pyvenv.cfg", "conda-meta", "release", "go.env", "bin/flutter")
_PERSONAL_NAMES = ("Desktop", "Documents", "Downloads")
_PREFIX_SUBDIRECTORIES = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")


def list_toolchain_paths() -> list[Path]:
    """Return the toolchains and program directories that exist."""
    home = str(Path.home())
    data_home = os.environ.get("XDG_DATA_HOME") or f"{home}/.local/share"
    values = (os.environ[name] for name in os.environ if _TOOLCHAIN_VARIABLE_PATTERN.fullmatch(name))
    candidates: list[Path | str] = [
        *(f"{home}/{name}" for name in _HOME_TOOLCHAINS),
        *(f"{data_home}/{name}" for name in _DATA_HOME_TOOLCHAINS),
        *find_absolute_paths(values),
        *_list_program_directories(),
    ]
    return [Path(path) for path in filter(os.path.exists, candidates)]


def _list_program_directories() -> list[Path]:
    """Return Crucible's installation and PATH directories, which may be inside a writable directory."""
    return [
        *(Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]),
        *filter(Path.is_absolute, map(Path, os.get_exec_path())),
    ]


def list_programs(command_words: Iterable[str]) -> Iterator[Path]:
    """Yield the interpreter, the targets of symlinks on PATH, and the programs in `command_words`."""
    yield Path(sys.executable)
    for directory in filter(os.path.isabs, os.get_exec_path()):
        if directory not in _SYSTEM_PROGRAM_DIRECTORIES:
            with suppress(OSError):
                yield from _list_symlink_targets(directory, Path(directory).stat().st_mtime_ns)
    yield from list_named_programs(command_words)


def list_named_programs(command_words: Iterable[str]) -> Iterator[Path]:
    """Other paths in a command stay hidden: they may be its output, left by a run in the checkout."""
    for path in find_absolute_paths(command_words):
        if os.path.isfile(path) and (path.suffix in _SCRIPT_SUFFIXES or os.access(path, os.X_OK)):  # noqa: PTH113
            yield path


def list_installation_paths(programs: Iterable[Path], roots: Iterable[Path]) -> Iterator[Path]:
    """Yield what `programs` and the programs on PATH load, if they are installed under one of `roots`."""
    prefixes = tuple(f"{variant}/" for root in roots for variant in (root, root.resolve()))
    directories = set(_list_program_directories())
    installed = [program for program in programs if str(program).startswith(prefixes) or program.is_symlink()]
    yield from installed
    directories.update(
        filterfalse(_may_contain_private_files, {program.resolve().parent for program in installed})
    )
    for directory in sorted(directories):
        if str(directory).startswith(prefixes):
            yield from _expand_program_directory(directory)


def find_absolute_paths(texts: Iterable[str]) -> list[Path]:
    """Return the absolute paths in `texts`, including those in search paths and `unix://` URLs."""
    names = {
        re.sub("^/+", "/", match)
        for text in texts
        for match in (*_PATH_PATTERN.findall(text), text)
        if match.startswith(("/", "~/")) and "\0" not in match
    }
    return [expand_home(name) for name in sorted(names)]


def _may_contain_private_files(directory: Path) -> bool:
    """Return whether `directory` is a repository, a personal directory or one with a tool's settings."""
    home = Path.home().resolve()
    if directory.parent == home and (directory.name.startswith(".") or directory.name in _PERSONAL_NAMES):
        return True
    return directory.parent == home / ".config" or (directory / ".git").exists()


def _expand_program_directory(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its libraries. Its parent may also hold credentials, as `~/.cargo` does."""
    yield directory
    prefix = directory.parent
    if "node_modules" in directory.parts:
        yield Path(*directory.parts[: directory.parts.index("node_modules") + 1])
    elif directory.name in ("bin", "sbin", "condabin") and prefix not in (
        Path.home(),
        Path.home() / ".local",
    ):
        if any((prefix / name).exists() for name in _INSTALLATION_MARKERS):
            yield prefix
        else:
            yield from (prefix / name for name in _PREFIX_SUBDIRECTORIES)
        with suppress(OSError):  # A virtualenv needs its base interpreter.
            if match := re.search(
                r"(?m)^home *= *(/.*)", (prefix / "pyvenv.cfg").read_text(errors="replace")
            ):
                yield from (Path(match[1]).with_name(name) for name in _PREFIX_SUBDIRECTORIES)


@lru_cache(maxsize=256)
def _list_symlink_targets(directory: str, mtime_ns: int) -> list[Path]:
    """Return the targets of the symlinks in `directory`, direct and final. `mtime_ns` is a cache key."""
    with os.scandir(directory) as entries:
        symlinks = [Path(entry) for entry in entries if entry.is_symlink() and entry.is_file()]
    real_directory = Path(directory).resolve()
    targets = (
        *(Path(os.path.normpath(real_directory / link.readlink())), link.resolve()) for link in symlinks
    )
    return list(dict.fromkeys(targets))
