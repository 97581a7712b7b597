"""Finds the repository's default pull request template."""

import re

from crucible.git.repository import Repository
from crucible.utils.text import truncate_middle

_MAX_TEMPLATE_CHARACTERS = 20_000
_DIRECTORIES = (".github/", ".gitea/", ".forgejo/", ".gitlab/merge_request_templates/", "./", "docs/")
_PATH_PATTERN = re.compile(
    r"(?i)(?:[^/]+/)?pull_request_template(?:\.md|\.txt)?|\.gitlab/merge_request_templates/default\.md"
)


def read_pull_request_template(repository: Repository, base: str) -> str:
    """Return the template in the commit `base` without its front matter, or "" if there is none."""
    entries = repository.git.read_fields("ls-tree", "-z", "--full-tree", base, "--", *_DIRECTORIES)
    for metadata, _, path in (entry.partition("\t") for entry in entries):
        mode, _, object_id = metadata.split()
        if mode.startswith("100") and _PATH_PATTERN.fullmatch(path):  # A regular file.
            text = repository.git.read_bytes("cat-file", "blob", object_id).decode(errors="replace")
            body = re.sub(r"(?s)\A---\n.*?\n---\n", "", text.replace("\r\n", "\n"))
            return truncate_middle(body.strip(), _MAX_TEMPLATE_CHARACTERS)
    return ""
