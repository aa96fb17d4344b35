"""What a run tells the user without being asked."""

import re

import pytest
import tensorflow.compat.v1 as tf
from harness import assert_decisions, initialized_session, make_table
from tensorflow.python.eager import context

import tfra_compat
from tfra_compat import embedding_variable


@pytest.fixture
def log_of_a_run(log):
    def run(**options):
        tfra_compat.install(**options)
        rows = [tf.nn.embedding_lookup(make_table(name), [1]) for name in ("users", "items")]
        for _ in range(2):
            with initialized_session() as session:
                session.run(rows)
        return log()

    return run


def test_decisions_are_logged_once(log_of_a_run):
    (message,) = log_of_a_run(exclude="items")
    assert re.search(r"users +dynamic", message)
    assert re.search(r"items +static .*exclude=", message)


def test_regex_that_matches_nothing_is_named_with_the_tables_there_are(log_of_a_run):
    _, warning = log_of_a_run(exclude="itmes")
    assert re.search("'itmes' in exclude.*items, users", warning)


def test_table_options_that_an_earlier_regex_hides_are_named(log_of_a_run):
    options = tfra_compat.TableOptions(max_rows=10)
    _, warning = log_of_a_run(tables={"items": options, "s$": options, "user": options})
    assert re.search("'user' in tables has no effect.*matches users", warning)


def test_options_that_a_second_install_drops_are_named(log):
    tfra_compat.install(keep_buckets=True, exclude="a", include="b", lazy_adam=True)
    assert log() == []
    tfra_compat.install(include="c", lazy_adam=True, strict=True)
    (warning,) = log()
    assert warning.endswith("drops exclude, keep_buckets")


def test_a_session_from_before_install_says_that_it_swaps_nothing(log):
    with tf.Session() as session:
        tfra_compat.install()
        table = make_table()
        session.run(tf.global_variables_initializer())
        session.run(tf.nn.embedding_lookup(table, [1]))
        assert_decisions(static={"table": "opened before install"})
    (warning,) = log()
    assert "opened before install()" in warning
    assert_decisions(dynamic=["table"])


def test_an_eager_model_is_told_that_nothing_is_swapped(log):
    tfra_compat.install()
    with context.eager_mode():
        tf.nn.embedding_lookup(embedding_variable.get_variable("held_directly", 2), [1])
        tf.nn.embedding_lookup(tf.ones([3, 2]), [1])
        assert log() == []
        table = tf.Variable(tf.ones([3, 2]), name="users")
        for _ in range(2):
            tf.function(lambda: tf.nn.embedding_lookup(table, [1]))()
    (warning,) = log()
    assert "'users' is looked up in eager mode" in warning
