"""Tickets from GitHub, GitLab, Gitea, Jira and Linear. The clients are imported on first use."""

from typing import Any, get_args

from crucible.config.schema import Config, WriteBackAction
from crucible.errors import UsageError
from crucible.utils.text import truncate_to_line
lazy from crucible.integrations.trackers.factory import create_ticket_client
lazy from crucible.integrations.trackers.references import parse_reference
lazy from crucible.integrations.trackers.ticket import Ticket

_WRITE_BACK_ACTIONS = get_args(WriteBackAction)


def fetch_ticket(reference: str, config: Config) -> Ticket:
    return create_ticket_client(parse_reference(reference, config), config).fetch_ticket()


def fetch_ticket_fields(
    reference: str, config: Config, note: str = "", write_back: str | None = None
) -> dict[str, Any]:
    """Return the `TaskSpec` fields for `--from`, given the operator's `note` and the `--write-back` value."""
    actions = None if write_back is None else _parse_write_back_flag(write_back)
    ticket = fetch_ticket(reference, config)
    return {
        "title": truncate_to_line(ticket.title),
        "goal": ticket.format_goal(note),
        "source": ticket.source,
        "write_back": actions,
    }


def _parse_write_back_flag(value: str) -> tuple[str, ...]:
    names = {name.strip() for name in value.lower().split(",")}
    if names not in ({"all"}, {"none"}) and not names.issubset(_WRITE_BACK_ACTIONS):
        raise UsageError(
            f"--write-back cannot be {truncate_to_line(value)!r}.",
            "Specify all, none, or a comma-separated list of comment, link and close.",
        )
    return tuple(action for action in _WRITE_BACK_ACTIONS if names & {action, "all"})
