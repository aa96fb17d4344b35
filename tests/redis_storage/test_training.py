"""A model in Redis computes and learns what stock TensorFlow does."""

import pytest
import tensorflow.compat.v1 as tf
from harness import (
    ROWS,
    assert_estimator_matches_stock,
    assert_matches_stock,
    initialized_session,
    make_table,
    train,
)
from harness.optimizers import OPTIMIZERS
from harness.redis_jobs import Job
from numpy.testing import assert_array_equal

from tfra_compat import TableOptions, install


def assert_matches_stock_in(server, url, model, **arguments):
    before = set(server.client.keys())
    tables = {"": TableOptions(storage=url)}
    assert_matches_stock(model, dynamic=["table"], tables=tables, **arguments)
    assert set(server.client.keys()) > before


# The arithmetic is that of tables in memory. These are all the ways in which it reaches a storage.
@pytest.mark.parametrize(
    "name",
    "sgd nesterov ftrl rmsprop_centered adam keras_rmsprop keras_amsgrad keras_adamax".split(),
)
def test_optimizer(server, url, name):
    def model(batch):
        rows = tf.nn.embedding_lookup(make_table(parts=2), batch.ids())
        return train(rows, optimizer=OPTIMIZERS[name]())

    assert_matches_stock_in(server, url(), model)


@pytest.mark.parametrize("dtype", [tf.float64, tf.bfloat16], ids=lambda each: each.name)
def test_two_lookups_in_other_types(server, url, dtype):
    def model(batch):
        table = make_table(parts=None, dtype=dtype)
        rows = [tf.nn.embedding_lookup(table, batch.ids()) for _ in range(2)]
        return train(*rows, optimizer=tf.train.AdagradOptimizer(0.25))

    assert_matches_stock_in(server, url(), model)


def test_estimator_resumes_evaluates_and_predicts(server, url):
    ids = tf.feature_column.categorical_column_with_identity("ids", ROWS)

    def make_estimator(**config):
        return tf.estimator.DNNRegressor(
            [3],
            [tf.feature_column.embedding_column(ids, 4)],
            config=tf.estimator.RunConfig(**config),
        )

    def inputs(batch):
        features = tf.reshape(batch.ids(), [-1, 1])
        return {"ids": features}, tf.sin(tf.cast(features, tf.float32))

    name = "dnn/input_from_feature_columns/input_layer/ids_embedding/embedding_weights"
    tables = {"": TableOptions(storage=url())}
    assert_estimator_matches_stock(make_estimator, inputs, dynamic=[name], tables=tables)
    # The drafts of evaluation and prediction went with their Sessions.
    [head] = server.client.keys("*/embedding_weights:0")
    assert not [field for field in server.client.hkeys(head) if field.startswith(b"draft:")]


@pytest.mark.parametrize(("settings", "is_cached"), [({}, True), ({"cache_mb": 0}, False)])
def test_rows_that_a_trainer_wrote_are_not_fetched_again(server, url, settings, is_cached):
    def bytes_sent():
        return server.client.info("stats")["total_net_output_bytes"]

    ids = range(5000)
    with Job(url(**settings)) as job, Job(url(mode="read", cache_mb=0)) as reader:
        job.initialize().train(ids).train(ids)
        before = bytes_sent()
        rows = job.train(ids).find(ids)
        assert (bytes_sent() - before < rows.nbytes) == is_cached
        assert_array_equal(rows, reader.initialize().find(ids))


def test_a_table_that_must_stay_static_is_an_error(url):
    install(tables={"": TableOptions(storage=url())})
    table = make_table(parts=None)
    train(tf.nn.embedding_lookup(table, [1]), penalty=tf.nn.l2_loss(table))
    with pytest.raises(ValueError, match="'table' cannot be in Redis"):
        initialized_session()


def test_ranks_that_gather_their_gradients_cannot_share_a_table(url):
    install(tables={"": TableOptions(storage=url(mode="share"))})
    rows = tf.nn.embedding_lookup(make_table(), [1])
    tf.raw_ops.CollectiveGatherV2(
        input=rows, group_size=2, group_key=1, instance_key=1, ordering_token=[]
    )
    with pytest.raises(ValueError, match="once for each rank"):
        initialized_session()


def test_a_shared_table_gives_no_copy_that_would_roll_other_jobs_back(url):
    with Job(url(), parts=None) as job:
        job.initialize().train()
        with pytest.raises(tf.errors.InvalidArgumentError, match="whole would drop"):
            job.session.run([job.variable])
