"""The Claude Code backend: command line, state directory and billing account."""

import asyncio
import json
import re
import shutil
import sys
import time
from pathlib import Path

from crucible.backends.agents.claude_instructions import (
    ROOT_INSTRUCTION_PATHS,
    build_instructions_prompt,
    read_instruction_files,
)
from crucible.backends.agents.claude_session import KEY_VARIABLES, ClaudeSession
from crucible.backends.agents.cloud_accounts import build_cloud_account
from crucible.backends.agents.mcp_config import build_mcp_config, list_disabled_tools
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import (
    BillingAccount,
    EnvironmentVariables,
    LaunchSpec,
    SubprocessBackend,
    find_api_key_account,
    format_flags,
    get_directory_from_env,
    read_settings_file,
)
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.repository_trust import can_load_settings, has_any_path
from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.backends.sandbox.toolchain_paths import list_named_programs
from crucible.config.stations import AgentTool, Station
from crucible.processes import ChildProcess

_PROTOCOL_FLAGS = (
    *("-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json"),
    *("--include-partial-messages", "--replay-user-messages", "--permission-prompt-tool=stdio"),
)
# These tools require an interactive user, leave the worktree, or outlive the dispatch.
_DISALLOWED_TOOLS = (
    *("AskUserQuestion", "EnterPlanMode", "ExitPlanMode"),
    *("EnterWorktree", "CronCreate", "ScheduleWakeup"),
)
_WEB_TOOLS = ("WebFetch", "WebSearch")
_TOOL_NAMES: dict[AgentTool, str] = {
    "read": "Read",
    "grep": "Grep",
    "glob": "Glob",
    "edit": "Edit",
    "write": "Write",
    "shell": "Bash",
    "web_fetch": "WebFetch",
    "web_search": "WebSearch",
    "skill": "Skill",
}
_VOLATILE_STATE_GLOBS = (
    *("shell-snapshots/", "rm-guard/", "session-env/", "sessions/", "file-history/", "todos/", "tasks/"),
    *("plans/", "debug/", "statsig/", "telemetry/", "backups/", "cache/", "paste-cache/"),
    *("*.jsonl", "*.lock"),
)
_USER_SETTINGS_PATHS = (
    *("settings.json", "CLAUDE.md", "hooks/", "plugins/", "agents/", "commands/", "skills/", "rules/"),
    *("output-styles/", "workflows/"),
)
_LOGIN_GLOBS = (".credentials.json*", ".*.lock*")
_CLOUD_PROVIDERS = {"BEDROCK": "Amazon Bedrock", "VERTEX": "Vertex AI", "FOUNDRY": "Microsoft Foundry"}
_OAUTH_VARIABLE = "CLAUDE_CODE_OAUTH_TOKEN"


