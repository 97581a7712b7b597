"""Selects the client for a git remote: `gh` for GitHub, `glab` for GitLab, HTTP for Gitea and Forgejo."""

import os
from dataclasses import replace
from urllib.parse import urlsplit

from crucible.config.interpolation import interpolate_text
from crucible.config.schema import Delivery, ForgeKind
from crucible.errors import ConfigError
from crucible.forges.cli_clients import FORGE_CLIS, ForgeCliClient
from crucible.forges.remotes import (
    PUBLIC_HOSTS,
    GitRemote,
    RemoteAddress,
    choose_remotes,
    find_remote_address,
    parse_remote_url,
)
from crucible.forges.response_cache import ResponseCache
from crucible.forges.types import (
    Forge,
    ForgeCheckFailure,
    Fork,
    PullRequest,
    PullRequestStatus,
    ReviewComment,
    UnknownForgeError,
    UnusableForgeError,
)
from crucible.git.command import Git
from crucible.utils.redaction import register_secret
lazy from crucible.forges.base import HostedForge
lazy from crucible.forges.gitea import Gitea
lazy from crucible.forges.github import GitHub
lazy from crucible.forges.gitlab import GitLab
lazy from crucible.forges.transports import CliApiClient, HttpApiClient

__all__ = [
    "Forge",
    "ForgeCheckFailure",
    "PullRequest",
    "PullRequestStatus",
    "ReviewComment",
    "find_forge",
    "require_forge",
]


def find_forge(git: Git, delivery: Delivery, branch: str) -> Forge | None:
    """Return the forge for `branch`, or None if it has none. Makes no network request.

    Raises UnusableForgeError if there is a forge, but its CLI or its token is missing.
    """
    try:
        return require_forge(git, delivery, branch)
    except UnknownForgeError:
        return None


def require_forge(git: Git, delivery: Delivery, branch: str, cache: ResponseCache | None = None) -> Forge:
    """Return the forge for `branch`, or raise UnusableForgeError. Polls share responses through `cache`."""
    remote, push_remote = choose_remotes(git, delivery, branch)
    address = _find_address(git, delivery, remote)
    if address is None:
        raise UnknownForgeError(
            f"Cannot open a pull request: remote {remote.name} is not hosted on a forge.",
            "Choose another delivery.mode.",
        )
    kind = PUBLIC_HOSTS.get(address.host) or delivery.forge or _detect_kind(address.host)
    if kind is None:
        raise UnknownForgeError(
            f"Cannot determine the forge type of {address.host}.",
            "Log in to it with gh or glab. For Gitea or Forgejo, set delivery.forge and delivery.forge_url.",
        )
    forge = (
        _create_gitea_forge(remote.name, address, delivery)
        if kind == "gitea"
        else _create_cli_forge(kind, remote.name, address)
    )
    forge.api.cache = cache or forge.api.cache
    push_address = address if push_remote == remote else _find_address(git, delivery, push_remote)
    if push_address and push_address.host == address.host and push_address.path != address.path:
        path_prefix = address.path.removesuffix(forge.repository)
        return replace(forge, fork=Fork(push_remote.name, push_address.path.removeprefix(path_prefix)))
    if delivery.push_remote and (push_address is None or push_address.host != address.host):
        raise ConfigError(f"delivery.push_remote={push_remote.name} is not a fork on {address.host}.")
    return forge


def _find_address(git: Git, delivery: Delivery, remote: GitRemote) -> RemoteAddress | None:
    address = find_remote_address(git, remote)
    if address and address.host not in PUBLIC_HOSTS and delivery.forge_url:
        return _replace_base_url(address, resolve_base_url(delivery.forge_url, "delivery.forge_url"))
    return address


def resolve_base_url(value: str, key: str) -> str:
    """Interpolate and validate the URL `value` of config setting `key`, and strip any trailing slash."""
    url = interpolate_text(value, key).strip().rstrip("/")
    address = parse_remote_url(f"{url}/-")
    if address is None or not url.lower().startswith(("http://", "https://")):
        raise ConfigError(f"{key} is not an HTTP or HTTPS URL.", "Use the form https://HOST.")
    return f"{address.base_url}/{address.path}".removesuffix("/-")


def _replace_base_url(address: RemoteAddress, base_url: str) -> RemoteAddress:
    path_prefix = urlsplit(base_url).path.lstrip("/")
    return RemoteAddress(base_url, address.path.removeprefix(f"{path_prefix}/"))


def _detect_kind(host: str) -> ForgeKind | None:
    """Return the kind of the CLI whose host variable names `host`, or that is logged in to it."""
    clients = {kind: ForgeCliClient(cli, host) for kind, cli in FORGE_CLIS.items()}
    return next(
        (kind for kind, item in clients.items() if item.can_use_env_tokens() or item.is_logged_in()), None
    )


def _create_cli_forge(kind: ForgeKind, remote: str, address: RemoteAddress) -> HostedForge:
    client = ForgeCliClient(FORGE_CLIS[kind], address.host)
    if not client.is_installed:
        raise UnusableForgeError(
            f"A pull request on {client.host} requires {client.cli.name}, which is not installed.",
            f"Install it, then run: {client.login_command}",
        )
    if not client.is_logged_in():
        raise UnusableForgeError(
            f"{client.cli.name} is not logged in to {client.host}.", f"Run: {client.login_command}"
        )
    forge_class = GitHub if kind == "github" else GitLab
    return forge_class(remote, CliApiClient(client), address.path)


def _create_gitea_forge(remote: str, address: RemoteAddress, delivery: Delivery) -> HostedForge:
    # Otherwise a user-level delivery.forge would send the token to the host of any cloned repository.
    if not delivery.forge_url:
        raise ConfigError(
            "The Gitea token is sent only to delivery.forge_url, which is not set.",
            f"If {address.base_url} is your Gitea server, set delivery.forge_url to that URL.",
        )
    token = (
        interpolate_text(delivery.token, "delivery.token")
        if delivery.token
        else os.environ.get("GITEA_TOKEN", "")
    )
    remedy = "Set $GITEA_TOKEN or delivery.token to a token with repository and issue write access."
    if not token.strip():
        raise UnusableForgeError(f"No token is configured for {address.host}.", remedy)
    *path_prefix, owner, name = ["", *address.path.split("/")]  # Gitea may be served under a URL subpath.
    headers = {"Authorization": f"token {register_secret(token.strip())}"}
    api = HttpApiClient(f"{address.base_url}{'/'.join(path_prefix)}/api/v1", headers, remedy)
    return Gitea(remote, api, f"{owner}/{name}")
