"""A Redis server for each test file, for the conftest.py that imports these."""

import uuid

import pytest

from harness import redis_servers


@pytest.fixture(scope="module")
def server():
    with redis_servers.standalone() as running:
        yield running


@pytest.fixture
def url(server):
    """Makes URLs into a namespace of this test's own."""
    namespace = uuid.uuid4().hex
    return lambda **settings: server.url(**{"namespace": namespace, **settings})
