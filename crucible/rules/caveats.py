"""Extracts a writer's caveats from its report, so that a judge sees them without its claims of success."""

import re

_LABEL = r"caveats?|(?:known )?limitations?|known issues?|open questions?"
_LABEL_PATTERN = re.compile(rf"(?im)(?:^[ \t#*_-]*|(?<=[.!] )[*_]*)(?:{_LABEL})[*_]*(?::[*_]*|[ \t]*$)[ \t]*")
_SECTION_END_PATTERN = re.compile(r"(?m)^#{1,6} |^\*\*[^*\n]+\*\*:?$|^```json|\n\n(?![ \t]|[-*] |\d+\. )")
_SENTENCE_END_PATTERN = re.compile(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*[-*] )")
# For a report without a label. "Does not" and "cannot" are absent, because they also describe a fix.
_HEDGE_PATTERN = re.compile(
    r"(?i)\b(?:(?:could|did|have|was|were|am) ?n[o'’]t|I can(?:not|['’]t)|unable|unsure|uncertain|untested"
    r"|unverified|not (?:yet|sure|tested|verified|handled|implemented|covered|supported)|assum(?:e|ed|ing)"
    r"|disagree|(?:finding|test) is (?:incorrect|wrong)|work-?around|still (?:fails?|needs?)|TODO)\b"
)
_NO_CAVEATS_PATTERN = re.compile(r"(?i)\W*(?:none|nothing|n/a|no caveats)\W*")


def extract_caveats(report: str) -> str | None:
    """Return the labelled caveats or, without a label, the sentences that admit a limit or a doubt.

    Returns an empty string if the report states that there are none, and None if it says nothing about them.
    """
    _, *sections = _LABEL_PATTERN.split(report)
    if sections:
        texts = (_SECTION_END_PATTERN.split(section.strip(), maxsplit=1)[0].strip() for section in sections)
        return "\n".join(text for text in texts if not _NO_CAVEATS_PATTERN.fullmatch(text)).strip()
    sentences = _SENTENCE_END_PATTERN.split(report.partition("```json")[0])
    return "\n".join(" ".join(text.split()) for text in sentences if _HEDGE_PATTERN.search(text)) or None
