import logging

import pytest
from harness.fixtures import default_graph  # noqa: F401

from tfra_compat.cli import main


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tfra_compat"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("tfra_compat"), "propagate", False)
    return caplog


@pytest.fixture
def command(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        ending, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert ending == code, printed
        return printed

    return run
