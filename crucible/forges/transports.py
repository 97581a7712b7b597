"""Sends API requests over HTTP, or through `gh api` or `glab api`."""

import json
import re
import ssl
from collections.abc import Mapping
from functools import cache
from urllib.parse import urlsplit

lazy import httpx2

from crucible.forges.api_client import ApiClient, ApiResponse, ForgeApiError, format_error_detail
from crucible.forges.cli_clients import ForgeCliClient

_MAX_REDIRECTS = 3
_REQUEST_TIMEOUT_SECONDS = 30
# Recent versions of gh require this flag to print a log with ANSI colours. Older versions reject it.
_ALLOW_ESCAPES_FLAG = "--allow-escape-sequences"


class HttpApiClient(ApiClient):
    """Sends requests directly, using the proxy and certificate settings in the environment."""

    def __init__(self, base_url: str, headers: Mapping[str, str], auth_remedy: str) -> None:
        super().__init__(urlsplit(base_url).netloc.rpartition("@")[2], auth_remedy)
        self._base_url = base_url
        self._headers = {"Accept": "application/json", "User-Agent": "crucible", **headers}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ForgeApiError(
                f"The token for {self.host} contains a non-ASCII or control character.", auth_remedy
            )

    def _send_once(self, method: str, path: str, body: object, headers: Mapping[str, str]) -> ApiResponse:
        try:
            with httpx2.Client(
                headers={**self._headers, **headers},
                timeout=_REQUEST_TIMEOUT_SECONDS,
                verify=_get_ssl_context(),
            ) as client:
                response = client.request(method, f"{self._base_url}/{path}", json=body)
                for _ in range(_MAX_REDIRECTS):
                    if not (redirect_url := _get_same_origin_redirect(response)):
                        break
                    response = client.request(method, redirect_url, json=body)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            raise ForgeApiError(
                f"Cannot reach {self.host}: {str(error).rstrip('.')}.",
                "Check the URL, the network, and the proxy and certificate variables.",
            ) from None
        return ApiResponse(response.status_code, dict(response.headers), response.text)


class CliApiClient(ApiClient):
    """Sends requests through `gh api` or `glab api`. A body is passed as JSON on stdin, never in argv."""

    def __init__(self, cli_client: ForgeCliClient) -> None:
        super().__init__(cli_client.host, f"Run: {cli_client.login_command}")
        self._cli_client = cli_client

    def _send_once(self, method: str, path: str, body: object, headers: Mapping[str, str]) -> ApiResponse:
        args = ["api", "--hostname", self.host, "--method", method, "--include"]
        args += [*("--header", f"{name}: {value}") for name, value in headers.items()]
        stdin = b""
        if body is not None:
            args += ["--header", "Content-Type: application/json", "--input", "-"]
            stdin = json.dumps(body).encode()
        result = self._cli_client.run_command(*args, path, stdin=stdin)
        if method == "GET" and _ALLOW_ESCAPES_FLAG.encode() in result.stderr:
            result = self._cli_client.run_command(*args, _ALLOW_ESCAPES_FLAG, path)
        header_block, *body_parts = re.split(
            r"\r?\n\r?\n", result.stdout.decode(errors="replace"), maxsplit=1
        )
        status_match = re.match(r"HTTP/[\d.]+ (\d{3})", header_block)
        if status_match is None or (result.returncode and int(status_match[1]) < 300):
            detail = format_error_detail(result.stderr.decode(errors="replace"))
            raise ForgeApiError(
                f"{self._cli_client.cli.name} received no complete response from {self.host}: {detail}"
            )
        header_fields = (line.partition(":") for line in header_block.splitlines()[1:])
        response_headers = {name.lower(): value.strip() for name, _, value in header_fields}
        return ApiResponse(int(status_match[1]), response_headers, "".join(body_parts))


@cache
def _get_ssl_context() -> ssl.SSLContext:
    """Return a shared SSL context, because loading CA certificates takes longer than most requests."""
    return httpx2.create_ssl_context()


def _get_same_origin_redirect(response: httpx2.Response) -> httpx2.URL | None:
    """Return the redirect URL if it has the same origin, as it does for a renamed repository.

    A write never follows 302 or 303, which login pages use.
    """
    request, redirect = response.request, response.next_request
    if redirect is None or (request.method != "GET" and response.status_code in (302, 303)):
        return None
    is_same_origin = (redirect.url.scheme, redirect.url.netloc) == (request.url.scheme, request.url.netloc)
    return redirect.url if is_same_origin else None
