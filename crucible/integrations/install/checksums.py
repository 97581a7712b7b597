"""A checksum line that detects whether the user has edited an installed file."""

import hashlib


def append_checksum(body: str, comment_template: str) -> str:
    """Return `body` with a last line: `comment_template`, with the checksum in place of `{}`."""
    checksum = hashlib.sha256(body.encode()).hexdigest()[:12]
    return f"{body}\n{comment_template.format(checksum)}\n"


def has_valid_checksum(text: str, comment_template: str) -> bool:
    body = text.removesuffix("\n").rpartition("\n")[0]
    return text == append_checksum(body, comment_template)
