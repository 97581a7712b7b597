"""The OpenCode backend, which uses ACP."""

import json
import re
import secrets
from functools import cache, reduce
from pathlib import Path

from crucible.backends.agents.acp import AcpBackend
from crucible.backends.agents.acp_profile import AcpProfile
from crucible.backends.agents.cloud_accounts import build_cloud_account
from crucible.backends.agents.mcp_config import list_disabled_tools, list_unrequested_servers
from crucible.backends.agents.opencode_database import (
    DEFAULT_DATABASE_NAME,
    prepare_station_database,
    read_session_usage,
)
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import (
    BillingAccount,
    EnvironmentVariables,
    LaunchSpec,
    ToolTable,
    find_api_key_account,
    get_directory_from_env,
    list_denied_tools,
    list_settings_paths,
    parse_settings,
    read_settings_file,
)
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.repository_trust import can_load_settings, find_instructions_file, has_any_path
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.config.layers import merge_settings
from crucible.config.paths import expand_home
from crucible.config.stations import Station
from crucible.domain.usage import Usage
from crucible.utils.json import Json

_CONFIG_FILE_NAMES = ("opencode.json", "opencode.jsonc")
_REPOSITORY_SETTINGS_PATHS = (".opencode", *_CONFIG_FILE_NAMES)
_READ_ONLY_PERMISSIONS = ("read", "glob", "grep", "list", "lsp", "skill", "todowrite", "external_directory")
_PERMISSIONS: ToolTable = {
    **dict.fromkeys(("read", "lsp"), ("read",)),
    **dict.fromkeys(("websearch", "codesearch"), ("web_search",)),
    "grep": ("grep",),
    "glob": ("glob",),
    "list": ("read", "glob"),
    "edit": ("edit", "write"),
    "bash": ("shell",),
    "webfetch": ("web_fetch",),
    "skill": ("skill",),
    "task": (),
}
_KEY_VARIABLES_BY_PROVIDER = {
    "anthropic": ("ANTHROPIC_API_KEY",),
    "openai": ("OPENAI_API_KEY",),
    "google": ("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY", "GOOGLE_API_KEY"),
    "openrouter": ("OPENROUTER_API_KEY",),
    "opencode": ("OPENCODE_API_KEY",),
}
_CLOUD_PROVIDERS = {
    "amazon-bedrock": "Amazon Bedrock",
    "google-vertex": "Vertex AI",
    "google-vertex-anthropic": "Vertex AI",
    "azure": "Microsoft Foundry",
}


def _read_session_usage(attempt: DispatchAttempt) -> Usage | None:
    """Over ACP, OpenCode reports only the tokens of a turn's last model call, and no cost until it ends."""
    return read_session_usage(_get_database_path(attempt.env), attempt.session_id)


def _reject_implicit_free_model(attempt: DispatchAttempt) -> None:
    """Reject the free hosted model that OpenCode selects without a login: the operator did not choose it."""
    station = attempt.config.station
    if attempt.model.startswith("opencode/") and not OpenCodeBackend().find_account(station, attempt.env):
        setting = f"stations.{attempt.config.station_name}.model"
        raise AttemptError("not_logged_in", f"To use the free model instead, set {setting}={attempt.model}.")


