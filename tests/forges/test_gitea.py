import pytest

from crucible.errors import CrucibleError
from crucible.forges import require_forge
from crucible.git.command import Git
from tests.support.gitea import gitea as gitea


@pytest.fixture
def repository(environment, gitea):
    environment.commit_files({"a.py": "one\n"})
    repository = gitea.create_repository(environment)
    environment.commit_files({"a.py": "two\n"})
    environment.run_git("push", "-q", "origin", "HEAD:refs/heads/fix")
    return repository


def create_forge(environment, token=None):
    delivery = environment.load_project().config.delivery.model_copy(update={"token": token})
    return require_forge(Git(environment.repo), delivery, "main")


def test_pull_request_is_updated_while_open_and_recreated_after_close(environment, repository):
    forge = create_forge(environment)
    first = forge.open_pull_request("fix", "main", "One", "First", draft=True)
    environment.run_git("push", "-q", "origin", "HEAD:refs/heads/b", "HEAD:refs/heads/c")
    for branch in "bc":
        forge.open_pull_request(branch, "main", branch, "", draft=False)

    assert forge.open_pull_request("fix", "main", "Two", "Second", draft=False) == first
    pull = repository.call_api("GET", "pulls/1")
    assert (pull["html_url"], pull["title"], pull["body"], pull["draft"]) == (
        first.url,
        "WIP: Two",
        "Second",
        True,
    )

    repository.call_api("PATCH", "pulls/1", state="closed")
    assert forge.get_pull_request_status(1).state == "closed"
    assert forge.open_pull_request("fix", "main", "Three", "Third", draft=False).number == 4

    with pytest.raises(CrucibleError, match=r"401.*GITEA_TOKEN") as error:
        create_forge(environment, "0" * 40).get_pull_request_status(1)
    assert "0" * 40 not in str(error.value)


def test_status_includes_current_failures_and_comments_from_writers(environment, repository):
    create_forge(environment).open_pull_request("fix", "main", "Title", "Body", draft=False)
    head = environment.run_git("rev-parse", "HEAD")
    for context, state in [
        ("a", "failure"),
        ("b", "failure"),
        ("b", "success"),
        ("c", "pending"),
        ("d", "error"),
    ]:
        repository.call_api(
            "POST", f"statuses/{head}", context=context, state=state, description=f"{context} broke"
        )
    for user, permission in {"reader": "read", "writer": "write", "colleague": "write"}.items():
        repository.add_collaborator(user, permission)
    for user in ("reader", "writer"):
        line_comment = {"path": "a.py", "new_position": 1, "body": "Line"}
        repository.call_api("POST", "issues/1/comments", user, body="Comment")
        repository.call_api("POST", "pulls/1/reviews", user, event="APPROVED", body="Good")
        repository.call_api(
            "POST", "pulls/1/reviews", user, event="COMMENT", body="Review", comments=[line_comment]
        )
    repository.call_api("POST", "pulls/1/reviews", event="PENDING", body="Unsent", comments=[line_comment])

    for token in (None, repository.gitea.get_token("colleague")):  # Only an admin can query permissions.
        state = create_forge(environment, token).get_pull_request_status(1)
        assert (state.state, state.head) == ("open", head)
        assert sorted(item.text for item in state.failures) == ["a broke", "d broke"]
        assert [(item.author, item.text, item.path, item.line) for item in state.comments] == [
            ("writer", "Comment", None, None),
            ("writer", "Review", None, None),
            ("writer", "Line", "a.py", 1),
        ]


def test_reader_comments_are_ignored_after_transfer_to_organization(environment, gitea, repository):
    for user in ("writer", "colleague"):
        repository.add_collaborator(user, "write")
    gitea.get_token("reader")
    gitea.call_api("POST", "orgs", username="acme")
    repository.call_api("POST", "transfer", new_owner="acme")
    access = {"permission": "read", "includes_all_repositories": True, "units": ["repo.code", "repo.pulls"]}
    team = gitea.call_api("POST", "orgs/acme/teams", name="readers", **access)
    gitea.call_api("PUT", f"teams/{team['id']}/members/reader")
    forge = create_forge(environment, gitea.get_token("colleague"))

    request = forge.open_pull_request("fix", "main", "Title", "Body", draft=False)
    repository.name = repository.name.replace("operator", "acme")
    for user in ("reader", "writer"):
        repository.call_api("POST", "pulls/1/reviews", user, event="REQUEST_CHANGES", body="Change it")

    assert request.url == f"{gitea.url}/{repository.name}/pulls/1"
    assert [comment.author for comment in forge.get_pull_request_status(1).comments] == ["writer"]
