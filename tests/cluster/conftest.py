import pytest
from cluster.tasks import Tasks


@pytest.fixture
def tasks():
    with Tasks() as tasks:
        yield tasks
