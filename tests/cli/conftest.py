import pytest

from tests.engine.conftest import queue_harness  # noqa: F401


@pytest.fixture(autouse=True)
def enter_repository(environment, monkeypatch):
    monkeypatch.chdir(environment.repo)
