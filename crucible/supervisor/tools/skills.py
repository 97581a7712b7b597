"""The `skill` tool, which loads a skill's instructions and files on demand."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field

from crucible.errors import UsageError
from crucible.supervisor.context_files import Skill
from crucible.supervisor.tools.base import SupervisorTool, SupervisorToolResult, ToolCallContext, define_tool
from crucible.supervisor.tools.file_access import ProjectFileAccess
from crucible.supervisor.tools.files import read_file
from crucible.supervisor.tools.pagination import PageArguments


class SkillArguments(PageArguments):
    name: str
    file: str = Field("", description="Another file of the skill, named in its instructions.")


def build_skill_tool(skills: Mapping[str, Skill], file_access: ProjectFileAccess) -> SupervisorTool:
    @define_tool("skill", "Read one of the skills listed in your instructions.", SkillArguments)
    async def load_skill(args: SkillArguments, context: ToolCallContext) -> SupervisorToolResult:
        if args.name not in skills:
            raise UsageError(f"There is no skill {args.name}.", f"Available skills: {', '.join(skills)}.")
        path = await asyncio.to_thread(_resolve_skill_file, skills[args.name], args.file, file_access)
        return read_file(path, args, context.max_characters)

    return load_skill


def _resolve_skill_file(skill: Skill, file_name: str, file_access: ProjectFileAccess) -> Path:
    if not file_name:
        return skill.path
    directory = skill.path.parent
    path = (directory / file_name).resolve()
    if not path.is_relative_to(directory) or any(
        part.startswith(".") for part in path.relative_to(directory).parts
    ):
        raise UsageError(f"{file_name} is not a file of the skill {skill.name}.")
    # The project's access rules apply to a skill inside the project, even one found through a symlink.
    return file_access.resolve_path(str(path)) if file_access.can_read(skill.path) else path
