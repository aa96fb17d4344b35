import logging

import pytest
from harness.fixtures import default_graph  # noqa: F401


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tfra_compat"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("tfra_compat"), "propagate", False)
    return caplog
