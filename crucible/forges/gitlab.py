"""Merge requests on GitLab."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from crucible.forges.api_client import ApiPayload, ForgeApiError
from crucible.forges.base import HostedForge, fetch_log_excerpt, join_paragraphs
from crucible.forges.types import (
    ForgeCheckFailure,
    PullRequest,
    PullRequestDetails,
    PullRequestStatus,
    ReviewComment,
)

_DEVELOPER_ACCESS_LEVEL = 30
_BOT_USERNAME_PATTERN = re.compile(r"(project|group)_\d+_bot|service_account_")


class _Pipeline(ApiPayload):
    id: int
    project_id: int
    sha: str
    ref: str
    status: str
    web_url: str = ""


class _MergeRequest(ApiPayload):
    iid: int
    web_url: str
    title: str = ""
    description: str = ""
    state: str
    sha: str = ""
    draft: bool = False
    has_conflicts: bool = False
    target_branch: str
    source_project_id: int | None = None
    target_project_id: int
    head_pipeline: _Pipeline | None = None


class _Job(ApiPayload):
    id: int
    name: str
    allow_failure: bool = False
    failure_reason: str = ""
    downstream_pipeline: _Pipeline | None = None  # Only for a trigger job.
    web_url: str = ""


class _Commit(ApiPayload):
    parent_ids: list[str]


class _User(ApiPayload):
    username: str


class _Member(_User):
    id: int
    access_level: int


class _UserProfile(ApiPayload):
    bot: bool = False


class _Access(ApiPayload):
    access_level: int


class _Project(ApiPayload):
    id: int
    permissions: dict[str, _Access | None] = {}


class _Position(ApiPayload):
    new_path: str | None = None
    new_line: int | None = None


class _Note(ApiPayload):
    id: int
    body: str
    author: _User
    system: bool = False
    resolved: bool = False
    position: _Position | None = None


def escape_quick_actions(text: str) -> str:
    """Indent lines that start with "/", which GitLab would run as quick actions such as `/merge`."""
    return re.sub(r"(?m)^/", " /", text)


class GitLab(HostedForge):
    @property
    def _api_path(self) -> str:
        return f"projects/{quote(self.repository, safe='')}"

    def _upsert_pull_request(self, head: str, base: str, title: str, body: str, draft: bool) -> PullRequest:
        path = f"{self._api_path}/merge_requests"
        candidates = self.api.iterate_items(
            list[_MergeRequest], path, state="opened", source_branch=head, per_page=100
        )
        fork_id = self.fork and self._get_project(self.fork.repository).id
        existing = next(
            (item for item in candidates if item.source_project_id == (fork_id or item.target_project_id)),
            None,
        )
        is_draft = existing.draft if existing else draft
        fields: dict[str, object] = {
            "title": f"Draft: {title}" if is_draft else title,
            "description": escape_quick_actions(body),
            "target_branch": base,
        }
        if existing:
            request = self.api.request_json(_MergeRequest, "PUT", f"{path}/{existing.iid}", fields)
        else:
            if fork_id:  # A merge request is created in its source project.
                path = f"projects/{fork_id}/merge_requests"
                fields["target_project_id"] = self._get_project(self.repository).id
            request = self.api.request_json(_MergeRequest, "POST", path, {**fields, "source_branch": head})
        return PullRequest(request.iid, request.web_url)

    def get_pull_request(self, number: int) -> PullRequestDetails:
        request = self.api.get_json(_MergeRequest, f"{self._api_path}/merge_requests/{number}")
        head_ref = f"refs/merge-requests/{number}/head"
        return PullRequestDetails(
            request.web_url, request.title, request.description, request.sha, head_ref, request.target_branch
        )

    def _fetch_notes(self, number: int) -> Iterator[_Note]:
        path = f"{self._api_path}/merge_requests/{number}/notes"
        return self.api.iterate_items(list[_Note], path, sort="asc", per_page=100)

    def _fetch_conversation(self, number: int) -> list[ReviewComment]:
        notes = (note for note in self._fetch_notes(number) if note.position is None)
        return [ReviewComment(str(note.id), note.author.username, note.body) for note in notes]

    def _save_comment(self, number: int, text: str, comment_id: str | None) -> None:
        method, path = ("PUT", f"notes/{comment_id}") if comment_id else ("POST", "notes")
        fields = {"body": escape_quick_actions(text)}
        self.api.send_request(method, f"{self._api_path}/merge_requests/{number}/{path}", fields)

    def get_pull_request_status(self, number: int) -> PullRequestStatus:
        request = self.api.get_json(_MergeRequest, f"{self._api_path}/merge_requests/{number}")
        url, head, base = request.web_url, request.sha, request.target_branch
        if request.state in ("merged", "closed"):
            return PullRequestStatus("merged" if request.state == "merged" else "closed", url, head, base)
        pipeline = request.head_pipeline
        failures: tuple[ForgeCheckFailure, ...] = ()
        if pipeline and pipeline.status == "failed" and self._is_pipeline_for_commit(pipeline, head):
            failures = self._fetch_failures(pipeline)
        comments = self._filter_by_write_access(self._fetch_comments(number))
        return PullRequestStatus("open", url, head, base, failures, comments, request.has_conflicts)

    def _is_pipeline_for_commit(self, pipeline: _Pipeline, commit: str) -> bool:
        """Return whether `pipeline` ran on `commit` or on a test merge of it.

        Immediately after a push, the latest pipeline still belongs to the previous head commit.
        """
        if not pipeline.ref.startswith("refs/merge-requests/") or pipeline.ref.endswith("/head"):
            return pipeline.sha == commit
        merge_commit = self.api.get_json(_Commit, f"{self._api_path}/repository/commits/{pipeline.sha}")
        return commit in merge_commit.parent_ids

    def _fetch_failures(self, pipeline: _Pipeline) -> tuple[ForgeCheckFailure, ...]:
        """Return the failures of the required jobs, including those in child and downstream pipelines."""
        project_path = f"projects/{pipeline.project_id}"

        def list_required_jobs(kind: str) -> list[_Job]:
            path = f"{project_path}/pipelines/{pipeline.id}/{kind}"
            try:
                jobs = list(self.api.iterate_items(list[_Job], path, scope="failed", per_page=100))
            except ForgeApiError as error:  # A downstream pipeline may belong to an inaccessible project.
                if error.status not in (403, 404):
                    raise
                return []
            return [job for job in jobs if not job.allow_failure]

        failures: list[ForgeCheckFailure] = []
        for job in list_required_jobs("jobs"):
            log = fetch_log_excerpt(self.api, f"{project_path}/jobs/{job.id}/trace")
            text = join_paragraphs(job.failure_reason, log)
            failures.append(ForgeCheckFailure(f"job-{job.id}", job.name, text, job.web_url))
        for bridge in list_required_jobs("bridges"):
            if bridge.downstream_pipeline:
                failures += self._fetch_failures(bridge.downstream_pipeline)
        if not failures:
            text = "The pipeline failed, but none of its readable required jobs did."
            failures.append(ForgeCheckFailure(f"pipeline-{pipeline.id}", "pipeline", text, pipeline.web_url))
        return tuple(failures)

    def _fetch_comments(self, number: int) -> Iterator[ReviewComment]:
        for note in self._fetch_notes(number):
            if not (note.system or note.resolved or _BOT_USERNAME_PATTERN.match(note.author.username)):
                position = note.position or _Position()
                yield ReviewComment(
                    f"note-{note.id}", note.author.username, note.body, position.new_path, position.new_line
                )

    def _get_project(self, repository: str) -> _Project:
        return self.api.get_json(_Project, f"projects/{quote(repository, safe='')}")

    def _can_push(self, repository: str) -> bool:
        permissions = self._get_project(repository).permissions.values()
        return any(access and access.access_level >= _DEVELOPER_ACCESS_LEVEL for access in permissions)

    def _has_write_access(self, username: str) -> bool:
        """Also excludes a service account with a custom username, which only its profile marks as a bot."""
        if self.fork and username == self.fork.owner:
            return True
        path = f"{self._api_path}/members/all"
        return any(
            member.username == username
            and member.access_level >= _DEVELOPER_ACCESS_LEVEL
            and not self.api.get_json(_UserProfile, f"users/{member.id}").bot
            for member in self.api.iterate_items(list[_Member], path, query=username, per_page=100)
        )
