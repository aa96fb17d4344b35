"""For the folders whose conftest.py imports it."""

import pytest

from harness.graphs import fresh_graph


@pytest.fixture(autouse=True)
def default_graph():
    """Every test starts on stock TensorFlow with an empty graph, and leaves no patch behind."""
    with fresh_graph() as graph:
        yield graph
