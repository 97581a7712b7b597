"""Builds the supervisor's system prompt, which is constant within a session so that it can be cached."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date

from crucible.engine.client import EngineClient
from crucible.prompts import load_prompt
from crucible.supervisor.context_files import Skill
from crucible.utils.text import truncate_middle, truncate_to_line

_NON_INTERACTIVE_NOTE = (
    "This session is non-interactive: your last reply is the output of a command. Instead of asking, "
    "choose the most likely interpretation and state it, or, if a wrong guess would be costly, end with "
    "the question."
)


def build_system_prompt(
    client: EngineClient, context_files: Mapping[str, str], skills: Iterable[Skill], max_characters: int
) -> str:
    """Build the prompt. `context_files` maps file names to their texts, which share `max_characters`."""
    sections = [load_prompt("supervisor/system"), "# This project", "\n".join(_describe_project(client))]
    if skill_list := "\n".join(f"- {skill.name}: {skill.description}" for skill in skills):
        sections += [
            "# Skills",
            "If a skill matches the request, read it with `skill` first.",
            truncate_middle(skill_list, max_characters // 2),
        ]
    if context_files:
        sections += ["# Project instructions", "Follow them where they apply to your work."]
        size_cap = compute_size_cap(map(len, context_files.values()), max_characters)
        sections += [
            f'<file path="{name}">\n{truncate_middle(text, size_cap)}\n</file>'
            for name, text in context_files.items()
        ]
    return "\n\n".join(sections)


def compute_size_cap(sizes: Iterable[int], max_total: int) -> int:
    """Return the largest cap for which the sum of the capped `sizes` does not exceed `max_total`."""
    sorted_sizes = sorted(sizes)
    remaining = max_total
    for index, size in enumerate(sorted_sizes):
        if size > (size_cap := remaining // (len(sorted_sizes) - index)):
            return size_cap
        remaining -= size
    return max(sorted_sizes, default=0)


def _describe_project(client: EngineClient) -> Iterator[str]:
    project, config = client.project, client.config
    yield f"Today is {date.today()}. The project is {project.root.name}. Paths are relative to its root."
    if project.cwd != project.root:
        yield f"The operator's working directory is {project.cwd.relative_to(project.root)}."
    yield f"Checks: {truncate_to_line(', '.join(config.checks), 400) or 'none'}."
    yield "Routes (+ means in parallel):"
    for route_name, stages in config.routes.items():
        labels = (
            " + ".join(name for name in stage if not config.stations[name].disabled) for stage in stages
        )
        yield f"- {route_name}: {', '.join(filter(None, labels))}"
    if not client.is_interactive:
        yield _NON_INTERACTIVE_NOTE
