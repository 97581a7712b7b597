import pytest

from tests.compatibility.fixture_project import restore_v1_project


@pytest.fixture
def v1_project(tmp_path, fork_server):
    """A private copy of the project that the first release wrote."""
    project = restore_v1_project(tmp_path)
    if fork_server:
        project.command = fork_server.build_command()
    return project
