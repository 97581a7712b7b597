"""Renders events for the scrollback and the transcript screen."""

from crucible.domain.events import (
    DispatchStarted,
    Event,
    Notice,
    OperatorMessage,
    SupervisorMessage,
    ToolUsed,
)
from crucible.ui.render.cards import render_heading
from crucible.ui.render.entries import ScrollbackEntry, build_event_entry, is_redundant_event
from crucible.ui.render.lines import (
    FAINT,
    LABEL,
    MUTED,
    StyledLine,
    add_gutter,
    get_plain_text,
    join_parts,
    measure_line,
    prefix_lines,
    truncate_line,
    wrap_line,
)
from crucible.ui.render.markdown import render_markdown
from crucible.utils.text import format_count

_MAX_BODY_ROWS, _MAX_OUTPUT_ROWS, _MAX_OPERATOR_ROWS = 8, 5, 30


def render_event(event: Event, width: int, *, full: bool = False) -> list[StyledLine]:
    """Render `event`. Unless `full` is set, redundant events are omitted and long text is truncated."""
    entry = build_event_entry(event)
    if entry is None or (not full and (is_redundant_event(event) or isinstance(event, DispatchStarted))):
        return []
    match event:
        case OperatorMessage():
            text = event.text if full else event.text[: (_MAX_OPERATOR_ROWS + 1) * width]
            rows = wrap_line([("bold", text.rstrip())], width - 2)
            if not full and (len(rows) > _MAX_OPERATOR_ROWS or text != event.text):
                rows = [
                    *rows[: _MAX_OPERATOR_ROWS - 1],
                    [(FAINT, f"… {format_count(len(event.text), 'character')} in total")],
                ]
            return prefix_lines([(LABEL, "❯ ")], rows)
        case SupervisorMessage():
            return render_markdown(event.text, width)
        case ToolUsed(state="started") if not full:
            return [truncate_line([(FAINT, "· "), (MUTED, f"{event.name} {event.text}")], width)]
        case Notice():
            label: StyledLine = [(f"bold class:{entry.tone}", f"{entry.label.upper():7} ")]
            task_prefix = f"{event.task_id}: " if event.task_id and event.task_id not in entry.body else ""
            return add_gutter(
                f"class:{entry.tone}",
                prefix_lines(label, wrap_line([("", task_prefix + entry.body)], width - 10)),
            )
    return render_entry(entry, event.task_id, width, full=full)


def render_entry(
    entry: ScrollbackEntry, task_id: str | None, width: int, *, full: bool = False
) -> list[StyledLine]:
    style, body_width = f"class:{entry.tone}", width - 4
    columns = render_heading(entry.label, task_id, entry.status, style)
    description = join_parts([[("", entry.subject)], *([(MUTED, detail)] for detail in entry.details)])
    body = [row for row in wrap_line([("", entry.body.strip())], body_width) if row or full]
    output = [row for row in wrap_line([(MUTED, entry.output.strip())], body_width) if row]
    if not full:
        output = output[-_MAX_OUTPUT_ROWS:]
        if entry.label != "task":  # A status reason ends with a suggested command, which must stay visible.
            body = _truncate_rows(body, _MAX_BODY_ROWS)
    header = prefix_lines(
        truncate_line(columns, width - 2), wrap_line(description, width - 2 - measure_line(columns))
    )
    return add_gutter(
        style,
        [*header, *([("", "  "), *row] for row in [*body, *output] if get_plain_text(row) or len(body) > 1)],
    )


def _truncate_rows(rows: list[StyledLine], max_rows: int) -> list[StyledLine]:
    if len(rows) <= max_rows + 1:
        return rows
    return [*rows[:max_rows], [(FAINT, f"… {format_count(len(rows) - max_rows, 'more line')}")]]
