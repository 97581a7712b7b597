"""Makes a Python process in a worktree import the worktree's code instead of the checkout's.

Python runs this module after processing `.pth` files, so every kind of editable install can be redirected
in memory. Prepending the worktree to `sys.path` is not sufficient: a module that a change deletes would
still be imported from the checkout. This file runs on the project's interpreter, so it must remain valid
Python 3.7 and use only the standard library.
"""

# Importing pathlib would slow down every process.
# ruff: noqa: PTH100, PTH117, PTH118, PTH120, PTH206

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_MODULE_DIRECTORY = os.path.dirname(os.path.abspath(__file__))

# coverage.py ignores code with such a file name. Otherwise this file would lower the project's total.
getattr(sys.modules["_imp"], "_fix_co_filename", lambda *_: None)(sys._getframe().f_code, "<crucible>")


def _is_inside(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory + os.sep)


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _redirect_imports(checkout: str, worktree: str) -> None:
    clones = os.path.join(sys.prefix, "src")  # pip's editable dependencies. In a mirror, this is a symlink.
    roots = map(os.path.realpath, (sys.prefix, clones, sys.base_prefix, worktree, _MODULE_DIRECTORY))
    preserved_roots = [root for root in roots if not _is_inside(checkout, root)]

    def redirect_path(path: str) -> str:
        real_path = os.path.realpath(path) if os.path.isabs(path) else path
        if (
            not _is_inside(real_path, checkout)
            or _is_installed(real_path)
            or any(_is_inside(real_path, root) for root in preserved_roots)
        ):
            return path
        return worktree + real_path[len(checkout) :]

    sys.path[:] = map(redirect_path, sys.path)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools
            mapping, namespaces = vars(module).get("MAPPING", {}), vars(module).get("NAMESPACES", {})
            mapping.update({package: redirect_path(path) for package, path in mapping.items()})
            namespaces.update(
                {package: list(map(redirect_path, paths)) for package, paths in namespaces.items()}
            )
        elif name == "editables.redirector":  # hatch and pdm
            mapping = module.RedirectingFinder._redirections
            mapping.update({package: redirect_path(path) for package, path in mapping.items()})


def _disable_bytecode_cache(worktree: str) -> None:
    """Make `path_stats` fail inside `worktree`, so that the loader neither reads nor writes bytecode."""
    path_stats = SourceFileLoader.path_stats

    def stat_outside_worktree(loader: SourceFileLoader, path: str) -> object:
        if _is_inside(path, worktree) and not _is_installed(path):
            raise OSError
        return path_stats(loader, path)

    SourceFileLoader.path_stats = stat_outside_worktree  # type: ignore[method-assign,assignment]


def _run_shadowed_sitecustomize() -> None:
    remaining_paths = (
        sys.path[sys.path.index(_MODULE_DIRECTORY) + 1 :] if _MODULE_DIRECTORY in sys.path else []
    )
    spec = PathFinder.find_spec("sitecustomize", remaining_paths)
    if spec and spec.loader:
        module = type(sys)(spec.name)
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "CRUCIBLE_IMPORTS_TO" in os.environ:
        _worktree = os.path.realpath(os.environ["CRUCIBLE_IMPORTS_TO"])
        _redirect_imports(os.path.realpath(os.environ["CRUCIBLE_IMPORTS_FROM"]), _worktree)
        _disable_bytecode_cache(_worktree)
    if "CRUCIBLE_TEST_REPORTS" in os.environ:
        __import__("_crucible_test_reporter").install_hooks()
    _run_shadowed_sitecustomize()
