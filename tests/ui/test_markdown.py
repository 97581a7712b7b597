import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crucible.ui.render.lines import get_plain_text, measure_line, truncate_line, wrap_line
from crucible.ui.render.markdown import render_markdown
from crucible.ui.render.markdown_stream import MarkdownStream
from crucible.utils.redaction import register_secret

REPLY = """\
# Plan

Return a `List<T>`, as **the docs** say: [guide](https://example.com/guide).

1. First
   - inner
2. Second

   More of the second.

```python
def add(a, b):

    return a + b
```

> Quoted

| Name | Count |
|---|--:|
| one | 1 |
"""


def get_plain_rows(lines):
    return [get_plain_text(line).rstrip() for line in lines]


def render_streamed(text, chunk_size, width=70):
    stream, lines = MarkdownStream(), []
    for start in range(0, len(text), chunk_size):
        stream.append_text(text[start : start + chunk_size])
        lines += stream.pop_lines(width)
    return lines + stream.pop_lines(width, final=True)


def test_markdown_renders_every_block_type():
    assert get_plain_rows(render_markdown(REPLY, 70)) == [
        "Plan",
        "",
        "Return a List<T>, as the docs say: guide (https://example.com/guide).",
        "",
        "1. First",
        "   • inner",
        "2. Second",
        "",
        "   More of the second.",
        "",
        "def add(a, b):",
        "",
        "    return a + b",
        "",
        "│ Quoted",
        "",
        "Name   Count",
        "────────────",
        "one        1",
    ]


@pytest.mark.parametrize("chunk_size", [1, 7, 10_000])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_streamed_output_is_independent_of_chunk_size(chunk_size, line_end):
    assert get_plain_rows(render_streamed(REPLY.replace("\n", line_end), chunk_size)) == get_plain_rows(
        render_markdown(REPLY, 70)
    )


def test_table_wraps_widest_column_and_preserves_text_at_any_width():
    table = "| Key | Does | N |\n|---|---|--:|\n| `界` | one two three four five | 10 |\n| k |\n"
    assert get_plain_rows(render_markdown(table, 25)) == [
        "Key   Does              N",
        "─────────────────────────",
        "界    one two three    10",
        "      four five",
        "k",
    ]
    for width in range(2, 45):
        lines = render_markdown(table, width)
        assert max(map(measure_line, lines)) <= width
        assert sorted(filter(str.isalnum, "".join(get_plain_rows(lines)))) == sorted(
            filter(str.isalnum, table)
        )


def test_multiline_string_is_highlighted_across_chunks():
    lines = render_streamed('```python\ndef f():\n    """One\n    two"""\n```', 3)
    assert ("class:syntax-keyword", "def") in lines[0]
    assert {style for style, _ in lines[2]} == {"class:syntax-string"}


@pytest.mark.parametrize(
    ("prefix", "row"),
    [
        ("", "line {n}\n"),
        ("", "{n}. line {n}\n"),
        ("- top\n", "  - line {n}\n"),
        ("", "> line {n}\n"),
        ("```python\n", "x = 'line {n}'\n"),
        ("1. top\n   ```\n", "   line {n}\n"),
        ("| a | b |\n|---|---|\n", "| line {n} | x |\n"),
        ("", "This is line{n}, with more words. "),
    ],
)
def test_long_block_is_emitted_incrementally_without_duplicates(prefix, row):
    stream, lines = MarkdownStream(), []
    stream.append_text(prefix)
    for number in range(1, 301):
        stream.append_text(row.format(n=number))
        lines += stream.pop_lines(70)
    assert len(stream.render_tail(70)) < 70
    words = " ".join(get_plain_rows(lines + stream.pop_lines(70, final=True))).replace("line ", "line")
    assert [int(word.strip("',")[4:]) for word in words.split() if "line" in word] == list(range(1, 301))


def test_secrets_and_control_sequences_are_removed_across_chunks():
    secret = register_secret("sk-streamed-secret-value")
    text = f"a \x1b]52;c;ZXZpbA==\x07b \x1b[2J&#x202e;c {secret}\n```\n\x1b[31md {secret}\n```"
    assert get_plain_rows(render_streamed(text, 2)) == ["a b c [redacted]", "d [redacted]"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*"\n\n\n -*>|`#[]()1.\t\x1b界é", "```", "word ", "|---|", "    "])),
    st.integers(1, 9),
)
def test_streamed_output_never_contains_control_characters(fragments, chunk_size):
    assert all(
        get_plain_text(line).isprintable() for line in render_streamed("".join(fragments), chunk_size, 20)
    )


@given(st.lists(st.text("ab 界\n\t", max_size=30), max_size=4), st.integers(2, 30))
def test_wrapped_lines_fit_width_and_preserve_text(fragments, width):
    line = [(f"class:s{index}", text) for index, text in enumerate(fragments)]
    rows = wrap_line(line, width)
    assert all(measure_line(row) <= width for row in [*rows, truncate_line(line, width)])
    assert "".join("".join(get_plain_rows(rows)).split()) == "".join("".join(fragments).split())
