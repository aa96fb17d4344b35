"""For the folders whose conftest.py imports it."""

import logging

import pytest

from harness.graphs import fresh_graph


@pytest.fixture(autouse=True)
def default_graph():
    """Every test starts on stock TensorFlow with an empty graph, and leaves no patch behind."""
    with fresh_graph() as graph:
        yield graph


@pytest.fixture
def log(caplog, monkeypatch):
    logger = logging.getLogger("tfra_compat")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, logger.name):
        yield lambda: [each.getMessage() for each in caplog.records if each.name == logger.name]
