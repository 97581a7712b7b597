"""Lists the models of an OpenAI-compatible server whose URL the operator entered."""

import re
from urllib.parse import urlsplit

import httpx2
from pydantic import BaseModel, ValidationError

from crucible.errors import CrucibleError
from crucible.providers.accounts import validate_url

_REQUEST_TIMEOUT_SECONDS = 10


class ApiKeyRequiredError(CrucibleError):
    """The server rejected the request with HTTP 401 or 403."""


class DiscoveredModel(BaseModel):
    id: str
    max_model_len: int | None = None  # vLLM's field for the context window.


class _ModelListResponse(BaseModel):
    data: list[DiscoveredModel] | None


def normalize_base_url(text: str) -> str:
    """Convert user input to a base URL: `localhost:11434` becomes `http://localhost:11434/v1`."""
    url = validate_url(text if "://" in text else f"http://{text}", "The server address")
    url = re.sub("/(chat/completions|models)$", "", url.rstrip("/"))
    return url if urlsplit(url).path else f"{url}/v1"


async def discover_models(base_url: str, api_key: str) -> list[DiscoveredModel]:
    """Return the server's models, or an empty list if its response is not a model list.

    Proxies and redirects are disabled, so that `api_key` is sent only to `base_url`.
    """
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        async with httpx2.AsyncClient(timeout=_REQUEST_TIMEOUT_SECONDS, trust_env=False) as client:
            response = await client.get(f"{base_url}/models", headers=headers)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = str(error).rstrip(".") or "the request timed out"
        raise CrucibleError(
            f"Cannot connect to {base_url}: {reason}.", "Start the server, or correct the URL."
        ) from None
    if response.status_code in (401, 403):
        raise ApiKeyRequiredError(
            "The server rejected the API key." if api_key else "The server requires an API key."
        )
    try:
        return _ModelListResponse.model_validate_json(response.content).data or []
    except ValidationError:
        return []
