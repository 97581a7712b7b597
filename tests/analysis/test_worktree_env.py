import os
import py_compile
import subprocess
import sys

import pytest

from crucible.analysis.toolchains.environment import build_worktree_env, find_editable_installs
from tests.support.trees import add_worktree, run_check_command

# A simplified version of the finder that setuptools generates when one sys.path entry is not sufficient.
EDITABLE_FINDER_SOURCE = """
import sys
from importlib.util import spec_from_file_location
MAPPING = {{"shop": {path!r}}}
NAMESPACES = {{}}
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, MAPPING[name] + "/__init__.py") if name in MAPPING else None
sys.meta_path.append(Finder)
"""


def create_virtualenv(path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    return next(path.glob("lib/python*/site-packages"))


def get_output(environment, directory, command):
    return run_check_command(environment, directory, command)[1].read_text().strip()


@pytest.mark.parametrize("source_root", ["src", ".", "packages/shop/src"])
def test_editable_install_resolves_to_worktree(environment, source_root):
    environment.commit_files({f"{source_root}/shop/__init__.py": "print('checkout')"})
    (create_virtualenv(environment.repo / ".venv") / "shop.pth").write_text(
        str(environment.repo / source_root)
    )
    worktree = add_worktree(environment)
    (worktree / source_root / "shop/__init__.py").write_text("print('worktree')")
    assert get_output(environment, worktree, "cd / && python -c 'import shop'") == "worktree"


def test_editable_finder_resolves_to_worktree(environment):
    environment.commit_files({"lib/__init__.py": "print('checkout')"})
    packages = create_virtualenv(environment.repo / "venv")
    (packages / "__editable___shop_finder.py").write_text(
        EDITABLE_FINDER_SOURCE.format(path=str(environment.repo / "lib"))
    )
    (packages / "shop.pth").write_text("import __editable___shop_finder")
    worktree = add_worktree(environment)
    (worktree / "lib/__init__.py").write_text("print('worktree')")
    assert get_output(environment, worktree, "python -c 'import shop'") == "worktree"


def test_deleted_module_is_not_imported_from_checkout(environment):
    environment.commit_files({"lib/shop.py": "", "lib/cart.py": ""})
    (create_virtualenv(environment.root / "elsewhere") / "shop.pth").write_text(str(environment.repo / "lib"))
    environment.env["VIRTUAL_ENV"] = str(environment.root / "elsewhere")
    worktree = add_worktree(environment)
    (worktree / "lib/shop.py").unlink()
    assert "No module named 'shop'" in get_output(environment, worktree, "python -c 'import cart, shop'")


def test_inherited_pythonpath_is_redirected_to_worktree(environment):
    environment.commit_files({"lib/shop.py": "print(__file__)"})
    environment.env["PYTHONPATH"] = str(environment.repo / "lib")
    worktree = add_worktree(environment)
    assert get_output(environment, worktree, "python -c 'import shop'") == str(worktree / "lib/shop.py")


def test_checkout_virtualenv_is_used_until_worktree_has_one(environment):
    environment.commit_files({"README": ""})
    (create_virtualenv(environment.repo / ".venv") / "dependency.py").write_text("print('found')")
    worktree = add_worktree(environment)
    assert get_output(environment, worktree, "python -c 'import dependency'") == "found"
    command = "python -m venv --without-pip .venv && sh -c 'command -v python'"
    assert get_output(environment, worktree, command) == str(worktree / ".venv/bin/python")


def test_editable_installs_are_found_outside_virtualenvs(environment):
    (link := environment.root / "link").symlink_to(environment.repo)
    targets = {
        environment.root / "conda/lib/python3.13/site-packages/shop.pth": link / "src",
        environment.root / "pyenv/versions/3.13.1/lib/python3.13/site-packages/shop.pth": environment.repo,
        environment.home / ".local/lib/python3.13/site-packages/easy-install.pth": environment.repo,
        environment.root / "other/lib/python3.13/site-packages/shop.pth": f"{environment.repo}-fork",
    }
    for path, target in targets.items():
        path.parent.mkdir(parents=True)
        path.write_text(f"{target}\n")
    directories = [environment.root / name for name in ("conda/bin", "pyenv/shims", "other/bin")]

    assert find_editable_installs(environment.repo, directories) == list(targets)[:3]


def test_installer_variables_are_redirected_to_worktree(environment):
    environment.env.update(VIRTUAL_ENV="/mine", UV_PROJECT_ENVIRONMENT="/mine", CARGO_TARGET_DIR="/mine")
    env = {**environment.env, **build_worktree_env(environment.repo, environment.tmp)}
    assert "/mine" not in env.values()


def test_stale_bytecode_with_same_size_and_mtime_is_ignored(environment):
    environment.commit_files({"shop.py": "print(1)"})
    source = add_worktree(environment) / "shop.py"
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    mtime_ns = source.stat().st_mtime_ns
    source.write_text("print(2)")
    os.utime(source, ns=(mtime_ns, mtime_ns))
    assert get_output(environment, source.parent, "python -c 'import shop'") == "2"


def test_shadowed_sitecustomize_still_runs(environment):
    environment.commit_files({"README": ""})
    (create_virtualenv(environment.repo / ".venv") / "sitecustomize.py").write_text("print('theirs')")
    assert get_output(environment, add_worktree(environment), "python -c pass") == "theirs"
