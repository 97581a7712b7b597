"""The GitHub Copilot CLI backend, which uses ACP."""

from pathlib import Path

from crucible.backends.agents.acp import AcpBackend
from crucible.backends.agents.acp_profile import AcpProfile
from crucible.backends.agents.copilot_instructions import list_changed_instructions
from crucible.backends.agents.mcp_config import (
    build_mcp_config,
    list_disabled_tools,
    list_unrequested_servers,
)
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import (
    BillingAccount,
    EnvironmentVariables,
    LaunchSpec,
    ToolTable,
    format_flags,
    get_directory_from_env,
    list_denied_tools,
    list_settings_paths,
    read_settings_file,
)
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.repository_trust import can_load_settings, has_any_path
from crucible.backends.sandbox.cache_layers import get_cache_home
from crucible.backends.sandbox.state_directory import StateDirectory
from crucible.config.stations import Station
from crucible.processes import ChildProcess

_REPOSITORY_SETTINGS_PATHS = (
    *(".github/hooks", ".github/copilot", ".github/extensions", ".github/mcp.json", ".github/lsp.json"),
    *(".mcp.json", ".claude/settings.json", ".claude/settings.local.json"),
)
_USER_SETTINGS_PATHS = (
    "config.json",
    "settings.json",
    "mcp-config.json",
    "hooks",
    "installed-plugins",
    "pkg",
)
_TOOLS: ToolTable = {
    **dict.fromkeys(("bash", "read_bash", "write_bash", "stop_bash", "list_bash"), ("shell",)),
    **dict.fromkeys(("grep", "rg"), ("grep",)),
    **dict.fromkeys(("task", "read_agent", "write_agent", "list_agents"), ()),
    "view": ("read",),
    "glob": ("glob",),
    "edit": ("edit",),
    "create": ("write",),
    "apply_patch": ("edit", "write"),
    "web_fetch": ("web_fetch",),
    "web_search": ("web_search",),
    "skill": ("skill",),
}
_TOKEN_VARIABLES = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")


class CopilotBackend(AcpBackend):
    title = "Copilot CLI"
    program = "copilot"
    install_hint = "Run: npm install -g @github/copilot"
    login_hint = "Run `copilot login`, or export COPILOT_GITHUB_TOKEN. On Linux, the sandbox hides a keyring."
    unsupported_settings = ("sandbox.network=false",)
    exits_on_stdin_close = True
    profile = AcpProfile(
        launch_settings=("model", "effort", "stdio_mcp"),
        has_cumulative_usage=True,
        text_retry_pattern=r"Info: (Request failed.*)",
        text_error_pattern=r"(?s)Error: (.*)",
        ignored_text_pattern="(Info|Warning): ",
    )

    def find_account(self, station: Station, env: EnvironmentVariables) -> BillingAccount | None:
        if env.get("COPILOT_PROVIDER_BASE_URL"):
            key_variables = ("COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN")
            return BillingAccount("the provider in COPILOT_PROVIDER_BASE_URL", key_variables)
        settings = read_settings_file(get_directory_from_env(env, "COPILOT_HOME", ".copilot") / "config.json")
        if any(settings.get(key) for key in ("loggedInUsers", "lastLoggedInUser", "logged_in_users")):
            # The variable replaces a login in the desktop's keyring, which the sandbox cannot reach.
            return BillingAccount("its own login (a Copilot subscription)", _TOKEN_VARIABLES[:1])
        if token_variable := next(filter(env.get, _TOKEN_VARIABLES), None):
            return BillingAccount(f"the Copilot subscription of {token_variable}", (token_variable,))
        return None

    def list_readable_paths(self, env: EnvironmentVariables) -> list[Path]:
        return list_settings_paths(env, "COPILOT_")

    def get_state_directories(self, env: EnvironmentVariables) -> list[StateDirectory]:
        return [
            StateDirectory(
                get_directory_from_env(env, "COPILOT_HOME", ".copilot"),
                conversations=("session-state/",),
                volatile=("logs", "*.lock", "*.db*", "command-history*"),
                settings=_USER_SETTINGS_PATHS,
                disposable=("config.json", "settings.json"),  # It exits if it cannot migrate these.
            ),
            StateDirectory(_get_package_cache(), persistent=("./",)),
        ]

    def build_launch_spec(self, config: AttemptConfig, env: EnvironmentVariables) -> LaunchSpec:
        settings_paths = [
            path for path in _REPOSITORY_SETTINGS_PATHS if has_any_path(config.environment, [path])
        ]
        if settings_paths and not can_load_settings(config.environment, _REPOSITORY_SETTINGS_PATHS):
            raise AttemptError(
                "unsupported",
                f"It always loads {', '.join(settings_paths)}, which is untrusted or modified by this task.",
                remedy="Run `crucible trust`, or use another backend.",
            )
        if instruction_paths := list_changed_instructions(config.environment):
            raise AttemptError(
                "unsupported",
                f"It always loads {', '.join(instruction_paths)}, where the change differs from its base.",
                remedy="Merge the base into the change if it is behind, or use another backend.",
            )
        # Over ACP, Copilot ignores stdio servers. In this flag, it does not expand variables in a URL.
        stdio_servers = {name: server for name, server in config.mcp.items() if server.type == "stdio"}
        mcp_json, variables = build_mcp_config(stdio_servers, tools=["*"])
        flags = {
            "model": config.station.model,
            "reasoning-effort": config.station.options.effort,
            "additional-mcp-config": mcp_json if stdio_servers else None,
            "excluded-tools": ",".join(list_denied_tools(config.station, _TOOLS)) or None,
        }
        arguments = ["--acp", "--no-ask-user", "--no-auto-update", "--disable-builtin-mcps"]
        arguments += [*format_flags(flags), *(f"--allow-tool={name}" for name in config.mcp)]
        arguments += (f"--deny-tool={server}({tool})" for server, tool in list_disabled_tools(config.mcp))
        user_settings = read_settings_file(
            get_directory_from_env(env, "COPILOT_HOME", ".copilot") / "mcp-config.json"
        )
        unrequested_names = list_unrequested_servers(user_settings.get("mcpServers"), config.mcp)
        arguments += (f"--disable-mcp-server={name}" for name in unrequested_names)
        if config.is_plan_mode:
            arguments += ["--deny-tool=write", "--deny-tool=shell"]
        variables["COPILOT_ALLOW_ALL"] = "false"
        if config.is_sandboxed:
            # Copilot extracts its code to a cache. A copy that stations can write must never run unsandboxed.
            variables["COPILOT_PKG_CACHE_HOME"] = str(_get_package_cache())
        return LaunchSpec(arguments, variables, can_prewarm=not config.mcp and not settings_paths)

    async def run_session(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        attempt.model = attempt.model or attempt.env.get("COPILOT_MODEL", "")
        await super().run_session(child, attempt)


def _get_package_cache() -> Path:
    return (get_cache_home() / "crucible" / "copilot").resolve()
