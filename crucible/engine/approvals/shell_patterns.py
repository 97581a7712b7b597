"""Decides which rules of `permissions.allowed_tools`, and which grants, cover a request."""

import glob
import re
import shlex
from collections.abc import Collection
from fnmatch import fnmatchcase

_SEPARATORS = {"&&", "||", ";", "|"}
_SUBSTITUTION_OR_NEWLINE = re.compile(r"[`\n\r]|\$[({]")
_HARMLESS_REDIRECTION = re.compile(r"\s(2>&1|2?>\s?/dev/null)(?=\s|$)")


def build_shell_rule(command: str) -> str:
    """Return the pattern that "allow for the session" offers: the program and any subcommand."""
    parts = _split_commands(command)
    prefix = (
        re.match(r"[\w./-]+( -m [\w.]+| [a-z][\w-]*(?= |$))?", parts[0])
        if parts and len(parts) == 1
        else None
    )
    is_inline_script = prefix and parts and re.match(r" -[ce]\b|=", parts[0][prefix.end() :])
    return f"shell:{prefix[0]} *" if prefix and not is_inline_script else f"shell:{glob.escape(command)}"


def is_command_allowed(rules: Collection[str], command: str) -> bool:
    """Require a rule for every command in a list or pipeline, or `pytest *` would cover `pytest; rm -r ~`."""
    patterns = [rule.removeprefix("shell:") for rule in rules if rule.startswith("shell:")]
    if "*" in patterns or command in patterns or glob.escape(command) in patterns:
        return True
    parts = _split_commands(command)
    return bool(parts) and all(
        any(fnmatchcase(part, pattern) or part == pattern.removesuffix(" *") for pattern in patterns)
        for part in parts or ()
    )


def _split_commands(command: str) -> list[str] | None:
    """Return the simple commands, or None if `command` has a substitution, redirection or subshell."""
    if _SUBSTITUTION_OR_NEWLINE.search(command):
        return None
    lexer = shlex.shlex(_HARMLESS_REDIRECTION.sub("", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    parts: list[list[str]] = [[]]
    try:
        for token in lexer:
            if token in _SEPARATORS:
                parts.append([])
            elif token and set(token) <= set("();<>|&"):
                return None
            else:
                parts[-1].append(token)
    except ValueError:
        return None
    return [" ".join(part) for part in parts if part]
