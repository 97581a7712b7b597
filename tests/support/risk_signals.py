"""Finds the risk signals of changes that are written directly as git trees."""

from crucible.analysis.risk.detect import find_risk_signals
from crucible.git.command import Git
from crucible.git.repository import Repository


def write_change(environment, before, edits):
    """Write `before`, then `edits` (None deletes a file). Return a `Git`, both trees and the changes."""
    git, stream = Git(environment.repo), bytearray()
    for files in (before, edits):
        stream += b"commit refs/heads/change\ncommitter Test <test@localhost> 0 +0000\ndata 0\n"
        for path, text in files.items():
            if text is None:
                stream += b"D %b\n" % path.encode()
            else:
                content = text if isinstance(text, bytes) else text.encode()
                stream += b"M 644 inline %b\ndata %d\n%b\n" % (path.encode(), len(content), content)
    git("fast-import", "--quiet", "--force", stdin=bytes(stream))
    trees = git("rev-parse", "change~^{tree}", "change^{tree}").split()
    return git, *trees, Repository(environment.repo, environment.root).list_changes(*trees)


def find_signals(environment, before, edits):
    return find_risk_signals(*write_change(environment, before, edits))


def list_kinds(environment, before, edits):
    return [signal.kind for signal in find_signals(environment, before, edits)]


def assert_snippet_kinds(environment, snippets, expected_kinds, before=None):
    """Add each snippet as a file of its own, and compare the kinds of signals that each file raises.

    `snippets` maps a file name to a list of sources, or of pairs of an old and a new source.
    """
    cases = {
        f"p{index}/{name}": snippet if isinstance(snippet, tuple) else (None, snippet)
        for name, values in snippets.items()
        for index, snippet in enumerate(values)
    }
    paths = list(cases)
    for start in range(0, len(paths), 15):  # Stays below the limit on signals of one kind.
        batch = {path: cases[path] for path in paths[start : start + 15]}
        old_files = {path: old for path, (old, _) in batch.items() if old is not None}
        new_files = {path: new for path, (_, new) in batch.items()}
        signals = find_signals(environment, {**(before or {}), **old_files}, new_files)
        kinds = {path: [signal.kind for signal in signals if signal.path == path] for path in batch}
        assert {(path, batch[path]): kinds[path] for path in batch if kinds[path] != expected_kinds} == {}
