"""Creates the client for a ticket reference."""

from crucible.config.schema import Config
from crucible.integrations.trackers.credentials import create_api_client
from crucible.integrations.trackers.issues import GitHubTicketClient, GitLabTicketClient
from crucible.integrations.trackers.jira import JiraTicketClient
from crucible.integrations.trackers.linear import LinearTicketClient
from crucible.integrations.trackers.references import TicketReference, TrackerName
from crucible.integrations.trackers.ticket import TicketClient

_CLIENT_CLASSES: dict[TrackerName, type[TicketClient]] = {
    "github": GitHubTicketClient,
    "gitlab": GitLabTicketClient,
    "gitea": GitHubTicketClient,
    "jira": JiraTicketClient,
    "linear": LinearTicketClient,
}


def create_ticket_client(reference: TicketReference, config: Config) -> TicketClient:
    return _CLIENT_CLASSES[reference.tracker](create_api_client(reference, config), reference)
