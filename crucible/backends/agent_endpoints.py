"""The hosts that each agent CLI needs for its model and its login, and those that it can do without."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import get_directory_from_env, read_settings_file
from crucible.backends.sandbox.network.rules import AgentEndpoints
from crucible.utils.files import read_text_or_empty
from crucible.utils.hosts import find_loopback_ports

_ANTHROPIC_HOSTS = ("api.anthropic.com", "console.anthropic.com", "platform.claude.com", "claude.ai")
_OPENAI_HOSTS = ("api.openai.com", "auth.openai.com", "chatgpt.com")
_GOOGLE_LOGIN_HOSTS = ("oauth2.googleapis.com", "sts.googleapis.com", "iamcredentials.googleapis.com")
_VERTEX_HOSTS = (*_GOOGLE_LOGIN_HOSTS, "*aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com")
_GEMINI_HOSTS = ("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com", *_VERTEX_HOSTS)
_COPILOT_HOSTS = ("*.githubcopilot.com", "api.github.com")
_BEDROCK_HOSTS = (
    *(
        f"{service}.*.amazonaws.com"
        for service in ("bedrock", "bedrock-runtime", "sts", "oidc", "portal.sso")
    ),
    *("sts.amazonaws.com", "bedrock-mantle.*.api.aws"),
)
_AZURE_LOGIN_HOSTS = ("login.microsoftonline.com",)
_HOSTS_BY_PROGRAM = {
    "claude": _ANTHROPIC_HOSTS,
    "codex": _OPENAI_HOSTS,
    "gemini": (*_GEMINI_HOSTS, "www.googleapis.com"),
    "copilot": _COPILOT_HOSTS,
    "opencode": ("opencode.ai", "*.opencode.ai", "models.dev"),
}
# These apply to any program that receives the variable, so they also cover `acp` and `command` stations.
_HOSTS_BY_VARIABLE = {
    "ANTHROPIC_API_KEY": _ANTHROPIC_HOSTS,
    "OPENAI_API_KEY": _OPENAI_HOSTS,
    "GEMINI_API_KEY": _GEMINI_HOSTS,
    "GOOGLE_API_KEY": _GEMINI_HOSTS,
    "GOOGLE_GENERATIVE_AI_API_KEY": _GEMINI_HOSTS,
    "OPENROUTER_API_KEY": ("openrouter.ai",),
    "CLAUDE_CODE_USE_BEDROCK": _BEDROCK_HOSTS,
    "CLAUDE_CODE_USE_VERTEX": _VERTEX_HOSTS,
    "CLAUDE_CODE_USE_FOUNDRY": _AZURE_LOGIN_HOSTS,
}
# OpenCode's model catalog has the URL of each other provider.
_HOSTS_BY_OPENCODE_PROVIDER = {
    "anthropic": _ANTHROPIC_HOSTS,
    "openai": _OPENAI_HOSTS,
    "google": _GEMINI_HOSTS,
    "google-vertex": _VERTEX_HOSTS,
    "github-copilot": _COPILOT_HOSTS,
    "amazon-bedrock": _BEDROCK_HOSTS,
    "openrouter": ("openrouter.ai",),
    "groq": ("api.groq.com",),
    "mistral": ("api.mistral.ai",),
    "xai": ("api.x.ai",),
}
_OPTIONAL_HOSTS = (
    *("statsig.anthropic.com", "*.statsig.com", "statsigapi.net", "*.sentry.io", "*.datadoghq.com"),
    *("downloads.claude.ai", "mcp-proxy.anthropic.com", "ab.chatgpt.com", "play.googleapis.com"),
    *("*.exp-tas.com", "*.applicationinsights.azure.com", "metadata.google.internal"),
)
_UPDATE_HOSTS = ("github.com", "*.github.com", "*.githubusercontent.com", "storage.googleapis.com")
_URL_NAME_PATTERN = (
    r"(?:ANTHROPIC|CLAUDE|OPENAI|CODEX|GEMINI|GOOGLE|CODE_ASSIST|COPILOT|OPENCODE|OLLAMA|AZURE|AWS|OTEL)_"
    r"\w*(?:URL|ENDPOINT|API_BASE)\w*"
)
_URL_SETTING_PATTERN = (
    rf"(?m)^[^#\n]*?\b(?:{_URL_NAME_PATTERN}|\w*(?:base_url|baseURL|httpUrl)|url|api|endpoint)[\"']?\s*[=:]\s*"
    r"[\"']?(https?://[^\s\"']+)"
)


def find_agent_endpoints(program: str, config: AttemptConfig, env: Mapping[str, str]) -> AgentEndpoints:
    """Read `env` and the user's settings for `program`. A repository's settings add no host."""
    texts = [read_text_or_empty(path) for path in _list_settings_paths(program, env)]
    if program == "opencode":
        texts.append(env.get("OPENCODE_CONFIG_CONTENT", ""))
    settings = "\n".join(texts).replace(",", ",\n")
    urls = [value for name, value in env.items() if re.fullmatch(_URL_NAME_PATTERN, name)]
    urls += re.findall(_URL_SETTING_PATTERN, settings)
    urls += (env.get(name, "") for name in re.findall(r'baseURL"\s*:\s*"\{env:(\w+)', settings))
    urls += (server.url for server in config.mcp.values() if server.url)
    words = [*config.station.command]
    words += [*(*server.args, *server.env.values()) for server in config.mcp.values()]
    urls += (f"http://localhost:{port}" for port in find_loopback_ports(" ".join(words)))
    hosts = [*_HOSTS_BY_PROGRAM.get(program, ())]
    hosts += [*values for name, values in _HOSTS_BY_VARIABLE.items() if env.get(name) or name in settings]
    if resource := env.get("ANTHROPIC_FOUNDRY_RESOURCE"):
        urls.append(f"https://{resource}.services.ai.azure.com")
    if program == "opencode":
        providers = _list_opencode_providers(config, env, settings)
        hosts += [*_HOSTS_BY_OPENCODE_PROVIDER.get(provider, ()) for provider in providers]
        if other_providers := [name for name in providers if name not in _HOSTS_BY_OPENCODE_PROVIDER]:
            urls += _list_catalog_urls(other_providers, env)
    if not program:
        return AgentEndpoints(tuple(hosts), tuple(urls))
    return AgentEndpoints(tuple(hosts), tuple(urls), _OPTIONAL_HOSTS, _UPDATE_HOSTS)


def _list_settings_paths(program: str, env: Mapping[str, str]) -> list[Path]:
    match program:
        case "claude":
            directory = get_directory_from_env(env, "CLAUDE_CONFIG_DIR", ".claude")
            system_directories = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
            managed_paths = (Path(path, "managed-settings.json") for path in system_directories)
            return [directory / "settings.json", *managed_paths]
        case "codex":
            return [get_directory_from_env(env, "CODEX_HOME", ".codex") / "config.toml"]
        case "gemini":
            directory = get_directory_from_env(env, "GEMINI_CLI_HOME", "") / ".gemini"
            return [directory / "settings.json", directory / ".env"]
        case "opencode":
            directory = get_directory_from_env(env, "XDG_CONFIG_HOME", ".config") / "opencode"
            return [directory / "opencode.json", directory / "opencode.jsonc"]
    return []


def _list_opencode_providers(config: AttemptConfig, env: Mapping[str, str], settings: str) -> list[str]:
    data_directory = get_directory_from_env(env, "XDG_DATA_HOME", ".local/share") / "opencode"
    configured_providers = re.findall(r'model"\s*:\s*"([^"/]+)/', settings)
    station_provider = (config.station.model or "").partition("/")[0]
    logins = read_settings_file(data_directory / "auth.json")
    return list(filter(None, dict.fromkeys([station_provider, *configured_providers, *logins])))


def _list_catalog_urls(providers: list[str], env: Mapping[str, str]) -> Iterator[str]:
    cache_directory = get_directory_from_env(env, "XDG_CACHE_HOME", ".cache") / "opencode"
    catalog = read_text_or_empty(Path(env.get("OPENCODE_MODELS_PATH") or cache_directory / "models.json"))
    for provider in providers:  # Parsing the whole catalog, which has several megabytes, would block.
        yield from re.findall(rf'"{re.escape(provider)}":\s*{{[^{{}}]*"api":\s*"([^"]+)"', catalog)
