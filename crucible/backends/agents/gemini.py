"""The Gemini CLI backend, which uses ACP."""

import json
from pathlib import Path

from crucible.backends.agents.acp import AcpBackend
from crucible.backends.agents.acp_profile import AcpProfile
from crucible.backends.agents.cloud_accounts import build_cloud_account
from crucible.backends.agents.mcp_config import list_disabled_tools
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import (
    BillingAccount,
    EnvironmentVariables,
    LaunchSpec,
    ToolTable,
    find_api_key_account,
    format_flags,
    get_directory_from_env,
    list_denied_tools,
    list_settings_paths,
    read_settings_file,
)
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.repository_trust import can_load_settings, find_instructions_file, has_any_path
from crucible.backends.sandbox.config_files import store_text
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.config.stations import Station
from crucible.processes import ChildProcess
from crucible.prompts import load_prompt

_REPOSITORY_SETTINGS_PATHS = (".gemini", ".env")  # `.env` can set any variable, including the API URL.
_USER_SETTINGS_PATHS = (
    *("settings.json", "trustedFolders.json", "extensions/", "policies/", "commands/", "skills/", "agents/"),
    "tmp/bin/",
)
_DENY_RULE = '[[rule]]\ntoolName = {}\ndecision = "deny"\npriority = 999\n'
_TOOLS: ToolTable = {
    **dict.fromkeys(("read_file", "read_many_files"), ("read",)),
    **dict.fromkeys(("run_shell_command", "list_background_processes", "read_background_output"), ("shell",)),
    "grep_search": ("grep",),
    "glob": ("glob",),
    "list_directory": ("read", "glob"),
    "replace": ("edit",),
    "write_file": ("write",),
    "web_fetch": ("web_fetch",),
    "google_web_search": ("web_search",),
    "activate_skill": ("skill",),
    "invoke_agent": (),
}
_KEY_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_API_KEY")


class GeminiBackend(AcpBackend):
    title = "Gemini CLI"
    program = "gemini"
    install_hint = "Run: npm install -g @google/gemini-cli"
    login_hint = "Run `gemini` once to log in, or export GEMINI_API_KEY."
    unsupported_settings = ("sandbox.network=false", "options.effort")
    profile = AcpProfile(
        launch_settings=("model",),
        reports_usage_per_call=True,
        text_retry_pattern=r"(?s)\[Retry \d+/\d+\] (.*)\. Retrying in ",
    )

    def find_account(self, station: Station, env: EnvironmentVariables) -> BillingAccount | None:
        match read_settings_file(_get_gemini_home(env) / "settings.json"):
            case {"security": {"auth": {"selectedType": "gemini-api-key"}}}:
                return find_api_key_account(env, *_KEY_VARIABLES)
            case {"security": {"auth": {"selectedType": "vertex-ai"}}}:
                if env.get("GOOGLE_CLOUD_PROJECT"):
                    return build_cloud_account("Vertex AI", env)
                return BillingAccount("Vertex AI", ("GOOGLE_API_KEY",))
            case {"security": {"auth": {"selectedType": str()}}}:
                return BillingAccount("its own login (a Google account)")
        if self.get_login_path(env).exists():
            return BillingAccount("its own login (a Google account)")
        return find_api_key_account(env, *_KEY_VARIABLES)

    def get_login_path(self, env: EnvironmentVariables) -> Path:
        return _get_gemini_home(env) / "oauth_creds.json"

    def list_readable_paths(self, env: EnvironmentVariables) -> list[Path]:
        return list_settings_paths(env, "GEMINI_")

    def get_state_directories(self, env: EnvironmentVariables) -> list[StateDirectory]:
        return [
            StateDirectory(
                _get_gemini_home(env),
                conversations=("tmp/", "history/"),
                volatile=("projects.json*", "state.json", "google_accounts.json"),
                settings=_USER_SETTINGS_PATHS,
                login=("*oauth_creds.json*",) if self.get_login_path(env).exists() else (),
            )
        ]

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        is_trusted = can_load_settings(config.environment, _REPOSITORY_SETTINGS_PATHS)
        if config.mcp and not is_trusted:
            raise AttemptError(
                "unsupported",
                "It starts MCP servers only if the repository's .gemini and .env are trusted.",
                remedy="Review those files, then run: crucible trust",
            )
        flags = {
            "model": config.station.model,
            "approval-mode": "default",
            "admin-policy": Path(__file__).with_name(f"gemini-{config.station.mode}.toml"),
            "allowed-mcp-server-names": ",".join(config.mcp) or "none",
        }
        variables = {
            "GEMINI_CLI_TRUST_WORKSPACE": str(is_trusted).lower(),
            "GEMINI_CLI_NO_RELAUNCH": "true",  # Otherwise the CLI starts twice.
            "NO_BROWSER": "true",  # Otherwise it waits for a browser if its login has expired.
        }
        if "GOOGLE_API_KEY" in env and "GEMINI_API_KEY" not in env:
            variables["GEMINI_API_KEY"] = env["GOOGLE_API_KEY"]
        can_prewarm = not has_any_path(config.environment, _REPOSITORY_SETTINGS_PATHS)
        arguments = ["--acp", *format_flags(flags)]
        rules = [_DENY_RULE.format(json.dumps(name)) for name in list_denied_tools(config.station, _TOOLS)]
        rules += (
            f"{_DENY_RULE.format(json.dumps(tool))}mcpName = {json.dumps(server)}\n"
            for server, tool in list_disabled_tools(config.mcp)
        )
        if rules:
            policy_path = str(store_text("".join(rules), "tools.toml"))
            variables["GEMINI_CRUCIBLE_POLICY"] = policy_path  # This makes it readable in the sandbox.
            arguments.append(f"--admin-policy={policy_path}")
        return LaunchSpec(arguments, variables, can_prewarm)

    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        environment = attempt.config.environment
        if (
            not attempt.config.session_id
            and not can_load_settings(environment, _REPOSITORY_SETTINGS_PATHS)
            and (instructions_path := find_instructions_file(environment, "GEMINI.md"))
        ):
            instructions = instructions_path.read_text("utf-8-sig", "replace")
            attempt.brief = load_prompt("briefs/guide", brief=attempt.brief, guide=instructions)
        await super().run_session(child, attempt)


def _get_gemini_home(env: EnvironmentVariables) -> Path:
    return get_directory_from_env(env, "GEMINI_CLI_HOME", "") / ".gemini"
