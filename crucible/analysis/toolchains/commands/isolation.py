"""Keeps a type checker in its own environment, because its findings depend on the installed packages."""

from collections.abc import Sequence
from dataclasses import replace

from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.commands.tools import identify_tool, remove_launchers
from crucible.analysis.toolchains.python_dependencies import is_plain_requirement, parse_package_name


def isolate_type_checkers(commands: Sequence[Command], install_arguments: Sequence[str]) -> list[Command]:
    """Set the requirements of the type checkers in an environment that does not install the project.

    Returns `commands` unchanged unless `install_arguments` is known to list every installed package.
    """
    tools = [identify_tool([command, *remove_launchers(command)][-1]) for command in commands]
    if not all(tools) or not all(map(is_plain_requirement, install_arguments)):
        return list(commands)
    package_names = set(map(parse_package_name, install_arguments))
    return [
        replace(command, requirements=tuple(install_arguments))
        if tool and tool.role == "types" and tool.name.split()[0] in package_names
        else command
        for command, tool in zip(commands, tools, strict=True)
    ]
