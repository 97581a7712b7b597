"""Sandboxed processes reuse the user's package caches, and never change them."""

import base64
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
import zipfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from crucible.backends.sandbox.access_rules import CacheLayout, CacheSeed, CacheSource, PolicyBuilder
from crucible.backends.sandbox.cache_catalog import LAYOUTS
from crucible.backends.sandbox.cache_layers import (
    get_project_cache_directory,
    get_sandbox_cache_directory,
    seed_layers,
)
from crucible.backends.sandbox.cache_selection import select_entries
from crucible.backends.sandbox.overlay_support import find_overlay_method
from crucible.backends.sandbox.package_caches import redirect_package_caches
from crucible.config.task_spec import TaskSpec
from tests.backends.runner_harness import build_shell_station
from tests.support.scripted_project import CHECK, FIX, create_and_advance_task, wait_until

pytestmark = pytest.mark.sandboxed


@pytest.fixture
def user_cache(runner_harness, environment):
    """Return a uv cache whose file the user's virtualenv hard-links."""
    cache, installed_file = environment.home / ".cache/uv", environment.repo / ".venv/module.py"
    for directory in (cache / "archive", installed_file.parent):
        directory.mkdir(parents=True)
    (cache / "archive/module.py").write_text("original\n")
    installed_file.hardlink_to(cache / "archive/module.py")
    (runner_harness.worktree / "uv.lock").touch()
    return cache


def reject_bubblewrap_arguments(environment, pattern):
    """Make bubblewrap fail if its arguments match the shell `pattern`."""
    wrapper = environment.bin / "bwrap"
    bwrap_path = wrapper.resolve()
    wrapper.unlink()
    wrapper.write_text(f'#!/bin/sh\ncase "$*" in {pattern}) exit 1; esac\nexec {bwrap_path} "$@"')
    wrapper.chmod(0o755)


@pytest.fixture(params=["overlay", "links"])
def cache_method(request, runner_harness, environment):
    if request.param == "links":
        disable_overlays(environment)


def disable_overlays(environment):
    reject_bubblewrap_arguments(environment, "*--overlay*|*/sandbox/mounts/*")


def select_setup_tree(runner_harness, tree):
    runner_harness.execution_environment = replace(runner_harness.execution_environment, setup_tree=tree)


@pytest.mark.parametrize("overlay_method", ["bubblewrap", "launcher"])
async def test_station_writes_persist_only_for_stations(
    runner_harness, environment, user_cache, overlay_method
):
    if overlay_method == "launcher":
        reject_bubblewrap_arguments(environment, "*--overlay*")  # As before version 0.11.
    assert find_overlay_method(shutil.which("bwrap"), user_cache) == overlay_method
    read_script = "cat ~/.cache/uv/archive/*"
    write_script = "cd ~/.cache/uv/archive && echo edited >> module.py && echo station > station"
    link_script = f"ln {environment.repo}/.venv/module.py link && echo linked >> link"

    await runner_harness.run_setup("echo setup > ~/.cache/uv/archive/setup")
    await runner_harness.run_dispatch(build_shell_station(f"{link_script}; {write_script}"))
    station_result = await runner_harness.run_dispatch(
        build_shell_station(f"{read_script}; rm -r ~/.cache/uv/*")
    )
    _, check_output = await runner_harness.run_check(read_script)

    assert station_result.text.split() == ["original", "edited", "setup", "station"]
    assert check_output.split() == ["original", "setup"]
    assert [path.name for path in user_cache.rglob("*")] == ["archive", "module.py"]
    assert (environment.repo / ".venv/module.py").read_text() == "original\n"
    await wait_until(lambda: not list((get_sandbox_cache_directory() / "staging").iterdir()))