class OpenCodeBackend(AcpBackend):
    title = "OpenCode"
    program = "opencode"
    install_hint = "Run: npm install -g opencode-ai"
    login_hint = "Run: opencode auth login"
    unsupported_settings = ("sandbox.network=false",)
    profile = AcpProfile(
        supports_steering=True,
        read_session_usage=_read_session_usage,
        validate_session=_reject_implicit_free_model,
        stderr_retry_pattern=r'"stream error".* small=false .*error="(?:AI_\w+: )?(.*)"',
    )

    def find_account(self, station: Station, env: EnvironmentVariables) -> BillingAccount | None:
        logins = read_settings_file(self.get_login_path(env))
        settings = _read_user_settings(env)
        provider = str(station.model or settings.get("model") or "").partition("/")[0]
        if provider in logins or (logins and not provider):
            return BillingAccount(f"its own login ({provider or ', '.join(logins)})")
        if provider in _CLOUD_PROVIDERS:
            return build_cloud_account(_CLOUD_PROVIDERS[provider], env)
        if provider and provider not in _KEY_VARIABLES_BY_PROVIDER:
            return BillingAccount(f"its provider {provider}", _find_credential_variables(settings, provider))
        for name, key_variables in _KEY_VARIABLES_BY_PROVIDER.items():
            if provider in ("", name) and (account := find_api_key_account(env, *key_variables)):
                return account
        return BillingAccount("no account (a free model)") if provider == "opencode" else None

    def get_login_path(self, env: EnvironmentVariables) -> Path:
        return _get_data_directory(env) / "auth.json"

    def list_readable_paths(self, env: EnvironmentVariables) -> list[Path]:
        """OpenCode also loads Claude Code's instructions and skills, and the files that its config names."""
        layers = [read_settings_file(_get_config_directory(env) / name) for name in _CONFIG_FILE_NAMES]
        names = [
            "~/.claude/CLAUDE.md",
            "~/.claude/skills",
            *re.findall(r"\{file:([~/][^}]+)}", json.dumps(layers)),
        ]
        return [*list_settings_paths({**env, "OPENCODE_DB": ""}, "OPENCODE_"), *map(expand_home, names)]

    def get_state_directories(self, env: EnvironmentVariables) -> list[StateDirectory]:
        state_directory = get_directory_from_env(env, "XDG_STATE_HOME", ".local/state") / "opencode"
        cache_directory = get_directory_from_env(env, "XDG_CACHE_HOME", ".cache") / "opencode"
        return [
            StateDirectory(
                _get_data_directory(env),
                persistent=("auth.json", "mcp-auth.json"),  # OpenCode writes these in place.
                conversations=("log/", "plans/", "tool-output/"),
                settings=("bin", "repos"),
                private=("*.db*", "storage", "snapshot", "worktree", "project"),
            ),
            # SQLite creates files next to the database, so its whole directory is writable.
            StateDirectory(_get_database_path(env).parent, persistent=("./",)),
            StateDirectory(
                _get_config_directory(env),
                settings=(*_CONFIG_FILE_NAMES, "plugin", "plugins", "tool", "tools"),
            ),
            StateDirectory(state_directory, volatile=("locks",)),
            StateDirectory(cache_directory, settings=("bin", "packages")),
        ]

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        settings: Json = {"snapshot": False, "agent": {"title": {"disable": True}}}
        variables = {
            "OPENCODE_SERVER_PASSWORD": env.get("OPENCODE_SERVER_PASSWORD") or _get_server_password()
        }
        if config.is_sandboxed and "OPENCODE_DB" not in config.station.env:
            variables["OPENCODE_DB"] = str(prepare_station_database(config))
        mcp_rules = {f"{server}_{tool}": "deny" for server, tool in list_disabled_tools(config.mcp)}
        agent_rules = dict.fromkeys(list_denied_tools(config.station, _PERMISSIONS), "deny")
        if config.is_plan_mode:  # The built-in agent `plan` allows shell writes.
            allowed = [*_READ_ONLY_PERMISSIONS, *(f"{name}_*" for name in config.mcp)]
            if config.is_sandboxed and not config.is_offline:
                allowed.append("webfetch")
            agent_rules = {"*": "deny", **dict.fromkeys(allowed, "allow"), **mcp_rules, **agent_rules}
        elif not config.is_auto_approved:
            user_rules = _parse_json_variable(env, "OPENCODE_PERMISSION")
            rules = merge_settings({"edit": "ask", "bash": "ask"}, user_rules)
            variables["OPENCODE_PERMISSION"] = json.dumps(rules)
        if agent_rules:  # A custom agent's rules take precedence over all others.
            settings["agent"]["station"] = {"mode": "primary", "permission": agent_rules}
            settings["default_agent"] = "station"
        if mcp_rules:
            settings["permission"] = mcp_rules
        if unrequested_names := list_unrequested_servers(_read_user_settings(env).get("mcp"), config.mcp):
            settings["mcp"] = {name: {"enabled": False} for name in unrequested_names}
        user_settings = _parse_json_variable(env, "OPENCODE_CONFIG_CONTENT")
        if not can_load_settings(config.environment, _REPOSITORY_SETTINGS_PATHS):
            variables["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
            if instructions_path := find_instructions_file(config.environment, "AGENTS.md"):
                settings["instructions"] = [*user_settings.get("instructions", ()), str(instructions_path)]
        variables["OPENCODE_CONFIG_CONTENT"] = json.dumps(merge_settings(user_settings, settings))
        can_prewarm = not has_any_path(config.environment, _REPOSITORY_SETTINGS_PATHS)
        return LaunchSpec(["acp", "--print-logs", "--log-level=ERROR"], variables, can_prewarm)


def _read_user_settings(env: EnvironmentVariables) -> Json:
    layers = [read_settings_file(_get_config_directory(env) / name) for name in _CONFIG_FILE_NAMES]
    return reduce(merge_settings, [*layers, parse_settings(env.get("OPENCODE_CONFIG_CONTENT", ""))])


def _find_credential_variables(settings: Json, provider: str) -> tuple[str, ...]:
    """Return the variables that may hold a provider's key. `baseURL` is not a secret."""
    options = settings.get("provider", {}).get(provider, {}).get("options", {})
    names = re.findall(r"\{env:(\w+)}", json.dumps({**options, "baseURL": None}))
    prefix = provider.upper().replace("-", "_")  # Built-in providers read variables such as GROQ_API_KEY.
    return (*names, f"{prefix}_API_KEY", f"{prefix.removesuffix('AI').rstrip('_')}_API_KEY")


def _get_data_directory(env: EnvironmentVariables) -> Path:
    return get_directory_from_env(env, "XDG_DATA_HOME", ".local/share") / "opencode"


def _get_database_path(env: EnvironmentVariables) -> Path:
    return _get_data_directory(env) / (env.get("OPENCODE_DB") or DEFAULT_DATABASE_NAME)


def _get_config_directory(env: EnvironmentVariables) -> Path:
    return get_directory_from_env(env, "XDG_CONFIG_HOME", ".config") / "opencode"


@cache
def _get_server_password() -> str:
    """Return a random password for OpenCode's local port, through which any user could run commands."""
    return secrets.token_hex(16)


def _parse_json_variable(env: EnvironmentVariables, name: str) -> Json:
    text = env.get(name, "").strip()
    if not (value := parse_settings(text)) and text.strip("{} \n"):
        remedy = f"Set {name} to a JSON object, or unset it."
        raise AttemptError("unsupported", f"Cannot extend {name}: it is not valid JSON.", remedy=remedy)
    return value
