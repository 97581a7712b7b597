"""Point a sandbox's proxy variables at Crucible's proxy, and serve it where there is no namespace."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from crucible.backends.sandbox.network.egress import EgressFilter
from crucible.backends.sandbox.network.relay import Relay
from crucible.backends.sandbox.network.rules import PROXY_VARIABLES, NetworkMode
lazy from crucible.backends.sandbox.network.proxy import serve_proxy_client

_LOOPBACK_HOSTS = "localhost,127.0.0.1,::1"


def build_proxy_env(env: Mapping[str, str], mode: NetworkMode, port: int) -> dict[str, str]:
    """Return the variables to override. With a route, only the operator's own variables are replaced."""
    url = f"http://127.0.0.1:{port}"
    if mode == "routed":
        return {name: url for name in PROXY_VARIABLES if env.get(name)}
    java_options = " ".join(
        f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")
    )
    return {
        **dict.fromkeys(PROXY_VARIABLES, url),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), _LOOPBACK_HOSTS),  # The proxy applies the operator's value.
        "NODE_USE_ENV_PROXY": "1",
        "YARN_HTTP_PROXY": url,
        "YARN_HTTPS_PROXY": url,
        **{name: f"{env.get(name, '')} {java_options}".lstrip() for name in ("GRADLE_OPTS", "MAVEN_OPTS")},
    }


@asynccontextmanager
async def serve_host_proxy(egress: EgressFilter) -> AsyncIterator[int]:
    """Serve the proxy on the host's loopback interface, and yield its port."""

    def accept_clients() -> None:
        with suppress(OSError):
            while True:
                relay.start_task(serve_proxy_client(server.accept()[0], egress))

    relay, server = Relay(), socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    server.setblocking(False)
    asyncio.get_running_loop().add_reader(server, accept_clients)
    try:
        yield server.getsockname()[1]
    finally:
        relay.close_socket(server)
        await relay.close()