async def test_without_overlays_stations_get_a_copy_of_what_setup_downloads(
    runner_harness, environment, user_cache
):
    disable_overlays(environment)
    read_script = "cd ~/.cache/uv && cat *.txt package/* link"
    station_script = f"{read_script}; echo edited | tee package/module.py station.txt"

    await runner_harness.run_setup(
        "cd ~/.cache/uv; mkdir package; echo old | tee index.txt package/module.py; ln -s index.txt link",
    )
    first_result = await runner_harness.run_dispatch(build_shell_station(station_script))
    await runner_harness.run_setup("cd ~/.cache/uv; echo new > package/added.py")
    second_result = await runner_harness.run_dispatch(build_shell_station(read_script))
    _, check_output = await runner_harness.run_check(read_script)

    assert first_result.text.split() == ["old", "old", "old", "edited"]
    assert second_result.text.split() == ["old", "edited", "new", "edited", "old"]
    assert check_output.split() == ["old", "new", "old", "old"]
    assert [path.name for path in user_cache.rglob("*")] == ["archive", "module.py"]


async def test_recreated_directory_loses_its_old_entries(runner_harness, user_cache):
    for name in ("old", "new"):
        await runner_harness.run_setup(f"cd ~/.cache/uv; rm -rf tool; mkdir tool; touch tool/{name}")

    assert await runner_harness.run_check("ls ~/.cache/uv/tool") == (0, "new\n")


async def test_setup_downloads_reach_checks_and_other_home_writes_fail(runner_harness, environment):
    await runner_harness.run_setup("mkdir ~/.cache/browser && touch ~/.cache/browser/binary && mkdir ~/.tool")

    assert f"{environment.home}/.tool. Add it to `sandbox.writable`" in runner_harness.log_path.read_text()
    assert await runner_harness.run_check("ls ~/.cache/browser") == (0, "binary\n")
    assert not (environment.home / ".cache/browser").exists()


async def test_pdm_can_write_its_log(runner_harness, cache_method):
    assert await runner_harness.run_check('mkdir -p "$PDM_LOG_DIR" && touch "$PDM_LOG_DIR/log"') == (0, "")


async def test_change_cannot_alter_the_cache_of_another_check(runner_harness, user_cache, cache_method):
    read_script = "cat ~/.cache/uv/*.txt ~/.cache/tool"
    await runner_harness.run_setup("cd ~/.cache; echo base | tee uv/base.txt tool")

    assert await runner_harness.run_check("cd ~/.cache; echo check | tee uv/base.txt uv/new.txt tool") == (
        0,
        "check\n",
    )
    select_setup_tree(runner_harness, "changed")
    await runner_harness.run_setup("cd ~/.cache; echo changed | tee uv/base.txt uv/new.txt tool")

    assert await runner_harness.run_check(read_script) == (0, "changed\n" * 3)
    select_setup_tree(runner_harness, "other")
    assert await runner_harness.run_check(read_script) == (0, "base\n" * 2)
    await wait_until(lambda: not list((get_sandbox_cache_directory() / "staging").iterdir()))


async def test_check_reads_what_the_setup_of_its_own_change_downloaded(scripted_project, environment):
    environment.commit_files({"setup.sh": "echo base > ~/.cache/tool\n"})
    command = f"{CHECK} && grep -q changed ~/.cache/tool"
    environment.configure(workspace={"setup": "sh setup.sh"}, checks={"tests": command})
    files = {**FIX["write"], "setup.sh": "echo changed > ~/.cache/tool\n"}
    scripted_project.script_station("build", {"write": files})

    task = await scripted_project.run_new_task(route="quick")

    assert task.state == "shipped", task.reason
    assert [path.read_text() for path in get_sandbox_cache_directory().glob("*/*/base/other/tool")] == [
        "base\n"
    ]


def write_wheel(directory, name, source):
    """Write a wheel whose script, also named `name`, runs `source`."""
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel := directory / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", f"def main(): {source}\n")
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return wheel


