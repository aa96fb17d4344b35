import pytest
from harness import fresh_graph
from harness.exports import Consumer


@pytest.fixture(autouse=True)
def default_graph():
    with fresh_graph() as graph:
        yield graph


@pytest.fixture(scope="session")
def consumer():
    process = Consumer()
    yield process
    process.close()
