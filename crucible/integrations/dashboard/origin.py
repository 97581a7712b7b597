"""Rejects requests from other origins, including those that use DNS rebinding."""

import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from crucible.errors import UsageError

_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")  # Any port, to support `ssh -L`.
_ORIGIN_PATTERN = re.compile(r"https?://[a-z0-9.-]+(:\d+)?")


def parse_origin(url: str) -> str:
    """Return `url` as a browser sends it in the Origin header."""
    origin = url.lower().removesuffix("/")
    if not _ORIGIN_PATTERN.fullmatch(origin):
        raise UsageError(
            f"--origin {url} is not an origin.", "Use the form https://HOST or http://HOST:PORT."
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def require_own_origin(app: ASGIApp, proxy_origin: str | None) -> ASGIApp:
    """Wrap `app`. A reverse proxy at `proxy_origin` may send its own Host header or the loopback one."""

    def list_allowed_origins(host: str) -> list[str]:
        is_loopback = bool(_LOOPBACK_HOST_PATTERN.fullmatch(host))
        origins = [f"http://{host}"] if is_loopback else []
        if proxy_origin and (is_loopback or host == proxy_origin.partition("://")[2]):
            origins.append(proxy_origin)
        return origins

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origins = list_allowed_origins(headers.get("host", ""))
        if origins and headers.get("origin") in (None, *origins):
            await app(scope, receive, send)
        else:
            message = "The Host and Origin headers must name 127.0.0.1, localhost or the value of --origin.\n"
            await PlainTextResponse(message, 403)(scope, receive, send)

    return handle_request