@pytest.fixture
def registry(tmp_path):
    """Yield a server whose `url` is a Python index with the package `sample`. It records the `paths`."""

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("Cache-Control", "max-age=3600")
            super().end_headers()

        def log_message(self, *_):
            server.paths.append(self.path)

    write_wheel(tmp_path / "index/sample", "sample", "print('from the registry')")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "index")) as server:
        server.url, server.paths = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("workspace", ["worktree", "in_place"])
async def test_second_task_reuses_only_what_the_check_downloads_on_the_base(
    scripted_project, environment, registry, workspace
):
    environment.commit_files({"version": "base\n", ".gitignore": ".env\n"})
    (environment.repo / ".env").write_text("TOKEN=dummy-secret-value\n")
    environment.env["PIP_INDEX_URL"] = registry.url
    script = """mkdir -p ~/.cache/pip/http && cd ~/.cache/pip/http && echo "cached:" $(ls)
        test -e download || curl -fso download $PIP_INDEX_URL; touch $(cat $OLDPWD/version); cd $OLDPWD"""
    environment.configure(
        checks={"tests": f"{script}; {CHECK}"},
        workspace={"copy": [".env"]},
        options={"worktree": workspace == "worktree"},
    )
    scripted_project.script_station("build", {"write": {**FIX["write"], "version": "changed\n"}})
    spec = TaskSpec(goal="Fix add.", route="quick")
    environment.run_git("branch", "start")

    async with scripted_project.create_client(approve=["ship"]) as client:
        assert (await create_and_advance_task(client, spec)).state == "shipped"
        await wait_until(lambda: list(get_project_cache_directory(environment.repo).glob("warmed/*")))
    environment.run_git("reset", "-q", "--hard", "start")
    registry.paths.clear()
    task = await scripted_project.run_new_task(route="quick")

    assert (task.state, registry.paths) == ("shipped", [])
    logs = environment.load_project().data_dir.glob(f"**/{task.id}/*-tests.log")
    assert {log.read_text().splitlines()[0] for log in logs} == {"cached: base download"}
    assert not (environment.home / ".cache/pip/http").exists()


@pytest.mark.e2e
async def test_warmup_keeps_a_tool_and_no_build_of_the_project(runner_harness, registry, cache_method):
    execution_environment = replace(
        runner_harness.execution_environment, env={"UV_DEFAULT_INDEX": registry.url}
    )
    uvx = shlex.join([str(Path(sys.executable).with_name("uvx")), "-q", "--python", sys.executable])
    command = f"{uvx} sample && {uvx} --no-index --find-links dist project"
    (runner_harness.worktree / ".venv").mkdir()
    outputs = []

    for version, is_cache_warmup in (("base", True), ("changed", False)):
        registry.paths.clear()
        write_wheel(runner_harness.worktree / "dist", "project", f"print('{version}')")
        runner_harness.execution_environment = replace(execution_environment, is_cache_warmup=is_cache_warmup)
        outputs.append((*await runner_harness.run_check(command), bool(registry.paths)))

    assert outputs == [(0, "from the registry\nbase\n", True), (0, "from the registry\nchanged\n", False)]


async def test_without_overlays_links_are_read_only_and_follow_the_users_cache(runner_harness, environment):
    disable_overlays(environment)
    registry = environment.home / ".cargo/registry"
    (crate := registry / "cache/index/a-1.crate").parent.mkdir(parents=True)
    crate.write_text("original\n")
    (runner_harness.worktree / "Cargo.toml").touch()
    script = f"echo edited >> {crate}; cat {crate}"

    await runner_harness.run_setup(script)
    station_result = await runner_harness.run_dispatch(build_shell_station(script))
    _, check_output = await runner_harness.run_check(script)

    assert station_result.text.split()[-1] == check_output.split()[-1] == "original"
    assert crate.read_text() == "original\n"
    shutil.rmtree(registry)
    assert await runner_harness.run_setup(f"echo downloaded > {crate}") == 0


