"""Ticket clients for GitHub, Gitea and GitLab issues."""

from crucible.errors import UsageError
from crucible.forges.api_client import ApiPayload, ForgeApiError
from crucible.forges.gitlab import escape_quick_actions
from crucible.integrations.trackers.ticket import Ticket, TicketClient, TicketComment


class _GitHubUser(ApiPayload):
    login: str


class _GitHubComment(ApiPayload):
    user: _GitHubUser = _GitHubUser(login="a deleted user")
    body: str = ""


class _GitHubIssue(ApiPayload):
    title: str
    body: str = ""
    state: str
    pull_request: object = None


class GitHubTicketClient(TicketClient):
    """Also used for Gitea, which has the same issue API."""

    @property
    def _issue_path(self) -> str:
        return f"repos/{self.reference.project}/issues/{self.reference.key}"

    def fetch_ticket(self) -> Ticket:
        source = f"{self.reference.base_url}/{self.reference.project}/issues/{self.reference.key}"
        issue = self.api.get_json(_GitHubIssue, self._issue_path)
        if issue.pull_request:
            raise UsageError(f"{source} is a pull request.", "Specify an issue.")
        comments = self.api.iterate_items(list[_GitHubComment], f"{self._issue_path}/comments", per_page=100)
        ticket_comments = tuple(TicketComment(comment.user.login, comment.body) for comment in comments)
        return Ticket(source, issue.title, issue.body, ticket_comments)

    def _post_comment(self, text: str) -> None:
        self.api.send_request("POST", f"{self._issue_path}/comments", {"body": text})

    def close_ticket(self) -> None:
        if self.api.get_json(_GitHubIssue, self._issue_path).state != "closed":
            self.api.send_request("PATCH", self._issue_path, {"state": "closed"})


class _GitLabUser(ApiPayload):
    username: str


class _GitLabNote(ApiPayload):
    author: _GitLabUser
    body: str
    system: bool = False
    internal: bool = False  # Internal notes are omitted, because a pull request may be public.


class _GitLabIssue(ApiPayload):
    title: str
    description: str = ""
    state: str


class GitLabTicketClient(TicketClient):
    @property
    def _issue_path(self) -> str:
        return f"projects/{self.reference.project.replace('/', '%2F')}/issues/{self.reference.key}"

    def fetch_ticket(self) -> Ticket:
        source = f"{self.reference.base_url}/{self.reference.project}/-/issues/{self.reference.key}"
        issue = self.api.get_json(_GitLabIssue, self._issue_path)
        return Ticket(source, issue.title, issue.description, self._fetch_comments())

    def _fetch_comments(self) -> tuple[TicketComment, ...]:
        notes = self.api.iterate_items(
            list[_GitLabNote], f"{self._issue_path}/notes", sort="asc", per_page=100
        )
        try:
            return tuple(
                TicketComment(note.author.username, note.body)
                for note in notes
                if not (note.system or note.internal)
            )
        except ForgeApiError as error:
            if error.status != 401:  # Notes require a token even if the issue is public.
                raise
            return ()

    def _post_comment(self, text: str) -> None:
        self.api.send_request("POST", f"{self._issue_path}/notes", {"body": escape_quick_actions(text)})

    def close_ticket(self) -> None:
        if self.api.get_json(_GitLabIssue, self._issue_path).state != "closed":
            self.api.send_request("PUT", self._issue_path, {"state_event": "close"})
