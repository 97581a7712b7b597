import pytest

from tests.support.services import TOKEN, GitHub, GitLab, Jira, Linear

SERVICE_CLASSES = {"github": GitHub, "gitlab": GitLab, "jira": Jira, "linear": Linear}
TICKET_REFERENCES = {
    "github": "gh:acme/tool#42",
    "gitlab": "gitlab:acme/core/tool#42",
    "jira": "jira:key-1",
    "linear": "linear:ABC-1",
}


@pytest.fixture(params=SERVICE_CLASSES)
def service(request, environment):
    """A mock tracker, configured with its token. `service.reference` identifies its only ticket."""
    with SERVICE_CLASSES[request.param]() as service:
        service.name, service.reference = request.param, TICKET_REFERENCES[request.param]
        service.configure_tracker = lambda **settings: environment.configure(
            trackers={service.name: {"url": service.url, "token": TOKEN, **settings}}
        )
        service.configure_tracker()
        yield service