@pytest.mark.e2e
async def test_without_overlays_uv_installs_from_the_users_cache_until_it_is_pruned(
    runner_harness, environment, registry, tmp_path
):
    disable_overlays(environment)
    environment.env["UV_DEFAULT_INDEX"] = registry.url
    uv_path = str(Path(sys.executable).with_name("uv"))
    argv = [uv_path, "pip", "install", "--python", sys.executable, "sample", "--target"]
    subprocess.run([*argv, tmp_path / "user"], env=environment.env, check=True)
    (runner_harness.worktree / "requirements.txt").write_text("Sample==1\n")
    (cached_file,) = environment.home.glob(".cache/uv/archive-*/*/sample.py")
    cached_file.write_text("from the cache\n")
    edit_script = "; for file in ~/.cache/uv/archive-*/*/sample.py; do echo edited >> $file; done; true"

    assert await runner_harness.run_setup(shlex.join([*argv, "setup", "-vv"]) + edit_script) == 0
    assert "Querying interpreter" not in runner_harness.log_path.read_text()  # The user's cache has its data.
    await runner_harness.run_dispatch(build_shell_station(shlex.join([*argv, "station"]) + edit_script))
    await runner_harness.run_check(shlex.join([*argv, "check"]) + edit_script)

    assert cached_file.read_text() == "from the cache\n"
    assert not list(get_sandbox_cache_directory().rglob("sample.py"))
    shutil.rmtree(cached_file.parent)
    assert await runner_harness.run_setup(shlex.join([*argv, "pruned"])) == 0
    texts = {path.parent.name: path.read_text() for path in runner_harness.worktree.glob("*/sample.py")}
    assert "from the registry" in texts.pop("pruned")
    assert texts == dict.fromkeys(("setup", "station", "check"), "from the cache\n")


def test_only_needed_uv_packages_are_selected(tmp_path):
    requirements = (
        "Requires-Dist: Help.er>1\nRequires-Dist: docs; extra == 'docs'\nRequires-Dist: fast; extra == 'c'"
    )
    for name in ("app", "help-er", "docs", "fast", "tool"):
        (directory := tmp_path / f"uv/wheels-v8/pypi/{name}/1-py3/{name}-1.dist-info").mkdir(parents=True)
        (directory / "METADATA").write_text(requirements if name == "app" else "")
    (tmp_path / "tox.ini").write_text("deps = App[c]\n")

    selection = select_entries("uv", tmp_path / "uv", tmp_path, ["tool"])

    assert selection == {"wheels-v8/pypi/": {"app", "help-er", "fast", "tool"}}


def test_only_locked_npm_and_pnpm_packages_are_selected(tmp_path):
    locked, other, file = (f"sha512-{base64.b64encode(bytes([n]) * 64).decode()}" for n in range(3))
    (tmp_path / "package-lock.json").write_text(f'"resolved": "https://a.test", "{locked}"')
    (tmp_path / "pnpm-lock.yaml").write_text(locked)
    for shard, integrity in (("00", file), ("01", other)):
        (directory := tmp_path / f"store/v10/index/{shard}").mkdir(parents=True)
        (directory / f"{shard * 31}-sample@1.json").write_text(integrity)
    (tmp_path / "store/v11").mkdir()
    with closing(sqlite3.connect(tmp_path / "store/v11/index.db", autocommit=True)) as connection:
        connection.execute("CREATE TABLE package_index (key TEXT PRIMARY KEY, data BLOB)")
        rows = [(f"{locked}\tsample@1", b"\x80" + b"02" * 64), (f"{other}\tother@1", b"\x80" + b"01" * 64)]
        connection.executemany("INSERT INTO package_index VALUES (?, ?)", rows)

    npm_selection = select_entries("npm", tmp_path / "npm", tmp_path, [])
    newest_selection = select_entries("pnpm", tmp_path / "store", tmp_path, [])
    (tmp_path / "package.json").write_text('{"packageManager": "pnpm@10.1.0"}')
    pinned_selection = select_entries("pnpm", tmp_path / "store", tmp_path, [])

    assert npm_selection["_cacache/content-v2/sha512/00/00/"] == {"0" * 124}
    assert npm_selection["_cacache/content-v2/sha512/"] == {"00"}
    file_names = {"02" * 63, "02" * 63 + "-exec"}
    assert [
        {path: names for path, names in item.items() if names}
        for item in (newest_selection, pinned_selection)
    ] == [
        {"": {"v11"}, "v11/files/02/": file_names},
        {"": {"v10"}, "v10/index/00/": {f"{'00' * 31}-sample@1.json"}, "v10/files/02/": file_names},
    ]


