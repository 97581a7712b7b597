"""The ticket client for Linear's GraphQL API."""

from urllib.parse import urlsplit

from pydantic import Field

from crucible.errors import CrucibleError, UsageError
from crucible.forges.api_client import MAX_PAGE_COUNT, ApiPayload, ForgeApiError, extract_error_messages
from crucible.integrations.trackers.ticket import Ticket, TicketClient, TicketComment
from crucible.utils.text import truncate_to_line

_ISSUE_QUERY = """query($id: String!, $after: String) { issue(id: $id) {
  id url title description state { type }
  team { states(filter: {type: {eq: "completed"}}) { nodes { id position } } }
  comments(first: 100, after: $after) {
    nodes { body createdAt user { name } } pageInfo { hasNextPage endCursor }
  }
} }"""
_CREATE_COMMENT_MUTATION = (
    "mutation($input: CommentCreateInput!) { result: commentCreate(input: $input) { success } }"
)
_CREATE_ATTACHMENT_MUTATION = (
    "mutation($input: AttachmentCreateInput!) { result: attachmentCreate(input: $input) { success } }"
)
_UPDATE_ISSUE_MUTATION = """mutation($id: String!, $input: IssueUpdateInput!) {
  result: issueUpdate(id: $id, input: $input) { success }
}"""


class _User(ApiPayload):
    name: str


class _Comment(ApiPayload):
    body: str
    created_at: str = Field(alias="createdAt")
    user: _User | None = None


class _PageInfo(ApiPayload):
    has_next_page: bool = Field(alias="hasNextPage")
    end_cursor: str | None = Field(None, alias="endCursor")


class _CommentPage(ApiPayload):
    nodes: list[_Comment]
    page_info: _PageInfo = Field(alias="pageInfo")


class _WorkflowState(ApiPayload):
    id: str
    position: float


class _WorkflowStateList(ApiPayload):
    nodes: list[_WorkflowState]


class _Team(ApiPayload):
    states: _WorkflowStateList


class _IssueState(ApiPayload):
    type: str


class _Issue(ApiPayload):
    id: str
    url: str
    title: str
    description: str = ""
    state: _IssueState
    team: _Team
    comments: _CommentPage


class _MutationResult(ApiPayload):
    success: bool


class _GraphqlResponse[T](ApiPayload):
    data: dict[str, T | None] | None = None
    errors: object = None


class LinearTicketClient(TicketClient):
    def fetch_ticket(self) -> Ticket:
        issue = self._fetch_issue()
        comments = list(issue.comments.nodes)
        for _ in range(MAX_PAGE_COUNT):
            if not issue.comments.page_info.has_next_page:
                break
            issue = self._fetch_issue(after=issue.comments.page_info.end_cursor)
            comments += issue.comments.nodes
        else:
            raise self.api.build_page_limit_error("comments")
        comments.sort(key=lambda comment: comment.created_at)
        ticket_comments = (
            TicketComment(comment.user.name if comment.user else "an integration", comment.body)
            for comment in comments
        )
        source = f"https://linear.app/{_get_workspace(issue)}/issue/{self.reference.key}"
        return Ticket(source, issue.title, issue.description, tuple(ticket_comments))

    def _post_comment(self, text: str) -> None:
        self._execute_mutation(
            _CREATE_COMMENT_MUTATION, input={"issueId": self._fetch_issue().id, "body": text}
        )

    def add_link(self, url: str, title: str, idempotency_key: str) -> None:
        """Create or update the attachment for `url`."""
        self._execute_mutation(
            _CREATE_ATTACHMENT_MUTATION, input={"issueId": self._fetch_issue().id, "url": url, "title": title}
        )

    def close_ticket(self) -> None:
        issue = self._fetch_issue()
        if issue.state.type in ("completed", "canceled", "duplicate"):
            return
        completed_state = min(issue.team.states.nodes, key=lambda state: state.position, default=None)
        if completed_state is None:
            raise CrucibleError(
                f"The team of {self.reference.key} has no completed state.", "Close the ticket manually."
            )
        self._execute_mutation(_UPDATE_ISSUE_MUTATION, id=issue.id, input={"stateId": completed_state.id})

    def _fetch_issue(self, after: str | None = None) -> _Issue:
        issue = self._execute_query(
            _GraphqlResponse[_Issue], _ISSUE_QUERY, id=self.reference.key, after=after
        )
        # The API key determines the workspace, and two workspaces can both have an issue ABC-1.
        expected_workspace = self.reference.project.lower()
        actual_workspace = _get_workspace(issue)
        if expected_workspace and expected_workspace != actual_workspace:
            raise UsageError(
                f"{self.reference.key} is in the Linear workspace {expected_workspace}, "
                f"but the API key is for {actual_workspace}.",
                f"Set trackers.linear.token to an API key for {expected_workspace}.",
            )
        return issue

    def _execute_mutation(self, mutation: str, **variables: object) -> None:
        if not self._execute_query(_GraphqlResponse[_MutationResult], mutation, **variables).success:
            raise ForgeApiError(f"Linear rejected an update to {self.reference.key}.")

    def _execute_query[T](
        self, response_type: type[_GraphqlResponse[T]], query: str, **variables: object
    ) -> T:
        """Return the query's result. A response can contain `errors` despite HTTP 200 and `data`."""
        response = self.api.request_json(
            response_type, "POST", "graphql", {"query": query, "variables": variables}
        )
        result = next(iter((response.data or {}).values()), None)
        if response.errors or result is None:
            error_text = truncate_to_line("; ".join(extract_error_messages(response.errors)), 300).rstrip(".")
            raise ForgeApiError(
                f"Linear rejected the request for {self.reference.key}: {error_text or 'no such issue'}.",
                "Check the ticket reference and the API key.",
            )
        return result


def _get_workspace(issue: _Issue) -> str:
    return urlsplit(issue.url).path.strip("/").partition("/")[0].lower()
