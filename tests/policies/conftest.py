import pytest
from cluster.tasks import Tasks
from harness.fixtures import default_graph  # noqa: F401

pytest.register_assert_rewrite("policies.jobs")


@pytest.fixture
def tasks():
    with Tasks() as tasks:
        yield tasks