def test_without_mounts_a_check_gets_a_disposable_directory_of_links(runner_harness, environment):
    (package := environment.home / ".cargo/registry/src/index/a-1").mkdir(parents=True)
    builder = PolicyBuilder(can_mount=False)

    redirect_package_caches(builder, runner_harness.execution_environment, "check", {"cargo"})
    policy = builder.build_policy(has_network=True)
    seed_layers(policy.cache_seeds)

    cache = Path(policy.env["CARGO_HOME"])
    assert (cache / "registry/src/index/a-1").readlink() == package
    assert (policy.get_access(cache), policy.get_access(package)) == ("write", "read")
    assert policy.disposable_paths == (cache.parent,)


def build_seed(tmp_path, *source_names, marker=None):
    sources = tuple(CacheSource(tmp_path / name, tmp_path / name) for name in source_names)
    layout = CacheLayout(r".*\.zip")
    return CacheSeed("other", layout, tmp_path / "layer", sources, tmp_path, frozenset(), marker)


def test_seeding_creates_nothing_through_a_symlink_of_another_source(environment, tmp_path):
    for name in ("outside", "layer", "lowest/entry", "middle", "highest/entry"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "lowest/entry/file").touch()
    (tmp_path / "middle/entry").symlink_to(tmp_path / "outside")
    (tmp_path / "layer/entry").touch()
    for mtime, name in enumerate(("highest/entry", "layer/entry", "middle/entry")):
        os.utime(tmp_path / name, (mtime, mtime), follow_symlinks=False)

    seed_layers([build_seed(tmp_path, "lowest", "middle", "highest")])

    assert not list((tmp_path / "outside").iterdir())


def test_database_is_seeded_only_with_its_own_log(environment, tmp_path):
    for path in ("user/index.db", "user/index.db-wal", "base/index.db"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(path)
    os.utime(tmp_path / "user/index.db", (1, 1))
    contents = []

    for source_names in (["user"], ["user", "base"]):
        seed_layers([replace(build_seed(tmp_path, *source_names), layout=LAYOUTS["pnpm"])])
        contents.append([(tmp_path / "layer" / name).read_text() for name in ("index.db", "index.db-wal")])

    assert contents == [["user/index.db", "user/index.db-wal"], ["base/index.db", ""]]


def test_recent_seed_is_repeated_only_if_its_sources_change(environment, tmp_path):
    (tmp_path / "user").mkdir()
    for name in ("first.zip", "second.zip"):
        (tmp_path / "user" / name).touch()
        seed_layers([build_seed(tmp_path, "user", marker=tmp_path / "marker")])
    assert [path.name for path in (tmp_path / "layer").iterdir()] == ["first.zip"]

    seed_layers([build_seed(tmp_path, marker=tmp_path / "marker")])  # The user has deleted the cache.

    assert not list((tmp_path / "layer").iterdir())


async def test_links_seeded_without_mounts_do_not_hide_the_users_cache(runner_harness, environment):
    (file := environment.home / ".cache/pip/http-v2/file").parent.mkdir(parents=True)
    file.write_text("original\n")
    builder = PolicyBuilder(can_mount=False)  # As for Codex's own sandbox, before bubblewrap is installed.
    redirect_package_caches(builder, runner_harness.execution_environment, "station", {"pip"})
    seed_layers(builder.cache_seeds)

    result = await runner_harness.run_dispatch(build_shell_station(f"cat {file}"))

    assert result.text.split() == ["original"]