class ClaudeBackend(SubprocessBackend):
    title = "Claude Code"
    program = "claude"
    install_hint = "Run: npm install -g @anthropic-ai/claude-code"
    login_hint = "Run `claude auth login`, or export ANTHROPIC_API_KEY."

    def find_account(self, station: Station, env: EnvironmentVariables) -> BillingAccount | None:
        settings = read_settings_file(
            get_directory_from_env(env, "CLAUDE_CONFIG_DIR", ".claude") / "settings.json"
        )
        settings_env = settings["env"] if isinstance(settings.get("env"), dict) else {}
        env = {**env, **{name: str(value) for name, value in settings_env.items()}}
        for variable_suffix, provider_name in _CLOUD_PROVIDERS.items():
            if env.get(f"CLAUDE_CODE_USE_{variable_suffix}", "").lower() in ("1", "true"):
                return build_cloud_account(provider_name, env)
        if name := next(filter(settings_env.get, (*KEY_VARIABLES, _OAUTH_VARIABLE)), None):
            return BillingAccount(f"{name} in its settings.json")
        if env.get(_OAUTH_VARIABLE):
            return BillingAccount(f"the Claude subscription in {_OAUTH_VARIABLE}", (_OAUTH_VARIABLE,))
        profile = read_settings_file(get_directory_from_env(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json")
        if profile.get("primaryApiKey") or settings.get("apiKeyHelper"):
            return BillingAccount("its own login (an API account)")
        login = read_settings_file(self.get_login_path(env)).get("claudeAiOauth")
        key_account = find_api_key_account(env, *KEY_VARIABLES)
        # macOS stores the token in the keychain, so only the profile indicates a login.
        may_be_in_keychain = not login and (sys.platform == "darwin" or not key_account)
        if _is_login_usable(login) or (may_be_in_keychain and profile.get("oauthAccount")):
            return BillingAccount("its own login (a Claude subscription)")
        return key_account

    def get_login_path(self, env: EnvironmentVariables) -> Path:
        return get_directory_from_env(env, "CLAUDE_CONFIG_DIR", ".claude") / ".credentials.json"

    def list_readable_paths(self, env: EnvironmentVariables) -> list[Path]:
        """Return the profile, and the scripts that the user's hooks and helpers run."""
        settings = read_settings_file(
            get_directory_from_env(env, "CLAUDE_CONFIG_DIR", ".claude") / "settings.json"
        )
        commands = json.dumps([settings.get(key) for key in ("hooks", "apiKeyHelper")])
        scripts = list_named_programs([re.sub(r"\$\{?HOME}?", "~", commands.replace("\\", " "))])
        return [get_directory_from_env(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json", *scripts]

    def get_state_directories(self, env: EnvironmentVariables) -> list[StateDirectory]:
        login_path, is_macos = self.get_login_path(env), sys.platform == "darwin"
        directory = StateDirectory(
            login_path.parent,
            conversations=("projects/",),
            volatile=_VOLATILE_STATE_GLOBS,
            settings=_USER_SETTINGS_PATHS,
            private=("history.jsonl",),
            login=_LOGIN_GLOBS if is_macos or "claudeAiOauth" in read_settings_file(login_path) else (),
        )
        if is_macos:  # Saving a refreshed token writes the keychain's database.
            return [directory, StateDirectory(Path.home() / "Library/Keychains", persistent=("./",))]
        return [directory]

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        station, loads_settings = config.station, _should_load_settings(config.environment)
        mcp_json, variables = build_mcp_config(config.mcp)
        flags = {
            "model": station.model,
            "effort": station.options.effort,
            "max-turns": station.options.max_turns,
            "max-budget-usd": config.budget_usd,
            "resume": config.session_id,
            "setting-sources": "user,project,local" if loads_settings else "user",
            "mcp-config": mcp_json if config.mcp else None,
            **_build_permission_flags(config),
        }
        default_variables = {
            "BASH_MAX_TIMEOUT_MS": str(int(station.timeout * 1000)),
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # Makes the first `result` event final.
            # Stations do not commit, and a git status captured during prewarming would be stale.
            "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
        }
        variables |= {name: value for name, value in default_variables.items() if name not in env}
        if config.is_offline:
            variables |= _build_offline_shell_env()
        can_prewarm = not loads_settings and not config.mcp and config.budget_usd is None
        return LaunchSpec(
            [*_PROTOCOL_FLAGS, "--strict-mcp-config", *format_flags(flags)], variables, can_prewarm
        )

    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        environment = attempt.config.environment
        instructions = await asyncio.to_thread(
            build_instructions_prompt, environment, loads_settings=_should_load_settings(environment)
        )
        await ClaudeSession(child, attempt).run_session(instructions)


def _is_login_usable(login: object) -> bool:
    """Return whether the login has a token that is unexpired or can be refreshed."""
    if not isinstance(login, dict):
        return False
    now_ms = time.time() * 1000
    return any(
        login.get(token_key) and not (isinstance(expiry := login.get(expiry_key), int) and expiry < now_ms)
        for token_key, expiry_key in (("accessToken", "expiresAt"), ("refreshToken", "refreshTokenExpiresAt"))
    )


def _should_load_settings(environment: ExecutionEnvironment) -> bool:
    # Claude Code reloads settings when they change, so project settings are enabled only if they exist.
    return has_any_path(environment, (".claude",)) and can_load_settings(
        environment, (".claude", *ROOT_INSTRUCTION_PATHS, *read_instruction_files(environment))
    )


def _build_permission_flags(config: AttemptConfig) -> dict[str, str | None]:
    web_tools = _WEB_TOOLS if config.is_sandboxed and not config.is_offline else ()
    allowed_tools = [*(f"mcp__{name}" for name in config.mcp), "Skill", *web_tools]
    if config.is_auto_approved:
        allowed_tools.append("Bash")
    plan_mode_tools = ["Read", "Grep", "Glob", "Skill", *web_tools]
    if config.is_sandboxed:  # Without a sandbox, the user's settings could auto-approve any shell command.
        plan_mode_tools.append("Bash")
    tools = [name for tool, name in _TOOL_NAMES.items() if config.station.allows_any_tool(tool)]
    if config.is_plan_mode:
        tools = [name for name in plan_mode_tools if name in tools]
    is_restricted = config.is_plan_mode or config.station.options.tools is not None
    mcp_tools = [f"mcp__{server}__{tool}" for server, tool in list_disabled_tools(config.mcp)]
    disallowed_tools = _DISALLOWED_TOOLS + _WEB_TOOLS if config.is_offline else _DISALLOWED_TOOLS
    return {
        "permission-mode": "acceptEdits" if config.is_auto_approved else "default",
        "tools": ",".join(tools) if is_restricted else None,
        "allowedTools": ",".join(allowed_tools),
        "disallowedTools": ",".join([*disallowed_tools, *mcp_tools]),
    }


def _build_offline_shell_env() -> dict[str, str]:
    """Run shell commands in a nested sandbox without network access, which Claude Code itself needs."""
    if (bwrap_path := shutil.which("bwrap")) is None:
        raise AttemptError("unsupported", "sandbox.network=false requires bubblewrap.")
    script_path = Path(__file__).with_name("offline.sh")
    return {"CLAUDE_CODE_SHELL_PREFIX": str(script_path), "CRUCIBLE_BWRAP": bwrap_path}
