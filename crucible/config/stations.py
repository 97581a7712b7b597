"""Station settings, and the loader for the Markdown files that define the built-in stations."""

import json
import re
from functools import cache
from typing import Any, Literal

from pydantic import Field

from crucible.config.base import Duration, Identifier, SettingsModel
from crucible.config.paths import get_bundled_path
lazy from crucible.utils.yaml_loader import NullableStringLoader, load_yaml

StationRole = Literal["advise", "write", "judge", "deliver"]
StationMode = Literal["plan", "act"]
AgentTool = Literal["read", "grep", "glob", "edit", "write", "shell", "web_fetch", "web_search", "skill"]
BackendName = Literal[
    "claude", "codex", "opencode", "opencode-acp", "gemini", "copilot", "acp", "command", "model", "manual"
]
# A value continues up to the next key. Subagent descriptions contain example dialogues, which are not keys.
_FREE_TEXT_SETTING_PATTERN = (
    r"""(?m)^((?i:description|argument-hint)): +([^\s"'|>].*"""
    r"(?:\n(?!#|(?!user:|assistant:|Context:|User:|Assistant:|Examples?:)[\w-]+:|\Z).*)*)"
)
_SIMPLE_SETTING_PATTERN = (
    r"(?P<key>\w+): (?:(?P<text>\w[\w ,.]*(?<! ))|\{(?P<nested_key>\w+): (?P<word>\w+)\})"
)


class StationOptions(SettingsModel):
    mode: StationMode | None = Field(
        None, description="`plan` is read-only; `act` may edit files and run commands."
    )
    effort: str | None = Field(None, description="The reasoning effort, as a value that the backend defines.")
    max_turns: int | None = Field(
        None, gt=0, description="The maximum number of model turns in one dispatch."
    )
    tools: tuple[AgentTool, ...] | None = Field(
        None, description="If set, the agent has only these built-in tools, and cannot start subagents."
    )


class EscalationLevel(SettingsModel):
    backend: BackendName | None = Field(None, description="Replaces the station's backend.")
    model: str | None = Field(None, description="Replaces the station's model.")
    options: StationOptions = Field(default_factory=StationOptions.model_construct)
    command: tuple[str, ...] | None = Field(None, description="Replaces the station's argv.")
    env: dict[str, str] = Field({}, description="Environment variables to add to the station's.")
    timeout: Duration | None = Field(None, description="Replaces the station's timeout.")


class Station(SettingsModel):
    backend: BackendName | None = Field(
        None, description="The backend that runs the station. Defaults to the first installed agent CLI."
    )
    model: str | None = Field(None, description="The model name that is passed to the backend.")
    description: str = Field("", description="The station's purpose, which is shown to the supervisor.")
    skill: str | None = Field(None, description="The name of a skill that the agent loads.")
    options: StationOptions = Field(
        default_factory=StationOptions.model_construct, description="The options for running the agent."
    )
    gate: bool = Field(False, description="If true, each dispatch requires the operator's approval.")
    steering: str = Field(
        "", description="A hint that is shown to the supervisor once, with the station's result."
    )
    artifact_type: str = Field(
        "report", pattern=r"^[\w-]+$", description="The name of the artifact that the station produces."
    )
    env: dict[str, str] = Field({}, description="Environment variables to add to the agent's process.")
    disabled: bool = Field(False, description="If true, the station is removed from every route.")
    extends: Identifier | None = Field(
        None, description="The name of a station whose settings this station inherits."
    )
    declared_role: StationRole | None = Field(
        None,
        alias="role",
        description="The station's role. Defaults to `advise` in plan mode, otherwise `write`.",
    )
    reproduces: bool = Field(
        False, description="If true, this writer adds a failing test, which the builder must make pass."
    )
    when: Literal["always", "stale_docs"] = Field(
        "always", description="The station is skipped unless this condition is true."
    )
    prompt: str = Field("", description="The instructions at the start of each brief.")
    prompt_file: str | None = Field(
        None,
        description="A prompt file, relative to the config file. Its front matter may contain settings.",
    )
    requires: tuple[Identifier, ...] = Field(
        (), description="The stations that must pass before this station runs."
    )
    command: tuple[str, ...] = Field(
        (), description="The argv for the `command` and `acp` backends, or the path of an agent CLI."
    )
    fallback: tuple[BackendName, ...] = Field(
        (), description="The backends to try, in order, when `backend` is unavailable."
    )
    escalation: tuple[EscalationLevel, ...] = Field(
        (),
        description="Overrides of `backend`, `model`, `options`, `command`, `env` and `timeout`, "
        "tried in order after a level has used its repair rounds.",
    )
    mcp: tuple[str, ...] = Field(
        (), description="The names of the MCP servers that are available to the agent."
    )
    timeout: Duration = Field(7200, description="The timeout for one dispatch.")
    pool: Identifier | None = Field(
        None, description="The pool of workers that runs the station. Defaults to `workers.pool`."
    )

    @property
    def role(self) -> StationRole:
        return self.declared_role or ("advise" if self.options.mode == "plan" else "write")

    @property
    def is_code_writer(self) -> bool:
        return self.role == "write" and not self.reproduces

    @property
    def mode(self) -> StationMode:
        return self.options.mode or ("act" if self.role == "write" else "plan")

    def allows_any_tool(self, *tools: AgentTool) -> bool:
        """Return whether the station may use a backend's tool that does the work of one of `tools`."""
        allowed_tools = self.options.tools
        if allowed_tools is None or (self.skill and "skill" in tools):
            return True
        return not set(tools).isdisjoint(allowed_tools)


