"""A project's first install from the user's warm cache: isolated, against a cache that the sandbox shares.

The isolated cache is measured with an overlay, and with the links that replace one on some platforms. Filling
the user's cache needs access to PyPI and npm.

Run: python -m benchmarks.first_install [uv|npm|pnpm]
"""

import asyncio
import os
import shutil
import sys
import time
from dataclasses import replace
from unittest import mock

from benchmarks.measuring import create_temporary_environment, measure_medians, print_ratio, time_command
from benchmarks.second_task import NODE_FILES, PYTHON_FILES, REGISTRY_VARIABLES
from crucible.backends import launcher
from crucible.backends.sandbox.cache_layers import get_project_cache_directory
from tests.backends.runner_harness import RunnerHarness

RUN_COUNT = 5
# The project, the user's install, the offline install, and the caches in the home directory.
INSTALLERS = {
    "uv": (PYTHON_FILES, "uv sync", "uv sync --offline --locked --link-mode copy", [".cache/uv"]),
    "npm": (NODE_FILES, "npm install --no-audit", "npm ci --offline --no-audit", [".npm"]),
    "pnpm": (
        NODE_FILES,
        "pnpm install --ignore-scripts",
        "pnpm install --ignore-scripts --offline --frozen-lockfile --package-import-method clone-or-copy",
        [".local/share/pnpm/store", ".cache/pnpm"],
    ),
}


async def time_setup(harness, command, writable_paths):
    environment = harness.environment
    environment.run_git("clean", "-ffdxq", cwd=harness.worktree)
    shutil.rmtree(get_project_cache_directory(environment.repo), ignore_errors=True)
    harness.execution_environment = replace(harness.execution_environment, writable=writable_paths)
    start_time = time.perf_counter()
    assert await harness.run_setup(command) == 0, harness.log_path.read_text()
    return time.perf_counter() - start_time


def measure_installer(name):
    files, user_command, command, caches = INSTALLERS[name]
    with create_temporary_environment() as environment:
        environment.env |= {key: os.environ[key] for key in REGISTRY_VARIABLES if key in os.environ}
        environment.env["PATH"] += f"{os.pathsep}{sys.base_prefix}/bin"
        environment.write_files(files)
        if name == "pnpm":  # Otherwise it rejects a store on another mount.
            environment.env["pnpm_config_store_dir"] = str(environment.home / caches[0])
            time_command(environment, ["npm", "install", "-g", "--prefix", environment.bin.parent, "pnpm"])
        time_command(environment, f"{user_command} && git add . && git commit -m Start")
        with mock.patch.dict(os.environ, environment.env, clear=True), asyncio.Runner() as runner:
            harness = RunnerHarness(environment)

            def time_isolated():
                return runner.run(time_setup(harness, command, ()))

            def time_without_overlay():
                with mock.patch.object(launcher, "find_overlay_method", return_value=None):
                    return time_isolated()

            def time_shared():
                paths = tuple(str(environment.home / cache) for cache in caches)
                with mock.patch("crucible.backends.sandbox.package_caches.mount_package_caches"):
                    return runner.run(time_setup(harness, command, paths))

            times = measure_medians(
                RUN_COUNT, shared=time_shared, overlay=time_isolated, links=time_without_overlay
            )
            runner.run(harness.close())
    for method in ("overlay", "links"):
        print_ratio(f"{name} with {method}, against a shared cache", times[method], times["shared"])


if __name__ == "__main__":
    for installer_name in sys.argv[1:] or INSTALLERS:
        measure_installer(installer_name)
