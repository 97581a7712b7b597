"""Splits shell scripts into simple commands."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from itertools import batched

from crucible.utils.frozen import frozen_dataclass
from crucible.utils.text import split_words

UNKNOWN_VALUE = "$UNKNOWN"  # Replaces a value that is known only at run time.
_MAX_VALUE_CHARACTERS = 500  # Otherwise a script that repeats `A=$A$A` would expand exponentially.
_ASSIGNMENT_PATTERN = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE_PATTERN = re.compile(r"\$(?:\{(\w+)(?::?-([^{}]*))?\}|(\w+))")
_TOKEN_PATTERN = re.compile(
    r"""(?P<comment>\#[^\n]*)
    |(?P<redirection>(?:\d|&)?(?:>>?|<+)&?[ \t]*[^\s;&|()]*)
    |(?P<operator>&&|\|\||[;&|()\n])
    |(?P<word>(?:\$\((?:[^()]|\([^()]*\))*+\)|'[^']*'|"(?:[^"\\]|\\.)*+"|\\.|[^\s;&|()<>])++)""",
    re.VERBOSE | re.DOTALL,
)
_HERE_DOCUMENT_PATTERN = re.compile(r"""(?ms)<<-?[ ]*['"]?(\w+)['"]?[^\n]*\n.*?(?:^[ \t]*+\1$|\Z)""")
_BLOCK_DEPTH_CHANGES = {"if": 1, "for": 1, "while": 1, "until": 1, "case": 1, "{": 1}
_BLOCK_DEPTH_CHANGES |= {"fi": -1, "done": -1, "esac": -1, "}": -1}
_KEYWORDS = {*_BLOCK_DEPTH_CHANGES, "then", "else", "elif", "do", "!"}


@frozen_dataclass
class Command:
    argv: tuple[str, ...]
    cwd: str = "."  # Relative to the repository root.
    env: Mapping[str, str] = field(default_factory=dict)
    origin: tuple[str, ...] = ()  # The CI job, then the tox environment or nox session, if any.
    is_enforced: bool = True  # False if the command is conditional, or its failure is ignored.
    requirements: tuple[str, ...] = ()  # If set, the command runs in an environment with only these packages.
    file_list_command: str = ""  # If set, this shell command prints further arguments, NUL-separated.
    recipe: tuple[str, ...] = ()  # The argv of the recipe that prepares for this command and then runs it.
    coverage_launcher: tuple[str, ...] = ()  # Such as `coverage run` or `c8`, with its options.

    @property
    def is_resolved(self) -> bool:
        """Whether no argument depends on a value that is known only at run time."""
        return not any(re.search(r"\$[\w({]|`|\{\{", word) for word in (*self.argv, self.cwd))

    def with_argv(self, *argv: str) -> Command:
        return replace(self, argv=argv)

    def with_cwd(self, directory: str) -> Command:
        """Return a copy that runs in `directory`, which is relative to `cwd`."""
        return replace(self, cwd=self.resolve_path(directory))

    def resolve_path(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.cwd, path))


def parse_script(script: str, parent: Command, arguments: Sequence[str] = ()) -> Iterator[Command]:
    """Yield the simple commands of `script`, which inherit the directory and environment of `parent`."""
    script = _HERE_DOCUMENT_PATTERN.sub("", script.replace("\\\n", " "))
    script = re.sub(r'"?\$(?:[@*]|\{[@*]\})"?', lambda _: shlex.join(arguments), script)
    statements = list(_split_statements(script))
    variables = dict(parent.env)
    subshell_parents: list[Command] = []
    block_depth, previous_operator = 0, ""
    for index, (words, operator) in enumerate(statements):
        while words and words[0] in _KEYWORDS:
            block_depth += _BLOCK_DEPTH_CHANGES.get(words.pop(0), 0)
        next_words = statements[index + 1][0] if index + 1 < len(statements) else []
        ignores_failure = operator == "||" and next_words[:1] in (["true"], [":"], ["echo"])
        is_enforced = block_depth <= 0 and not ignores_failure and previous_operator not in ("|", "||")
        argv = [*_expand_word(word, variables) for word in words]
        is_export = argv[:1] == ["export"]
        assignments, argv = split_assignments(argv[1:] if is_export else argv)
        if argv[:1] in (["cd"], ["pushd"]) and is_enforced:
            parent = parent.with_cwd(argv[-1])
        elif argv:
            env = {**parent.env, **assignments}
            yield replace(parent, argv=tuple(argv), env=env, is_enforced=parent.is_enforced and is_enforced)
        elif is_enforced:
            variables |= assignments
            if is_export:
                parent = replace(parent, env={**parent.env, **assignments})
        if operator == "(":
            subshell_parents.append(parent)
        elif operator == ")" and subshell_parents:
            parent = subshell_parents.pop()
        previous_operator = operator


def split_and_list(script: str) -> list[str]:
    """Split `script` at each `&&`, unless it has another operator. The parts keep their quoting."""
    script = script.strip()
    operators = [token for token in _TOKEN_PATTERN.finditer(script) if token["operator"]]
    if any(operator[0] != "&&" for operator in operators):
        return [script]
    offsets = [0, *[*operator.span() for operator in operators], len(script)]
    return [script[start:end].strip() for start, end in batched(offsets, 2, strict=True)]


def split_assignments(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the leading `NAME=value` words as a mapping, and the remaining words."""
    assignments: dict[str, str] = {}
    for index, word in enumerate(words):
        if not (match := _ASSIGNMENT_PATTERN.fullmatch(word)):
            return assignments, list(words[index:])
        assignments[match[1]] = match[2]
    return assignments, []


def join_arguments(argv: Sequence[str]) -> str:
    """Quote `argv` for a shell. A plain path with `*` stays unquoted, so that the shell expands it."""
    return " ".join(
        word if re.fullmatch(r"[\w.][\w./-]*\*[\w./*-]*", word) else shlex.quote(word) for word in argv
    )


def _split_statements(script: str) -> Iterator[tuple[list[str], str]]:
    """Yield the words of each statement, still quoted, with the operator that terminates it."""
    words: list[str] = []
    for token in _TOKEN_PATTERN.finditer(f"{script}\n"):
        if token["word"]:
            words.append(token["word"])
        elif token["operator"]:
            yield words, token["operator"]
            words = []


def _expand_word(word: str, variables: Mapping[str, str]) -> list[str]:
    def get_value(match: re.Match[str]) -> str:
        value = variables.get(match[1] or match[3], match[0] if match[2] is None else match[2])
        return value if len(value) <= _MAX_VALUE_CHARACTERS else UNKNOWN_VALUE

    if not re.search(r"""[$'"\\]""", word):
        return [word]
    expanded = word if word.startswith("'") else _VARIABLE_PATTERN.sub(get_value, word)
    words = split_words(expanded)
    return [" ".join(words)] if _ASSIGNMENT_PATTERN.match(word) or "$(" in expanded else words
