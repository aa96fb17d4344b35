"""What a run tells the user without being asked."""

import logging
import re

import pytest
import tensorflow.compat.v1 as tf
from harness import initialized_session, make_table

import tfra_compat


@pytest.fixture
def log_of_a_run(caplog, monkeypatch):
    def run(**options):
        tfra_compat.install(**options)
        logger = logging.getLogger("tfra_compat")
        monkeypatch.setattr(logger, "handlers", [caplog.handler])
        monkeypatch.setattr(logger, "propagate", False)
        rows = [tf.nn.embedding_lookup(make_table(name), [1]) for name in ("users", "items")]
        with caplog.at_level(logging.INFO, logger.name):
            for _ in range(2):
                with initialized_session() as session:
                    session.run(rows)
        return [record.getMessage() for record in caplog.records if record.name == logger.name]

    return run


def test_decisions_are_logged_once(log_of_a_run):
    (message,) = log_of_a_run(exclude="items")
    assert re.search(r"users +dynamic", message)
    assert re.search(r"items +static .*exclude=", message)


def test_regex_that_matches_nothing_is_named_with_the_tables_there_are(log_of_a_run):
    _, warning = log_of_a_run(exclude="itmes")
    assert re.search("'itmes' in exclude.*items, users", warning)
