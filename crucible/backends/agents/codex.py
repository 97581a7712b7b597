"""The Codex backend: command line, state directory and billing account."""

import tomllib
from pathlib import Path

from crucible.backends.agents.cloud_accounts import build_cloud_account
from crucible.backends.agents.codex_sandbox import build_cache_variables
from crucible.backends.agents.codex_session import CodexSession
from crucible.backends.agents.mcp_config import list_unrequested_servers
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import (
    BillingAccount,
    EnvironmentVariables,
    LaunchSpec,
    SubprocessBackend,
    find_api_key_account,
    get_directory_from_env,
    list_settings_paths,
    read_settings_file,
)
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.config.stations import Station
from crucible.processes import ChildProcess
from crucible.utils.json import Json

_KEY_VARIABLES = ("CODEX_API_KEY", "OPENAI_API_KEY")
_VOLATILE_STATE_GLOBS = (
    *("tmp/", ".tmp/", "log/", "shell_snapshots/", "installation_id"),
    *("*locks*", "*.sqlite*", "*.jsonl", "*cache*"),
)
_USER_SETTINGS_PATHS = (
    *("config.toml", "AGENTS.md", "rules/", "skills/", "plugins/", "packages/", "agents/", "prompts/"),
)


class CodexBackend(SubprocessBackend):
    title = "Codex"
    program = "codex"
    install_hint = "Run: npm install -g @openai/codex"
    login_hint = (
        "Run `codex login`, or export OPENAI_API_KEY. On Linux, the sandbox hides a keyring, "
        'so `cli_auth_credentials_store` must be "file".'
    )

    def find_account(self, station: Station, env: EnvironmentVariables) -> BillingAccount | None:
        settings = _read_codex_config(env)
        provider_name = settings.get("model_provider", "openai")
        provider = settings.get("model_providers", {}).get(provider_name, {})
        if provider_name == "amazon-bedrock":
            return build_cloud_account("Amazon Bedrock", env)
        if provider_name != "openai" and not provider.get("requires_openai_auth"):
            names = (provider.get("env_key"), *provider.get("env_http_headers", {}).values())
            return BillingAccount(f"its provider {provider_name}", tuple(filter(None, names)))
        login = read_settings_file(self.get_login_path(env))
        if login or settings.get("cli_auth_credentials_store") in ("keyring", "auto"):
            kind = "an API account" if login.get("OPENAI_API_KEY") and not login.get("tokens") else "ChatGPT"
            return BillingAccount(f"its own login ({kind})")
        return find_api_key_account(env, *_KEY_VARIABLES)

    def list_readable_paths(self, env: EnvironmentVariables) -> list[Path]:
        return list_settings_paths(env, "CODEX_")

    def get_login_path(self, env: EnvironmentVariables) -> Path:
        return _get_codex_home(env) / "auth.json"

    def get_state_directories(self, env: EnvironmentVariables) -> list[StateDirectory]:
        has_tokens = bool(read_settings_file(self.get_login_path(env)).get("tokens"))
        return [
            StateDirectory(
                _get_codex_home(env),
                persistent=("crucible/",),
                conversations=("sessions/",),
                volatile=_VOLATILE_STATE_GLOBS,
                settings=_USER_SETTINGS_PATHS,
                private=("*.jsonl", "*.sqlite", "archived_sessions"),
                login=("*auth.json*", ".tmp*") if has_tokens else (),
            )
        ]

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        if not config.station.allows_any_tool("shell"):
            setting = f"stations.{config.station_name}.options.tools"
            raise AttemptError(
                "unsupported",
                f"{setting} excludes shell, which is how Codex reads files.",
                remedy=f"Add shell to {setting}, or use another backend.",
            )
        arguments, variables = ["app-server"], {}
        for name in list_unrequested_servers(_read_codex_config(env).get("mcp_servers"), config.mcp):
            if "." not in name:  # `-c` would split it into several keys.
                arguments += ["-c", f"mcp_servers.{name}.enabled=false"]
        if self._find_api_key(config.station, env):  # Logging in with the key must not store credentials.
            arguments += ["-c", 'cli_auth_credentials_store="ephemeral"']
        if config.is_sandboxed:  # SQLite needs a writable directory, and the default one contains settings.
            variables["CODEX_SQLITE_HOME"] = str(_get_codex_home(env) / "crucible")
        elif config.settings.sandbox.enabled:
            variables |= build_cache_variables(config)
        return LaunchSpec(arguments, variables, can_prewarm=True)

    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        await CodexSession(child, attempt).run_session(
            self._find_api_key(attempt.config.station, attempt.env)
        )

    def _find_api_key(self, station: Station, env: EnvironmentVariables) -> str | None:
        """Return the API key to log in with. The app server does not read keys from its environment."""
        account = self.find_account(station, env)
        if account and account == find_api_key_account(env, *_KEY_VARIABLES):
            return env[account.key_variables[0]]
        return None


def _get_codex_home(env: EnvironmentVariables) -> Path:
    return get_directory_from_env(env, "CODEX_HOME", ".codex")


def _read_codex_config(env: EnvironmentVariables) -> Json:
    try:
        return tomllib.loads((_get_codex_home(env) / "config.toml").read_text("utf-8-sig"))
    except OSError, ValueError:  # Codex reports an invalid config itself.
        return {}
