"""CPU time to render a streamed reply, by size and Markdown structure. It should be linear in the size.

Run: python -m benchmarks.chat_reply
"""

import time

from crucible.domain.events import SupervisorDelta, SupervisorMessage
from crucible.ui.progress.feed import ScrollbackQueue

MARKDOWN_STRUCTURES = {
    "paragraphs": ("", "Some **prose** with `code` in it, long enough to fill a line or so.\n\n"),
    "one paragraph": ("", "Some **prose** with `code` in it, long enough to fill a line or so.\n"),
    "one line": ("", "Some **prose** with `code` in it, and no line feed at all. "),
    "one list": ("", "- An item, with `code` in it\n  - and one inside it\n"),
    "one code block": ("```python\n", 'def add(a, b):\n    return a + b  # "Adds."\n'),
    "one table": ("| Name | Count |\n|---|---|\n", "| a name | 12345 |\n"),
}
REPLY_LENGTHS = (25_000, 100_000, 400_000)
CHARACTERS_PER_FRAME = 200  # 2,000 per second.


def measure_render_seconds(text):
    feed, start_time = ScrollbackQueue(), time.process_time()
    for offset in range(0, len(text), CHARACTERS_PER_FRAME):
        feed.handle_event(SupervisorDelta(text[offset : offset + CHARACTERS_PER_FRAME]), 0)
        feed.pop_lines(100)
        feed.render_tail(100)
    feed.handle_event(SupervisorMessage(text), 0)
    feed.pop_lines(100)
    return time.process_time() - start_time


if __name__ == "__main__":
    print(f"{'':16}", *(f"{size // 1000:>4} KB" for size in REPLY_LENGTHS))
    for name, (prefix, fragment) in MARKDOWN_STRUCTURES.items():
        measure_render_seconds(prefix + fragment * 3)  # Warm up lazy imports.
        print(
            f"{name:16}",
            *(
                f"{measure_render_seconds(prefix + fragment * (size // len(fragment))):6.2f}s"
                for size in REPLY_LENGTHS
            ),
        )
