"""`crucible serve`."""

import click

from crucible.cli.options import CliCommand, json_option, open_client, open_project
from crucible.cli.output import echo, echo_json
lazy from crucible.cli.engine_session import run_interruptibly, start_engine
lazy from crucible.config.log_file import start_logging
lazy from crucible.config.project import Project, load_project
lazy from crucible.domain.task import Task
lazy from crucible.integrations.dashboard.alerts import AlertmanagerWebhook
lazy from crucible.integrations.dashboard.layout import DashboardTheme
lazy from crucible.integrations.dashboard.origin import parse_origin
lazy from crucible.integrations.dashboard.server import DashboardServer
lazy from crucible.ui.render.entries import TASK_TONES, build_event_entry
lazy from crucible.ui.render.theme import THEMES


@click.command(cls=CliCommand)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="Listen on port N. The default is any free port.",
)
@click.option(
    "--origin", metavar="URL", help="Also accept requests from a reverse proxy at URL, such as a VPN's."
)
@click.option(
    "--alertmanager", is_flag=True, help="Also accept Alertmanager webhooks, and queue their tasks."
)
@json_option
def serve(port: int, origin: str | None, alertmanager: bool, as_json: bool) -> None:
    """Serve the dashboard on the loopback interface: the task board, dependency graph, evidence and charts.

    You can approve, request changes, answer, retry and cancel there. Its URL contains an access token, which
    changes at every start.
    """
    proxy_origin = parse_origin(origin) if origin else None
    project = open_project(require_trust=alertmanager)
    client = open_client(project)
    start_logging(project)
    webhook = AlertmanagerWebhook(client, _print_queued_task) if alertmanager else None
    dashboard = DashboardServer(
        client,
        build_dashboard_appearance(project),
        lambda: start_engine(load_project(project.flags), quiet=True),
        port,
        proxy_origin,
        webhook,
    )
    _print_endpoints(dashboard, webhook, as_json)
    run_interruptibly(dashboard.serve())


def build_dashboard_appearance(project: Project) -> DashboardTheme:
    return DashboardTheme(THEMES[project.config.options.tui.theme]._asdict(), TASK_TONES, build_event_entry)


def _print_endpoints(dashboard: DashboardServer, webhook: AlertmanagerWebhook | None, as_json: bool) -> None:
    webhook_url = f"{dashboard.origin}/alertmanager"
    if as_json:
        webhook_fields = {"webhook": webhook_url, "token_file": webhook.token_file} if webhook else {}
        echo_json({"url": dashboard.url, "port": dashboard.port, **webhook_fields})
        return
    echo(f"Dashboard: {dashboard.url}")
    if not dashboard.url.startswith(dashboard.origin):
        echo(f"The reverse proxy must forward to {dashboard.origin}")
    if webhook:
        echo(f"Webhook:   {webhook_url}\nThe webhook's bearer token is in {webhook.token_file}")
        echo("To process the tasks that alerts queue, run: crucible work --watch")
    echo("Press Ctrl+C to stop.", err=True)


def _print_queued_task(task: Task) -> None:
    echo(f"Queued {task.id}: {task.title}", err=True)
