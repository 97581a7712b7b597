"""Fixtures for the `*_cases.py` modules, which `test_in_namespace.py` runs."""

import subprocess

import pytest

from tests.backends.network.remote_hosts import RemoteHosts, configure_namespace

_AUTHORITY_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
)


@pytest.fixture(scope="session")
def namespace_directory(tmp_path_factory):
    configure_namespace(directory := tmp_path_factory.mktemp("namespace"))
    return directory


@pytest.fixture
async def remote_hosts(namespace_directory, environment):
    (document_root := environment.root / "www").mkdir()
    (document_root / "index.html").write_text("hello\n")
    authority_path = (namespace_directory / "ca.pem").copy_into(environment.bin)
    environment.env.update(dict.fromkeys(_AUTHORITY_VARIABLES, str(authority_path)))
    async with RemoteHosts(namespace_directory, document_root) as hosts:
        await hosts.start_servers()
        yield hosts


@pytest.fixture(params=["routed", "proxied"])
def network_mode(request, namespace_directory):
    """Without a TUN device, the sandbox reaches other hosts only through Crucible's proxy."""
    if request.param == "proxied":
        subprocess.run(["mount", "-t", "tmpfs", "none", "/dev/net"], check=True)
        request.addfinalizer(lambda: subprocess.run(["umount", "/dev/net"], check=True))
    return request.param
