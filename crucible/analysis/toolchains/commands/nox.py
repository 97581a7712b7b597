"""Reads the commands and dependencies of nox sessions from the syntax tree of `noxfile.py`."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from crucible.analysis.documents import parse_python
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.shell import UNKNOWN_VALUE, Command
from crucible.utils.frozen import frozen_dataclass

type Constants = Mapping[str, list[str]]

_MAX_ARGUMENTS = 200


@frozen_dataclass
class _Session:
    name: str
    is_default: bool
    tags: frozenset[str]
    calls: tuple[tuple[str, list[str]], ...]  # The name and the arguments of each method call.


def list_nox_commands(manifests: ProjectManifests, parent: Command) -> Iterator[Command]:
    """Yield the commands that the nox invocation `parent` runs, and its dependencies as `pip install`."""
    sessions, default_names = _parse_noxfile(manifests.read_text(parent.resolve_path("noxfile.py")))
    tags = _list_option_values(parent, "-t", "--tags")
    requested = _list_option_values(parent, "-s", "-e", "--session", "--sessions")
    if tags and (tagged_sessions := [session for session in sessions if session.tags.intersection(tags)]):
        sessions = tagged_sessions
        default_names = [session.name for session in sessions]
    requested = requested or default_names
    for session in sessions:
        name = session.name
        is_requested = any(other == name or other.startswith((f"{name}-", f"{name}(")) for other in requested)
        if is_requested or (not requested and session.is_default):
            yield from _list_commands(
                session, replace(parent, origin=(*parent.origin, name), requirements=())
            )


@lru_cache(maxsize=8)
def _parse_noxfile(text: str) -> tuple[list[_Session], list[str]]:
    """Return the sessions, and the names in `nox.options.sessions`."""
    if (module := parse_python(text)) is None:
        return [], []
    constants, sessions = _read_constants(module.body, {}), []
    for function in module.body:
        if not isinstance(function, ast.FunctionDef):
            continue
        decorator = next((node for node in function.decorator_list if "session" in ast.unparse(node)), None)
        if decorator is None:
            continue
        keywords = decorator.keywords if isinstance(decorator, ast.Call) else []
        options = {keyword.arg: ast.unparse(keyword.value).strip("'") for keyword in keywords}
        calls = tuple(_read_method_calls(function, _read_constants(function.body, constants)))
        tags = frozenset(
            *_evaluate_arguments(keyword.value, constants) for keyword in keywords if keyword.arg == "tags"
        )
        sessions.append(
            _Session(options.get("name", function.name), options.get("default") != "False", tags, calls)
        )
    return sessions, constants.get("nox.options.sessions", [])


def _list_option_values(parent: Command, *options: str) -> list[str]:
    for index, argument in enumerate(parent.argv):
        option, _, value = argument.partition("=")
        if option in options:
            names = [value] if value else takewhile(lambda word: word[:1] != "-", parent.argv[index + 1 :])
            return [name for name in names if not name.startswith("$")]
    return []


def _read_method_calls(function: ast.FunctionDef, constants: Constants) -> Iterator[tuple[str, list[str]]]:
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda node: node.lineno):
        if isinstance(call.func, ast.Attribute):
            yield call.func.attr, [*_evaluate_arguments(node, constants) for node in call.args]


def _list_commands(session: _Session, parent: Command) -> Iterator[Command]:
    has_test_command = False
    for method, arguments in session.calls:
        if method == "install":
            yield parent.with_argv("pip", "install", *arguments)
        elif method in ("chdir", "cd") and arguments:
            parent = parent.with_cwd(arguments[0])
        elif method in ("run", "run_install", "run_always") and arguments:
            # Further pytest calls are usually the other branches of a condition.
            if not (has_test_command and "pytest" in arguments):
                yield parent.with_argv(*arguments)
            has_test_command |= "pytest" in arguments


def _read_constants(statements: list[ast.stmt], inherited: Constants) -> Constants:
    constants = dict(inherited)
    for statement in statements:
        if isinstance(statement, ast.Assign):
            constants[ast.unparse(statement.targets[0])] = _evaluate_arguments(statement.value, constants)
    return constants


def _evaluate_arguments(node: ast.expr, constants: Constants) -> list[str]:
    """Return the arguments that `node` stands for when the session has no positional arguments."""
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.Starred(value=value):
            return _evaluate_arguments(value, constants)
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return [*_evaluate_arguments(element, constants) for element in elements][:_MAX_ARGUMENTS]
        case ast.Name(id="posargs") | ast.Attribute(attr="posargs"):
            return []
        case ast.Name(id=name) if name in constants:
            return constants[name]
        case ast.BoolOp(op=ast.Or(), values=values):
            return next(filter(None, (_evaluate_arguments(value, constants) for value in values)), [])
        case ast.Call(func=ast.Attribute(attr="dependency_groups"), args=[_, *groups]):
            return [
                *(f"--group={name}" for name in _evaluate_arguments(group, constants)) for group in groups
            ]
        case _:
            return [UNKNOWN_VALUE]
