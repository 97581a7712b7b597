"""The real agent CLIs and package managers work under the default allow-list."""

import json
import tarfile
import zipfile
from dataclasses import replace

import pytest

from tests.backends.runner_harness import script_replies
from tests.support.agent_clis import AGENT_CLIS, install_agent_cli

WHEEL_NAME = "sample-1.0-py3-none-any.whl"


@pytest.mark.parametrize("name", AGENT_CLIS)
async def test_agent_reaches_its_model_and_no_other_host(
    remote_hosts, runner_harness, environment, server, name
):
    remote_hosts.model_port = server.server_address[1]
    cli = install_agent_cli(environment, name, "https://model.test")
    server.policy = script_replies(
        cli.build_shell_call("curl -s https://denied.test || echo failed"), "Done."
    )
    runner_harness.callbacks.answer = None

    result = await runner_harness.run_dispatch({"backend": name, "timeout": 120})

    assert (result.failure, result.text, result.denied_hosts) == (None, "Done.", ("denied.test",))
    assert "failed" in server.requests[-1].tool_results[0].text
    assert "denied.test" not in remote_hosts.queried_names


def publish_packages(environment, root):
    """Publish a wheel, an npm package and a git repository, each named `sample`."""
    with zipfile.ZipFile(root / WHEEL_NAME, "w") as wheel:
        wheel.writestr("sample.py", "")
        wheel.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        wheel.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("sample-1.0.dist-info/RECORD", "")
    (root / "simple/sample").mkdir(parents=True)
    (root / "simple/sample/index.html").write_text(
        f'<a href="https://files.test/{WHEEL_NAME}">{WHEEL_NAME}</a>'
    )
    manifest = {"name": "sample", "version": "1.0.0", "dist": {"tarball": "https://npm.test/sample.tgz"}}
    (root / "package.json").write_text(json.dumps(manifest))
    with tarfile.open(root / "sample.tgz", "w:gz") as archive:
        archive.add(root / "package.json", "package/package.json")
    (root / "sample").write_text(json.dumps({"name": "sample", "versions": {"1.0.0": manifest}}))
    environment.run_git("clone", "-q", "--bare", environment.repo, root / "sample.git")
    environment.run_git("update-server-info", cwd=root / "sample.git")


async def test_package_managers_reach_configured_registries(
    remote_hosts, runner_harness, environment, network_mode
):
    publish_packages(environment, remote_hosts.document_root)
    (environment.home / ".npmrc").write_text("registry=https://npm.test/\nupdate-notifier=false\n")
    environment.env.update(
        PIP_INDEX_URL="https://index.test/simple", UV_DEFAULT_INDEX="https://index.test/simple"
    )
    environment.env["PIP_CONFIG_FILE"] = "/dev/null"
    lock_text = (
        f'source = {{ git = "https://git.test/sample.git" }}\nurl = "https://files.test/{WHEEL_NAME}"\n'
    )
    base = environment.commit_files({"uv.lock": lock_text})
    runner_harness.execution_environment = replace(runner_harness.execution_environment, base=base)
    commands = [
        "pip download -q --disable-pip-version-check --no-deps sample",
        "uv pip install -q --no-config --target installed sample",
        "npm install --silent --no-audit --prefix . sample",
        "git clone -q https://git.test/sample.git",
    ]

    exit_code, output = await runner_harness.run_check(" && ".join(commands))

    assert exit_code == 0, output
    for path in (WHEEL_NAME, "installed/sample.py", "node_modules/sample/package.json", "sample/README.md"):
        assert (runner_harness.worktree / path).is_file()
