"""Makes hidden characters visible in text that the operator must review."""

import re

from crucible.utils.redaction import redact

_NON_ASCII_OR_CONTROL = re.compile(r"[^\t\n -~]")
_CONTROL_PICTURES_OFFSET = 0x2400


def escape_invisible_characters(text: str) -> str:
    """Redact `text` and replace its control and invisible characters with visible symbols.

    Stripping them instead could hide code from the reviewer.
    """

    def escape_match(match: re.Match[str]) -> str:
        if match[0].isprintable():
            return match[0]
        code_point = ord(match[0])
        return chr(_CONTROL_PICTURES_OFFSET + code_point) if code_point < 0x20 else f"<U+{code_point:04X}>"

    return _NON_ASCII_OR_CONTROL.sub(escape_match, redact(text))
