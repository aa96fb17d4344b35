"""The parts of tf.contrib that need an Estimator or a checkpoint, on swapped tables."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tfra_compat

WORDS = ["a", "b"]


def model_fn(features, mode):
    """One bucket, so only a swapped table tells the words apart."""
    ids = tf.strings.to_hash_bucket_fast(features["word"], 1)
    table = tf.get_variable("table", [1, 1], initializer=tf.zeros_initializer())
    score = tf.nn.embedding_lookup(table, ids)[:, 0]
    if mode == tf.contrib.learn.ModeKeys.INFER:
        return tf.estimator.EstimatorSpec(mode, {"score": score})
    loss = score[1] - score[0]
    train_op = tf.train.GradientDescentOptimizer(1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def input_fn():
    return tf.data.Dataset.from_tensors({"word": WORDS}).repeat()


def receiver_fn():
    features = {"word": tf.placeholder(tf.string, [None])}
    return tf.estimator.export.ServingInputReceiver(features, features)


def trained(folder, **config):
    tfra_compat.install()
    config = tf.estimator.RunConfig(str(folder), **config)
    return tf.estimator.Estimator(model_fn, config=config).train(input_fn, steps=2)


def test_predictors_serve_a_swapped_table_and_forwarded_features(tmp_path):
    estimator = tf.contrib.estimator.forward_features(trained(tmp_path), "word")
    export = estimator.export_saved_model(str(tmp_path / "export"), receiver_fn)
    predictor = tf.contrib.predictor
    for predict in (
        predictor.from_saved_model(export),
        predictor.from_estimator(estimator, receiver_fn),
    ):
        result = predict({"word": ["b", "a"]})
        assert result["score"].tolist() == [-2, 2]
        assert list(map(tf.compat.as_str, result["word"])) == ["b", "a"]
        with pytest.raises(ValueError, match=r"takes \['word'\], and not \['wort'\]"):
            predict({"wort": ["a"]})
    with pytest.raises(ValueError, match="and not 'other'"):
        predictor.from_saved_model(export, "other")


@pytest.mark.parametrize("name", ["ParameterServerStrategy", "CollectiveAllReduceStrategy"])
def test_strategy_trains_a_swapped_table(name, tmp_path):
    estimator = trained(tmp_path, train_distribute=getattr(tf.contrib.distribute, name)())
    predictions = estimator.predict(lambda: input_fn().take(1))
    assert [each["score"] for each in predictions] == [2, -2]


def test_parameter_server_strategy_takes_its_cluster_and_gpus(monkeypatch):
    cluster = {"chief": ["localhost:1"], "ps": ["localhost:2"]}
    task = {"type": "chief", "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    # Nothing connects before a Session is made.
    strategy = tf.contrib.distribute.ParameterServerStrategy(num_gpus_per_worker=2)
    assert strategy.extended.parameter_devices == ("/job:ps/task:0",)
    assert strategy.num_replicas_in_sync == 2


def test_early_stopping_stops(tmp_path):
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    hook = tf.contrib.estimator.make_early_stopping_hook(
        estimator, lambda: True, run_every_secs=None, run_every_steps=1
    )
    assert estimator.train(input_fn, [hook], steps=50).get_variable_value("global_step") < 10


def test_swapping_saver_stores_the_averages_as_the_table(tmp_path):
    tfra_compat.install()
    with tf.variable_scope("model", partitioner=tf.fixed_size_partitioner(2)):
        table = tf.get_variable("table", [4, 1], initializer=tf.zeros_initializer())
    rows = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(list("abcde"), 4))[:, 0]
    optimizer = tf.contrib.opt.MovingAverageOptimizer(tf.train.GradientDescentOptimizer(1), 0.75)
    with pytest.raises(RuntimeError, match="before swapping_saver"):
        optimizer.swapping_saver()
    train_op = optimizer.minimize(-tf.reduce_sum(rows * [4, 8, 12, 16, 20]))
    with pytest.raises(ValueError, match="needs model/table/part_0/ExponentialMovingAverage"):
        optimizer.swapping_saver(tf.trainable_variables())
    swapping, plain = optimizer.swapping_saver(), tf.train.Saver()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(train_op)
        assert session.run(rows).tolist() == [4, 8, 12, 16, 20]
        plain.restore(session, swapping.save(session, str(tmp_path / "model")))
        assert session.run(rows).tolist() == [1, 2, 3, 4, 5]


def test_embedding_initializer_follows_the_vocabulary(tmp_path):
    (tmp_path / "old").write_text("a\nb\nc\n")
    (tmp_path / "new").write_text("c\nnew\na\n")
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable([[1.0], [2.0], [3.0]], name="old").initializer)
        path = tf.train.Saver().save(session, str(tmp_path / "model"))

    tfra_compat.install()
    initializer = tf.contrib.framework.load_embedding_initializer(
        *(path, "old", 3, 1, str(tmp_path / "old"), str(tmp_path / "new")),
        num_oov_buckets=1,
        initializer=tf.zeros_initializer(),
    )
    table = tf.get_variable("table", [4, 1], initializer=initializer)
    rows = tf.nn.embedding_lookup(table, tf.range(4))
    train_op = tf.train.GradientDescentOptimizer(1).minimize(-rows)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(train_op)
        np.testing.assert_array_equal(session.run(rows), [[4], [1], [2], [1]])
    assert [record.dynamic for record in tfra_compat.explain()] == [True]


def test_vocabulary_processor_survives_a_file(tmp_path):
    processor = tf.contrib.learn.preprocessing.VocabularyProcessor
    processor(3).fit(["x y"]).save(str(tmp_path / "words"))
    (ids,) = processor.restore(str(tmp_path / "words")).transform(["y z x"])
    assert ids.tolist() == [2, 0, 1]
