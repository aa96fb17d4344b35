import pytest
from harness.exports import Consumer
from harness.fixtures import default_graph  # noqa: F401


@pytest.fixture(scope="session")
def consumer():
    process = Consumer()
    yield process
    process.close()
