"""A mock GitLab API with one project, one fork and one issue."""

import re

import yaml

from tests.support.required_programs import require_program
from tests.support.services.server import TOKEN, MockService, route


class GitLab(MockService):
    prefix = "/api/v4/projects/(?:acme%2Fcore%2Ftool|7)"

    def __init__(self):
        super().__init__()
        self.issue = {"iid": 42, "title": "Crash on []", "description": "mean([]) raises.", "state": "opened"}
        self.merge_requests, self.notes, self.jobs, self.members = [], [], [], []
        self.logs, self.parents, self.public = {}, {}, False
        self.bridges, self.bot_ids = [], set()

    def dispatch_request(self, request):
        if match := re.fullmatch(r"/api/v4/users/(\d+)", request.path):
            return {"id": int(match[1]), "bot": int(match[1]) in self.bot_ids}
        if request.path == "/api/v4/projects/ada%2Ftool":
            return {"id": 8, "permissions": {"project_access": {"access_level": 50}, "group_access": None}}
        if (request.method, request.path) == ("POST", "/api/v4/projects/8/merge_requests"):
            return self.open_request(request, source_project_id=8)
        return super().dispatch_request(request)

    @route("GET", "")
    def get_project(self, request):
        return {"id": 7, "permissions": {"project_access": None, "group_access": {"access_level": 30}}}

    def log_in(self, environment, host="gitlab.com"):
        (environment.bin / "glab").symlink_to(require_program("glab"))
        path = environment.home / ".config" / "glab-cli" / "config.yml"
        path.parent.mkdir(parents=True)
        account = {"token": TOKEN, "api_host": self.address, "api_protocol": "http"}
        path.write_text(yaml.safe_dump({"hosts": {host: account}}))
        path.chmod(0o600)

    def create_comment(self, text, **fields):
        flags = {"system": False, "internal": None}  # GitLab may send null for false.
        self.notes.append({"id": 1, "author": {"username": "ada"}, "body": text, **flags, **fields})
        return self.notes[-1]

    def is_closed(self):
        return self.issue["state"] == "closed"

    def check_authorization(self, request):
        token = request.headers.get("private-token") or request.headers.get("authorization")
        if token in (TOKEN, f"Bearer {TOKEN}") or (
            self.public and not token and request.path.endswith("/42")
        ):
            return None
        return (
            (401, {"message": "401 Unauthorized"})
            if token or self.public
            else (404, {"message": "404 Project Not Found"})
        )

    @route("GET", "/issues/42")
    def get_issue(self, request):
        return self.issue

    @route("PUT", "/issues/42")
    def edit_issue(self, request):
        self.issue["state"] = {"close": "closed", "reopen": "opened"}[request.body["state_event"]]
        return self.issue

    @route("GET", r"/(?:issues|merge_requests)/\d+/notes")
    def list_notes(self, request):
        return self.paginate(request, self.notes if request.query.get("sort") == "asc" else self.notes[::-1])

    @route("POST", "/(?:issues/42|merge_requests/1)/notes")
    def add_note(self, request):
        return 201, self.create_comment(request.body["body"])

    @route("GET", "/merge_requests")
    def list_requests(self, request):
        filters = {key: request.query[key] for key in ("state", "source_branch") if key in request.query}
        return self.paginate(
            request, [item for item in self.merge_requests if filters.items() <= item.items()]
        )

    @route("POST", "/merge_requests")
    def open_request(self, request, source_project_id=7):
        number = len(self.merge_requests) + 1
        url = f"https://gitlab.com/acme/core/tool/-/merge_requests/{number}"
        projects = {"source_project_id": source_project_id, "target_project_id": source_project_id}
        self.merge_requests.append(
            {"iid": number, "web_url": url, "state": "opened", "sha": "a" * 40, **projects}
        )
        return 201, self.edit_request(request, number)

    @route("GET", r"/merge_requests/(\d+)")
    def get_request(self, request, number):
        return self.merge_requests[int(number) - 1]

    @route("PUT", r"/merge_requests/(\d+)")
    def edit_request(self, request, number):
        merge_request = self.merge_requests[int(number) - 1]
        merge_request.update(request.body, draft=request.body["title"].startswith("Draft:"))
        if re.search(r"(?m)^/close$", request.body["description"]):
            merge_request["state"] = "closed"
        return merge_request

    @route("GET", r"/pipelines/(\d+)/(jobs|bridges)")
    def list_jobs(self, request, pipeline_id, kind):
        jobs = [item for item in getattr(self, kind) if item["pipeline"]["id"] == int(pipeline_id)]
        return self.paginate(
            request, [item for item in jobs if request.query.get("scope") in (None, item["status"])]
        )

    @route("GET", r"/jobs/(\d+)/trace")
    def get_log(self, request, job):
        return self.logs[int(job)]

    @route("GET", r"/repository/commits/(\w+)")
    def get_commit(self, request, commit):
        return {"id": commit, "parent_ids": self.parents[commit]}

    @route("GET", "/members/all")
    def list_members(self, request):
        return self.paginate(
            request, [item for item in self.members if request.query.get("query", "") in item["username"]]
        )
