"""Extracts the secrets from a chunk of any copied file, in linear time.

A config file is parsed whole. In data and binary files, only the text around a keyword is parsed.
"""

import os
import posixpath
import re
from collections.abc import Iterator

from crucible.analysis.risk.copied_secrets import DOTENV_NAME_PATTERN, CopiedSecret, extract_secrets
from crucible.utils.file_chunks import OVERLAP_BYTES, FileChunk

_MAX_CONFIG_BYTES = 256_000
_MAX_NAME_LENGTH = 60
_KEYWORDS = (b"secret", b"pass", b"key", b"token", b"pwd", b"phrase", b"credential", b"auth", b"salt", b"dsn")
# These match lowercase content. Each starts with a literal, which is many times faster than an alternation.
_NAME_END_PATTERNS = [
    re.compile(keyword + rb"""(?:word|wd)?s?(?![a-z])[\w.-]{0,%d}\\?["']?[ \t]*[=:]""" % _MAX_NAME_LENGTH)
    for keyword in _KEYWORDS
]
_NAME_START_PATTERN = re.compile(rb"[\w.-]*")
# The quotes of JSON inside a JSON string are escaped.
_VALUE_PATTERN = re.compile(
    rb""">?[ \t]*(?:\\?"((?:[^"\\\0-\x1f]|\\[^"]){8,4096}+)\\?"|'([^'\0-\x1f]{8,4096}+)'"""
    rb"""|([\w!#$%*+/=?@^~.:-]{8,4096}+)(?=[\0-\x20&;"'<]))"""
)
_URL_PASSWORD_PATTERN = re.compile(rb"://[\w.%+-]{0,200}+:[^\0-\x20/@]{8,200}+@")
_PRIVATE_KEY_PATTERN = re.compile(
    rb"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,30}-----(?:[^-]|-(?!----))*+-----END"
)
_EXECUTABLE_HEADERS = (
    b"\x7fELF",
    b"\xcf\xfa\xed\xfe",
    b"\xca\xfe\xba\xbe",
    b"\0asm",
    b"MZ\x90\0",
    b"!<arch>",
)
# In a dependency, only these hold the user's own settings. Its code has many names such as `token`.
_SETTINGS_NAME_PATTERN = re.compile(
    r"\.env(?!.*\.(?:example|sample|template|dist)$)(?:\..+)?|\.(?:npm|net|pypi|env)rc|\.yarnrc(?:\.yml)?"
    r"|.+\.tf(?:state|vars)(?:\.backup)?|pip\.conf|auth\.json|config|(?:application.*|gradle)\.(?:properties|ya?ml)"
    r"|(?:post)?activate(?:\.(?:c?sh|fish))?|env_vars\.sh|state"  # Variables of a virtualenv or of conda.
    r"|(?:\.git-)?credentials|(?:credentials|secrets|service[-_]account)\.(?:json|toml|ya?ml)"
)


def is_settings_file(path: str) -> bool:
    return bool(_SETTINGS_NAME_PATTERN.fullmatch(posixpath.basename(path)))


def is_executable(chunk: FileChunk) -> bool:
    return chunk.is_first and chunk.content.startswith(_EXECUTABLE_HEADERS)


def extract_chunk_secrets(chunk: FileChunk) -> list[CopiedSecret]:
    content = chunk.content.removeprefix(b"\xef\xbb\xbf")
    is_text = b"\0" not in content
    if is_text and re.search(DOTENV_NAME_PATTERN, posixpath.basename(chunk.name)):
        return extract_secrets(chunk.name, os.fsdecode(_trim_partial_lines(content, chunk)))
    if is_text and chunk.is_first and len(content) <= _MAX_CONFIG_BYTES:
        return extract_secrets(chunk.name, os.fsdecode(content)) if _may_have_secrets(content) else []
    excerpts = dict.fromkeys(_iterate_excerpts(content + b"\n" if chunk.is_last else content))
    return [*extract_secrets(chunk.name, os.fsdecode(excerpt)) for excerpt in excerpts]


def _may_have_secrets(content: bytes) -> bool:
    is_single_token = len(content) <= OVERLAP_BYTES and len(content.split(maxsplit=1)) == 1
    has_url_password = re.search(rb"://[^\s/:@]*+:[^\s/]+@", content)
    return bool(
        is_single_token or has_url_password or b"PRIVATE KEY" in content or any(_iterate_names(content))
    )


def _trim_partial_lines(content: bytes, chunk: FileChunk) -> bytes:
    """Drop the lines that a chunk's boundary cuts, if the adjacent chunk contains them."""
    start = 0 if chunk.is_first else content.find(b"\n", 0, OVERLAP_BYTES) + 1
    end = -1 if chunk.is_last else content.rfind(b"\n", -OVERLAP_BYTES)
    return content[start:end] if end >= 0 else content[start:]


def _iterate_names(content: bytes) -> Iterator[re.Match[bytes]]:
    """Match from each keyword to its assignment operator, except for a bare `key`, which is data."""
    lowercase_content = content.lower()
    for pattern in _NAME_END_PATTERNS:
        for match in pattern.finditer(lowercase_content):
            if not match[0].startswith(b"key") or _read_name_prefix(content, match.start()):
                yield match


def _read_name_prefix(content: bytes, index: int) -> bytes:
    match = _NAME_START_PATTERN.match(content[max(index - _MAX_NAME_LENGTH, 0) : index][::-1])
    return match[0][::-1] if match else b""


def _iterate_excerpts(content: bytes) -> Iterator[bytes]:
    for pattern in (_PRIVATE_KEY_PATTERN, _URL_PASSWORD_PATTERN):
        yield from pattern.findall(content)
    for name_end in _iterate_names(content):
        if value_match := _VALUE_PATTERN.match(content, name_end.end()):
            value = b"".join(value_match.groups(b""))
            # In data, `token` and `sort_key` usually name a word. A generated credential has a digit.
            if name_end[0].startswith((b"secret", b"passw")) or re.search(rb"\d", value):
                name = content[name_end.start() : name_end.end()].rstrip(b"=: \t\"'\\")
                quote = b"'" if b'"' in value else b'"'
                yield b"%s%s=%s%s%s" % (
                    _read_name_prefix(content, name_end.start()),
                    name,
                    quote,
                    value,
                    quote,
                )
