import pytest

from tests.engine.queue.queue_harness import QueueHarness


@pytest.fixture
def queue_harness(environment):
    harness = QueueHarness(environment)
    yield harness
    harness.close()