def split_front_matter(text: str) -> tuple[Any, str]:
    """Split a Markdown file into its YAML settings and its body."""
    if match := re.match(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", text, re.DOTALL | re.MULTILINE):
        settings = _parse_simple_mapping(match[1]) or load_yaml(match[1], NullableStringLoader)
        return settings or {}, match[2].strip()
    return {}, text.strip()


def _parse_simple_mapping(text: str) -> dict[str, Any] | None:
    """Parse lines such as `key: Plain text.` and `key: {key: word}`. Returns None for any other YAML.

    The built-in stations use only these forms, so that no command has to import PyYAML for them.
    """
    settings: dict[str, Any] = {}
    for line in text.removesuffix("\n").split("\n"):
        if "null" in line or not (match := re.fullmatch(_SIMPLE_SETTING_PATTERN, line, re.ASCII)):
            return None
        settings[match["key"]] = match["text"] or {match["nested_key"]: match["word"]}
    return settings


def quote_free_text_settings(text: str) -> str:
    """Quote the front matter's values that other tools accept as text, such as `Use when: ...`."""
    text = text.lstrip()
    header = text[: text.find("\n---") + 1] if text.startswith("---") else ""
    quoted_header = re.sub(
        _FREE_TEXT_SETTING_PATTERN,
        lambda match: f"{match[1]}: {json.dumps(match[2].strip(), ensure_ascii=False)}",
        header,
    )
    return quoted_header + text.removeprefix(header)


def is_subagent_file(settings: object) -> bool:
    return isinstance(settings, dict) and not settings.keys().isdisjoint({"name", "tools", "disallowedTools"})


def has_misplaced_front_matter(text: str) -> bool:
    """Return whether `text` has a `---` line that station settings follow, outside code blocks."""
    keys = "|".join(field.alias or name for name, field in Station.model_fields.items())
    prose = re.sub(r"(?ms)^(```|~~~).*?^\1", "", text)
    return bool(
        re.search(rf"(?m)^[ \t]*---[ \t]*\n(?:[ \t]*(?:[\w-]+:.*|#.*|- .*)?\n)*?[ \t]*(?:{keys}):", prose)
    )


@cache
def load_builtin_stations() -> dict[str, dict[str, Any]]:
    paths = sorted(get_bundled_path("stations").glob("*.md"))
    definitions = {path.stem: split_front_matter(path.read_text("utf-8-sig")) for path in paths}
    return {name: {**settings, "prompt": body} for name, (settings, body) in definitions.items()}
