"""`crucible stats`: shows tokens, cost and time by day, model and station."""

import click

from crucible.cli.options import CliCommand, json_option, open_client, open_project
from crucible.cli.output import echo, echo_json, echo_table, open_output
from crucible.cli.tables.model import OutputTable, TableRow, build_columns
from crucible.utils.text import format_count, format_usd
from crucible.utils.time_format import format_duration
lazy from crucible.cli.serve import build_dashboard_appearance
lazy from crucible.domain.usage import (
    BuilderTotals,
    FirstPassRate,
    UsageGrouping,
    UsageTotals,
    get_period_start,
)
lazy from crucible.integrations.dashboard.charts import render_charts
lazy from crucible.integrations.dashboard.layout import render_standalone_page
lazy from crucible.utils.json import Json

_GROUPINGS: tuple[UsageGrouping, ...] = ("day", "model", "station")
_NUMERIC_HEADINGS = ("calls", "input", "cached", "output", "cost", "time")


@click.command(cls=CliCommand)
@click.option(
    "--days", type=click.IntRange(1, 36500), metavar="N", help="Include only the last N days, counting today."
)
@click.option(
    "--html",
    "html_path",
    is_flag=False,
    flag_value="crucible-stats.html",
    metavar="[FILE]",
    help="Write the charts as one HTML page. FILE defaults to crucible-stats.html, and - means stdout.",
)
@json_option
def stats(days: int | None, html_path: str | None, as_json: bool) -> None:
    """Show tokens, cost and time by day, model and station, and how often tasks pass on the first attempt."""
    if html_path is not None:
        if as_json:
            raise click.UsageError("--html cannot be combined with --json.")
        _write_html_page(html_path, days)
        return
    project = open_project(require_trust=False)
    usage, since = open_client(project).usage, get_period_start(days)
    total = next(iter(usage.get_totals("all", since)), UsageTotals("all"))
    groups = {grouping: usage.get_totals(grouping, since) for grouping in _GROUPINGS}
    task_rate = usage.get_task_first_pass_rate(since)
    judge_rates = usage.get_judge_first_pass_rates(since)
    builders = usage.get_builder_totals(project.config, since)
    if as_json:
        rates_by_station = {name: _serialize_rate(rate) for name, rate in judge_rates.items()}
        echo_json(
            {
                "total": total._asdict(),
                **{f"by_{grouping}": [row._asdict() for row in rows] for grouping, rows in groups.items()},
                "first_pass": {**_serialize_rate(task_rate), "by_station": rates_by_station},
                "by_builder": [_serialize_builder(builder) for builder in builders],
            }
        )
        return
    if not total.calls:
        echo(f"Nothing has run in this project {'in that period' if days else 'yet'}.")
        return
    for grouping, rows in groups.items():
        echo_table(_build_usage_table(grouping, rows, total))
        echo()
    if builders:
        echo_table(_build_builder_table(builders))
        echo()
    echo(_format_total(total))
    for name, rate in {"tasks": task_rate, **judge_rates}.items():
        if rate.of:
            echo(f"First pass, {name}: {rate.passed} of {rate.of} ({rate.rate:.0%})")


def _write_html_page(path: str, days: int | None) -> None:
    project = open_project(require_trust=False)
    charts = render_charts(open_client(project), get_period_start(days))
    page = render_standalone_page(project.root.name, build_dashboard_appearance(project), charts)
    with open_output(path) as file:
        file.write(page.encode())
    if path != "-":
        echo(f"Wrote {project.cwd / path}")


def _serialize_rate(rate: FirstPassRate) -> Json:
    return {**rate._asdict(), "rate": rate.rate}


def _serialize_builder(builder: BuilderTotals) -> Json:
    return {**builder._asdict(), "first_pass": _serialize_rate(builder.first_pass)}


def _build_builder_table(builders: list[BuilderTotals]) -> OutputTable:
    numeric_headings = ("attempts", "first pass", "repairs", "per attempt")
    rows: list[TableRow] = [
        [
            backend,
            model or "(default)",
            f"{rate.of:,}",
            f"{rate.rate:.0%}",
            f"{count:,}",
            f"{count / rate.of:.1f}",
        ]
        for backend, model, rate, count in builders
    ]
    return OutputTable(build_columns("builder", "model", *numeric_headings, numeric=numeric_headings), rows)


def _build_usage_table(grouping: UsageGrouping, rows: list[UsageTotals], total: UsageTotals) -> OutputTable:
    return OutputTable(
        build_columns(grouping, *_NUMERIC_HEADINGS, numeric=_NUMERIC_HEADINGS),
        [_build_row(row) for row in rows],
        totals=_build_row(total._replace(name="Total")),
    )


def _build_row(usage: UsageTotals) -> TableRow:
    cost = format_usd(usage.cost)
    if usage.unpriced and usage.cost is not None:
        cost += "+"
    counts = (f"{count:,}" for count in (usage.calls, usage.input, usage.cached, usage.output))
    return [usage.name, *counts, cost, format_duration(usage.seconds)]


def _format_total(total: UsageTotals) -> str:
    text = f"In all: {format_count(total.input + total.output, 'token')}, cost {format_usd(total.cost)}"
    if total.unpriced and total.cost:
        text += f", and {format_count(total.unpriced, 'call')} with no price"
    return f"{text}."
