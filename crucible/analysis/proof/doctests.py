"""The section mergers for Python and text files, which restore missing doctest examples."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from crucible.analysis.documents import parse_python

_DefinitionNode = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_EXAMPLE_PATTERN = r"(?m)^[ \t]*>>>(?!>).*(?:\n(?![ \t]*(?:>>>|$)).*)*"


class _Docstring(NamedTuple):
    lines: slice  # An empty slice at the insertion point if there is no docstring.
    examples: set[str]


def merge_doctests(target: str, source: str) -> str | None:
    """Copy each docstring from `source` that has an example missing in `target`. Return None if none has.

    Definitions that exist only in `source` are ignored.
    """
    if ">>>" not in source:
        return None
    target_docstrings, source_docstrings = _parse_docstrings(target), _parse_docstrings(source)
    incomplete_names = [
        name
        for name, docstring in target_docstrings.items()
        if name in source_docstrings and source_docstrings[name].examples - docstring.examples
    ]
    target_lines, source_lines = target.split("\n"), source.split("\n")
    for name in reversed(incomplete_names):
        target_lines[target_docstrings[name].lines] = source_lines[source_docstrings[name].lines]
    return "\n".join(target_lines) if incomplete_names else None


def merge_text_doctests(target: str, source: str) -> str | None:
    """Return all of `source` if `target` lacks one of its examples, because they share one namespace."""
    return source if find_examples(source) - find_examples(target) else None


def find_examples(text: str) -> set[str]:
    """Return each example with its expected output, with normalized whitespace."""
    return {" ".join(example.split()) for example in re.findall(_EXAMPLE_PATTERN, text)}


def find_orphaned_examples(old_source: str, new_source: str) -> set[str]:
    """Return the examples that `merge_doctests` cannot restore, because their definition is gone."""
    old_docstrings, new_docstrings = _parse_docstrings(old_source), _parse_docstrings(new_source)
    return {*old_docstrings[name].examples for name in old_docstrings.keys() - new_docstrings.keys()}


def list_docstring_examples(source: str) -> set[str]:
    return {*docstring.examples for docstring in _parse_docstrings(source).values()}


def _parse_docstrings(text: str) -> dict[str, _Docstring]:
    """Return the docstrings by qualified name, in line order, or {} if `text` cannot be parsed."""
    docstrings = dict(_iterate_docstrings(module, "")) if (module := parse_python(text)) else {}
    return dict(sorted(docstrings.items(), key=lambda item: item[1].lines.start))


def _iterate_docstrings(node: ast.Module | _DefinitionNode, name: str) -> Iterator[tuple[str, _Docstring]]:
    if not node.body:
        return
    first_statement, text = node.body[0], ast.get_docstring(node)
    decorators = first_statement.decorator_list if isinstance(first_statement, _DefinitionNode) else []
    start = (decorators[0] if decorators else first_statement).lineno - 1
    examples = find_examples(text or "")
    yield name, _Docstring(slice(start, start if text is None else first_statement.end_lineno), examples)
    for child in node.body:
        if isinstance(child, _DefinitionNode):
            yield from _iterate_docstrings(child, f"{name}.{child.name}")
