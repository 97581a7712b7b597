"""Selects the credential for a ticket's API. A token is sent only to the base URL that it is set for."""

import base64
import os
from urllib.parse import urlsplit

from crucible.config.interpolation import interpolate_text
from crucible.config.schema import Config
from crucible.errors import ConfigError
from crucible.forges.api_client import ApiClient
from crucible.forges.cli_clients import FORGE_CLIS, GH, GLAB, ForgeCliClient
from crucible.forges.transports import CliApiClient, HttpApiClient
from crucible.integrations.trackers.references import (
    PUBLIC_BASE_URLS,
    TicketReference,
    TrackerName,
    get_configured_base_url,
    get_forge_base_url,
    has_trusted_base_url,
)
from crucible.utils.redaction import register_secret

_TOKEN_VARIABLES: dict[TrackerName, tuple[str, ...]] = {
    "github": ("GH_TOKEN", "GITHUB_TOKEN"),
    "gitlab": ("GITLAB_TOKEN",),
    "gitea": ("GITEA_TOKEN",),
    "jira": ("JIRA_API_TOKEN",),
    "linear": ("LINEAR_API_KEY",),
}
_API_PATHS: dict[TrackerName, str] = {
    "github": "/api/v3",
    "gitlab": "/api/v4",
    "gitea": "/api/v1",
    "jira": "/rest/api/2",
    "linear": "",
}


def create_api_client(reference: TicketReference, config: Config) -> ApiClient:
    """Authenticate with a token if there is one, else with the forge CLI's login, else not at all."""
    tracker, base_url = reference.tracker, reference.base_url
    has_configured_url = get_configured_base_url(tracker, config) is not None
    if has_trusted_base_url(reference, config):
        remedy = f"Set trackers.{tracker}.token to a token with the required permissions."
        if tracker == "jira":
            remedy += " For Jira Cloud, also set trackers.jira.user to your email address."
        if token := _resolve_token(reference, config, has_configured_url):
            return HttpApiClient(_build_api_url(reference), _build_headers(tracker, token, config), remedy)
    else:
        remedy = f"Crucible sends no token to {base_url}. If you trust it, set trackers.{tracker}.url to it."
    if tracker in FORGE_CLIS and base_url.startswith("https://"):
        host = urlsplit(base_url).hostname or ""
        cli_client = ForgeCliClient(FORGE_CLIS[tracker], host, ignore_env_tokens=has_configured_url)
        if cli_client.is_logged_in():
            return CliApiClient(cli_client)
        remedy = f"{remedy} Or run: {cli_client.login_command}"
    if tracker == "linear":
        raise ConfigError("No Linear API key is configured.", "Set $LINEAR_API_KEY or trackers.linear.token.")
    return HttpApiClient(_build_api_url(reference), {}, remedy)


def _resolve_token(reference: TicketReference, config: Config, has_configured_url: bool) -> str:
    tracker = reference.tracker
    settings = config.trackers.get(tracker)
    if settings and settings.token:
        return interpolate_text(settings.token, f"trackers.{tracker}.token").strip()
    if tracker == "gitea" and config.delivery.token and reference.base_url == get_forge_base_url(config):
        return interpolate_text(config.delivery.token, "delivery.token").strip()
    variables = _TOKEN_VARIABLES[tracker]
    if tracker == "github" and reference.base_url != PUBLIC_BASE_URLS["github"]:
        variables = GH.token_variables
    is_public_gitlab = tracker == "gitlab" and not has_configured_url
    if is_public_gitlab and not ForgeCliClient(GLAB, "gitlab.com").can_use_env_tokens():
        return ""
    return next(filter(None, map(os.environ.get, variables)), "").strip()


def _build_headers(tracker: TrackerName, token: str, config: Config) -> dict[str, str]:
    register_secret(token)
    settings = config.trackers.get(tracker)
    if tracker == "jira" and settings and settings.user:  # Jira Cloud. Data Center uses a bearer token.
        credentials = f"{interpolate_text(settings.user, 'trackers.jira.user')}:{token}"
        return {"Authorization": f"Basic {register_secret(base64.b64encode(credentials.encode()).decode())}"}
    if tracker == "linear" and not token.startswith("lin_oauth_"):
        return {"Authorization": token}
    scheme = "token" if tracker == "gitea" else "Bearer"
    return {"Authorization": f"{scheme} {token}"}


def _build_api_url(reference: TicketReference) -> str:
    base_url = reference.base_url
    has_api_subdomain = base_url == PUBLIC_BASE_URLS["github"] or base_url.endswith(".ghe.com")
    if reference.tracker == "github" and has_api_subdomain:
        return base_url.replace("://", "://api.")
    return base_url + _API_PATHS[reference.tracker]
