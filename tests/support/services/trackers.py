"""Mock Jira and Linear APIs, each with one issue."""

import base64
import json
import time

lazy import graphql

from tests.support.services.server import PAGE_SIZE, TOKEN, MockService, route
lazy from tests.support.services.linear_schema import build_linear_schema


class Jira(MockService):
    prefix = "/rest/api/2/issue/"
    user = "operator@example.com"

    def __init__(self):
        super().__init__()
        self.status, self.comments, self.links = "To Do", [], {}
        self.workflow = {"In Progress": "indeterminate", "Won't Do": "done", "Done": "done"}

    def create_comment(self, text, **fields):
        self.comments.append({"author": {"displayName": "ada"}, "body": text, **fields})
        return self.comments[-1]

    def is_closed(self):
        return self.status == "Done"

    def check_authorization(self, request):
        basic_credentials = base64.b64encode(f"{self.user}:{TOKEN}".encode()).decode()
        if (
            request.headers.get("authorization") in (f"Basic {basic_credentials}", f"Bearer {TOKEN}")
            and "/KEY-1" in request.path
        ):
            return None
        message = "Issue does not exist or you do not have permission to see it."
        return 404, {"errorMessages": [message], "errors": {}}

    def _build_status(self, name):
        return {"name": name, "statusCategory": {"key": self.workflow.get(name, "new")}}

    @route("GET", "KEY-1")
    def get_issue(self, request):
        fields = {
            "summary": "Crash on []",
            "description": "mean([]) raises.",
            "status": self._build_status(self.status),
        }
        return {"key": "KEY-1", "fields": {name: fields[name] for name in request.query["fields"].split(",")}}

    @route("GET", "KEY-1/comment")
    def list_comments(self, request):
        start = int(request.query.get("startAt", 0))
        page = self.comments[start : start + PAGE_SIZE]
        return {"startAt": start, "maxResults": PAGE_SIZE, "total": len(self.comments), "comments": page}

    @route("POST", "KEY-1/comment")
    def add_comment(self, request):
        properties = {item["key"]: item["value"] for item in request.body.get("properties", ())}
        is_internal = properties.get("sd.public.comment", {}).get("internal", False)
        return 201, self.create_comment(request.body["body"], jsdPublic=not is_internal)

    @route("POST", "KEY-1/remotelink")
    def add_link(self, request):
        self.links[request.body.get("globalId", len(self.links))] = request.body["object"]
        return 201, {"id": 100}

    @route("GET", "KEY-1/transitions")
    def list_transitions(self, request):
        transitions = enumerate(self.workflow)
        return {
            "transitions": [
                {"id": str(index), "name": name, "to": self._build_status(name)}
                for index, name in transitions
            ]
        }

    @route("POST", "KEY-1/transitions")
    def apply_transition(self, request):
        self.status = list(self.workflow)[int(request.body["transition"]["id"])]
        return 204, ""


class Linear(MockService):
    id = "9cfb482a-81e3-4154-b5b9-2c805e70a02d"

    def __init__(self):
        super().__init__()
        build_linear_schema("")  # Fails in the test's thread if the SDK is missing.
        self.state, self.comments, self.attachments = "todo", [], {}

    @property
    def write_requests(self):
        return [request for request in self.requests if request.body["query"].startswith("mutation")]

    def create_comment(self, text):
        created = f"2027-01-01T00:00:{len(self.comments):02}.000Z"
        self.comments.append({"body": text, "createdAt": created, "user": {"name": "ada"}})

    def is_closed(self):
        return self.state == "done"

    def check_authorization(self, request):
        error = {"message": "Authentication required", "extensions": {"code": "AUTHENTICATION_ERROR"}}
        return None if request.headers.get("authorization") == TOKEN else (401, {"errors": [error]})

    @staticmethod
    def build_rate_limit_response(seconds):
        error = {"message": "Rate limit exceeded", "extensions": {"code": "RATELIMITED"}}
        headers = {}
        for quota, remaining, reset_seconds in (("Requests", 4000, 3000), ("Complexity", 0, seconds)):
            headers[f"X-RateLimit-{quota}-Remaining"] = remaining
            headers[f"X-RateLimit-{quota}-Reset"] = int((time.time() + reset_seconds) * 1000)
        return 400, {"errors": [error]}, headers

    @route("POST", "/graphql")
    def execute_graphql(self, request):
        """Execute the request against Linear's published schema, which also validates the response."""
        root = {
            "issue": lambda _, id: self._find_issue(id),
            "commentCreate": self._build_mutation(lambda input: self.create_comment(input["body"])),
            "attachmentCreate": self._build_mutation(
                lambda input: self.attachments.update({input["url"]: input["title"]})
            ),
            "issueUpdate": self._build_mutation(lambda input: setattr(self, "state", input["stateId"])),
        }
        schema = build_linear_schema(json.dumps(request.body).replace("\\n", " "))
        result = graphql.graphql_sync(
            schema, request.body["query"], root, variable_values=request.body["variables"]
        )
        self.schema_violations += [error.message for error in result.errors or () if not error.extensions]
        return result.formatted

    def _build_mutation(self, apply_input):
        def resolve_mutation(_, input, id=None):
            self._find_issue(id or input["issueId"])
            apply_input(input)
            return {"success": True}

        return resolve_mutation

    def _find_issue(self, issue_id):
        if issue_id not in ("ABC-1", self.id):
            detail = {"type": "invalid input", "userPresentableMessage": "Could not find referenced Issue."}
            raise graphql.GraphQLError("Entity not found: Issue", extensions=detail)
        return {
            "id": self.id,
            "url": "https://linear.app/acme/issue/ABC-1/crash-on",
            "title": "Crash on []",
            "description": "mean([]) raises.",
            "state": {"type": "unstarted" if self.state == "todo" else "completed"},
            "team": {"states": {"nodes": [{"id": "released", "position": 9}, {"id": "done", "position": 3}]}},
            "comments": self._list_comments,
        }

    def _list_comments(self, _, first, after=None):
        start = int(after or 0)
        page = {"hasNextPage": start + PAGE_SIZE < len(self.comments), "endCursor": str(start + PAGE_SIZE)}
        return {"nodes": self.comments[::-1][start : start + PAGE_SIZE], "pageInfo": page}
