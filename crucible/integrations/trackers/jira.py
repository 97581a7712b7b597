"""The ticket client for Jira. It uses REST API version 2, which both Cloud and Data Center support."""

import re

from pydantic import Field

from crucible.errors import CrucibleError
from crucible.forges.api_client import MAX_PAGE_COUNT, ApiPayload
from crucible.integrations.trackers.ticket import Ticket, TicketClient, TicketComment

_SERVICE_DESK_PROPERTY = "sd.public.comment"
_DONE_STATUS_NAMES = ("done", "resolved", "closed")  # In order of preference.
_REJECTION_PATTERN = re.compile(
    r"won.?t|cancel|reject|declin|duplicate|invalid|abandon|obsolete", re.IGNORECASE
)


class _StatusCategory(ApiPayload):
    key: str


class _Status(ApiPayload):
    name: str
    category: _StatusCategory = Field(alias="statusCategory")


class _IssueFields(ApiPayload):
    summary: str
    description: str = ""
    status: _Status


class _Issue(ApiPayload):
    fields: _IssueFields


class _Author(ApiPayload):
    name: str = Field("anonymous", alias="displayName")


class _Property(ApiPayload):
    key: str
    value: object = None


class _Comment(ApiPayload):
    author: _Author | None = None
    body: str = ""
    visibility: object = None  # Set if the comment is restricted to a role or group.
    is_public: bool = Field(True, alias="jsdPublic")  # False for a service desk's internal note.
    properties: list[_Property] = []  # Data Center marks an internal note only here.

    @property
    def is_restricted(self) -> bool:
        values = [item.value for item in self.properties if item.key == _SERVICE_DESK_PROPERTY]
        is_internal = any(
            isinstance(value, dict) and value.get("internal") in (True, "true") for value in values
        )
        return is_internal or not self.is_public or bool(self.visibility)


class _CommentPage(ApiPayload):
    comments: list[_Comment]
    total: int


class _Transition(ApiPayload):
    id: str
    name: str
    to: _Status


class _TransitionList(ApiPayload):
    transitions: list[_Transition]


class JiraTicketClient(TicketClient):
    @property
    def _issue_path(self) -> str:
        return f"issue/{self.reference.key}"

    def fetch_ticket(self) -> Ticket:
        fields = self._fetch_fields()
        public_comments = (
            TicketComment(comment.author.name if comment.author else "anonymous", comment.body)
            for comment in self._fetch_comments()
            if not comment.is_restricted
        )
        source = f"{self.reference.base_url}/browse/{self.reference.key}"
        return Ticket(source, fields.summary, fields.description, tuple(public_comments))

    def _fetch_comments(self) -> list[_Comment]:
        comments: list[_Comment] = []
        for _ in range(MAX_PAGE_COUNT):
            page = self.api.get_json(
                _CommentPage,
                f"{self._issue_path}/comment",
                startAt=len(comments),
                maxResults=100,
                expand="properties",
            )
            comments += page.comments
            if not page.comments or len(comments) >= page.total:
                break
        else:
            raise self.api.build_page_limit_error(f"{self._issue_path}/comment")
        return comments

    def _list_comment_texts(self) -> list[str]:
        return [comment.body for comment in self._fetch_comments()]

    def _post_comment(self, text: str) -> None:
        """Post an internal note. By default, a service desk sends each comment to its customer."""
        properties = [{"key": _SERVICE_DESK_PROPERTY, "value": {"internal": True}}]
        self.api.send_request("POST", f"{self._issue_path}/comment", {"body": text, "properties": properties})

    def add_link(self, url: str, title: str, idempotency_key: str) -> None:
        """Create or update the remote link whose `globalId` is `url`."""
        self.api.send_request(
            "POST",
            f"{self._issue_path}/remotelink",
            {"globalId": url, "object": {"url": url, "title": title}},
        )

    def close_ticket(self) -> None:
        if self._fetch_fields().status.category.key == "done":
            return
        transitions = self.api.get_json(_TransitionList, f"{self._issue_path}/transitions").transitions
        transition = _select_closing_transition(transitions)
        if transition is None:
            names = ", ".join(transition.name for transition in transitions) or "none"
            raise CrucibleError(
                f"Cannot select a transition that closes {self.reference.key} (available: {names}).",
                "Close the ticket manually.",
            )
        self.api.send_request(
            "POST", f"{self._issue_path}/transitions", {"transition": {"id": transition.id}}
        )

    def _fetch_fields(self) -> _IssueFields:
        return self.api.get_json(_Issue, self._issue_path, fields="summary,description,status").fields


def _select_closing_transition(transitions: list[_Transition]) -> _Transition | None:
    """Return the transition to a standard done status, else the only one that completes the issue."""
    candidates = [
        transition
        for transition in transitions
        if transition.to.category.key == "done"
        and not _REJECTION_PATTERN.search(transition.name + transition.to.name)
    ]
    for status_name in _DONE_STATUS_NAMES:
        for transition in candidates:
            if transition.to.name.lower() == status_name:
                return transition
    return candidates[0] if len(candidates) == 1 else None
