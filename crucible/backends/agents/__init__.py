"""The backend registry, keyed by the values of a station's `backend` setting."""

from functools import cache
from importlib import import_module

from crucible.backends.base import Backend

# In order of preference. Each name is also the name of the executable.
AGENT_CLI_NAMES = ("claude", "codex", "opencode", "gemini", "copilot")
_BACKEND_CLASS_PATHS = {
    "claude": "claude.ClaudeBackend",
    "codex": "codex.CodexBackend",
    "opencode": "opencode.OpenCodeBackend",
    "opencode-acp": "opencode.OpenCodeBackend",
    "gemini": "gemini.GeminiBackend",
    "copilot": "copilot.CopilotBackend",
    "acp": "acp.AcpBackend",
    "command": "command.CommandBackend",
    "model": "model.ModelBackend",
    "manual": "manual.ManualBackend",
}


@cache
def load_backend(name: str) -> Backend:
    """Import the backend `name` on first use, and return its shared instance."""
    module_name, _, class_name = _BACKEND_CLASS_PATHS[name].partition(".")
    backend: Backend = getattr(import_module(f"{__name__}.{module_name}"), class_name)()
    return backend
