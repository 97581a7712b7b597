"""Converts the front matter of a Claude Code or Copilot subagent to station settings."""

import re
from typing import Any, get_args

from crucible.config.stations import AgentTool

_OPTION_NAMES = {"effort": "effort", "maxTurns": "max_turns"}
_SUBAGENT_KEYS = {"name", "color", "tools", "disallowedTools", "permissionMode", *_OPTION_NAMES}
_CLAUDE_MODEL_ALIASES = ("sonnet", "opus", "haiku", "fable")
_ALL_TOOLS: tuple[AgentTool, ...] = get_args(AgentTool)
_COPILOT_TOOL_SETS: dict[str, tuple[AgentTool, ...]] = {
    "read": ("read",),
    "search": ("grep", "glob"),
    "edit": ("edit", "write"),
    "execute": ("shell",),
    "runCommands": ("shell",),
    "web": ("web_fetch", "web_search"),
}
# By lowercase name. The last entries only track progress, or accompany a tool that has its own entry.
_TOOLS_BY_NAME: dict[str, tuple[AgentTool, ...]] = {
    "*": _ALL_TOOLS,
    "codebase": ("read", "grep", "glob"),
    "editfiles": ("edit", "write"),
    "skill": ("skill",),
    "websearch": ("web_search",),
    **dict.fromkeys(("read", "view", "readfile"), ("read",)),
    **dict.fromkeys(("grep", "textsearch"), ("grep",)),
    **dict.fromkeys(("glob", "filesearch"), ("glob",)),
    **dict.fromkeys(("edit", "multiedit"), ("edit",)),
    **dict.fromkeys(("write", "create", "createfile"), ("write",)),
    **dict.fromkeys(("bash", "shell", "powershell", "runinterminal"), ("shell",)),
    **dict.fromkeys(("webfetch", "fetch"), ("web_fetch",)),
    **dict.fromkeys(("todowrite", "todo", "todos", "ls", "notebookread", "notebookedit"), ()),
    **dict.fromkeys(("bashoutput", "killshell", "killbash"), ()),
}


def convert_subagent_settings(settings: dict[str, Any], backend: str | None) -> dict[str, Any]:
    """Convert a subagent's front matter for `backend`. One that may not edit files runs in plan mode."""
    options = {option: settings[key] for key, option in _OPTION_NAMES.items() if settings.get(key)}
    if (tools := _select_tools(settings)) is not None:
        options["tools"] = tools
    if (tools is not None and {"edit", "write"}.isdisjoint(tools)) or settings.get(
        "permissionMode"
    ) == "plan":
        options["mode"] = "plan"
    converted = {key: value for key, value in settings.items() if key not in _SUBAGENT_KEYS}
    if skills := re.findall(r"[\w:.-]+", str(converted.pop("skills", None) or "")):
        converted.setdefault("skill", skills[0])
    model = converted.get("model")
    if model == "inherit" or (model in _CLAUDE_MODEL_ALIASES and backend not in (None, "claude", "model")):
        del converted["model"]
    if not options or not isinstance(own_options := converted.get("options", {}), dict):
        return converted
    return {**converted, "options": options | own_options}


def list_unconverted_tools(settings: dict[str, Any]) -> list[str]:
    """Return the entries of the tool lists that `options.tools` cannot express, such as `Bash(git *)`."""
    entries = (*_split_entries(settings.get(key)) for key in ("tools", "disallowedTools"))
    return [entry for entry in entries if _find_tools(entry) is None]


def _select_tools(settings: dict[str, Any]) -> list[AgentTool] | None:
    """Return None if there is no restriction. An entry with a pattern allows nothing, or denies its tool."""
    allowed_entries = _split_entries(settings.get("tools")) or ([] if settings.get("tools") == [] else ["*"])
    denied_entries = _split_entries(settings.get("disallowedTools"))
    if "*" in allowed_entries and not denied_entries:
        return None
    allowed_tools = {*(_find_tools(entry) or ()) for entry in allowed_entries}
    denied_tools = {*(_find_tools(entry.partition("(")[0]) or ()) for entry in denied_entries}
    return [tool for tool in _ALL_TOOLS if tool in allowed_tools - denied_tools]


def _split_entries(value: object) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return re.findall(r"[^\s,(]+(?:\([^)]*\)?)?", text)


def _find_tools(entry: str) -> tuple[AgentTool, ...] | None:
    if tools := _COPILOT_TOOL_SETS.get(entry.removesuffix("/*")):
        return tools
    prefix, _, name = entry.rpartition("/")
    is_mcp_tool = bool(prefix) and prefix not in _COPILOT_TOOL_SETS
    return None if is_mcp_tool else _TOOLS_BY_NAME.get(name.lower())
