"""Renders Markdown as styled lines. Code blocks have no border or indent, so that they can be copied."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

from crucible.ui.render.highlight import highlight_code
from crucible.ui.render.lines import (
    ACCENT,
    FAINT,
    LABEL,
    MUTED,
    StyledLine,
    fold_line,
    get_plain_text,
    prefix_lines,
    wrap_line,
)
from crucible.ui.render.table import render_table
from crucible.utils.redaction import redact

# HTML is disabled so that `List<T>` stays text. The other disabled rules make a line depend on distant lines,
# which would prevent streaming.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
PARSER.disable(["lheading", "code", "reference"])
_INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "class:link"}


def render_markdown(text: str, width: int) -> list[StyledLine]:
    return _render_blocks(Node(PARSER.parse(redact(text))).children, width)


def _render_blocks(nodes: Sequence[Node], width: int) -> list[StyledLine]:
    """Render `nodes`, with a blank line wherever the source has one between two blocks."""
    lines: list[StyledLine] = []
    previous_end_line = None
    for node in nodes:
        if previous_end_line is not None and node.map and node.map[0] > previous_end_line:
            lines.append([])
        lines += _render_block(node, width)
        previous_end_line = _get_end_line(node)
    return lines


def _get_end_line(node: Node) -> int:
    """Return the source line where the text of `node` ends. A list's `map` includes trailing blank lines."""
    if node.type in ("bullet_list", "ordered_list", "list_item") and node.children:
        return _get_end_line(node.children[-1])
    return node.map[1] if node.map else 0


def _render_block(node: Node, width: int) -> list[StyledLine]:
    match node.type:
        case "heading":
            return wrap_line(_render_inline(node, LABEL if node.tag in ("h1", "h2") else "bold"), width)
        case "fence":
            code = highlight_code(node.content.removesuffix("\n"), node.info.strip().partition(" ")[0])
            return [*fold_line(line, width) for line in code]
        case "bullet_list" | "ordered_list":
            return _render_blocks(node.children, width)
        case "list_item":
            marker = f"{node.info}. " if node.info else "• "
            return prefix_lines(
                [(ACCENT, marker)], _render_blocks(node.children, width - len(marker)) or [[]]
            )
        case "blockquote":
            return [[(FAINT, "│ "), *line] for line in _render_blocks(node.children, width - 2)]
        case "hr":
            return [[(FAINT, "─" * min(width, 24))]]
        case "table":
            rows = [row.children for part in node.children for row in part.children]
            right_aligned = ["right" in str(cell.attrs.get("style")) for cell in rows[0]]
            cells = [
                [_render_inline(cell, LABEL if cell.type == "th" else "") for cell in row] for row in rows
            ]
            return render_table(cells, right_aligned, width)
    return wrap_line(_render_inline(node, ""), width)


def _render_inline(node: Node, style: str) -> StyledLine:
    match node.type:
        case "text":
            return [(style, node.content)]
        case "code_inline":
            return [(f"{style} class:code", node.content)]
        case "softbreak" | "hardbreak":
            return [("", "\n")]
    child_style = f"{style} {_INLINE_STYLES[node.type]}" if node.type in _INLINE_STYLES else style
    line = [*_render_inline(child, child_style) for child in node.children]
    url = node.attrs.get("href") or node.attrs.get("src")
    return [*line, (MUTED, f" ({url})")] if url and url != get_plain_text(line) else line
