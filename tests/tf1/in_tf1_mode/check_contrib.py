"""What the recorded models cannot show: defaults that are random, side effects and refusals."""

import numpy as np
import pytest
import tensorflow as tf

import tfra_compat


@pytest.fixture
def layers():
    return tf.contrib.layers


def evaluate(fetches):
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        return session.run(fetches)


@pytest.mark.parametrize(
    "name",
    [
        "layers.l1_regularizer",
        "layers.sum_regularizer",
        "layers.variance_scaling_initializer",
        "layers.xavier_initializer",
        "framework.get_global_step",
        "framework.get_or_create_global_step",
    ],
)
def test_names_that_tf_slim_provides(name):
    import tf_slim

    module, function = name.split(".")
    assert getattr(getattr(tf.contrib, module), function) is getattr(tf_slim, function)


def test_embedding_column_scales_by_rows(layers):
    tf.set_random_seed(1)
    column = layers.embedding_column(layers.sparse_column_with_hash_bucket("word", 2500), 16)
    layers.input_from_feature_columns({"word": tf.constant(["a"])}, [column])
    (table,) = evaluate(tf.model_variables())
    truncation = 0.8796  # What cutting at two deviations leaves of a deviation.
    assert table.std() == pytest.approx(truncation / 50, rel=0.02)


def test_columns_and_variables_start_from_a_checkpoint(layers, tmp_path):
    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable(rows, name="old").initializer)
        path = tf.train.Saver().save(session, str(tmp_path / "model"))

    ids = layers.sparse_column_with_integerized_feature("id", 3)
    column = layers.embedding_column(ids, 2, ckpt_to_load_from=path, tensor_name_in_ckpt="old")
    with tf.variable_scope("new", partitioner=tf.fixed_size_partitioner(2)):
        embedded = layers.input_from_feature_columns({"id": tf.constant([2, 1])}, [column])
    copy = tf.get_variable("copy", [3, 2])
    tf.contrib.framework.init_from_checkpoint(checkpoint_dir=path, assignment_map={"old": "copy"})

    np.testing.assert_array_equal(evaluate(embedded), rows[[2, 1]])
    np.testing.assert_array_equal(evaluate(copy), rows)


def test_hashed_columns_lose_their_collisions(layers):
    tfra_compat.install()
    word = layers.sparse_column_with_hash_bucket("word", 1)
    features = {"word": tf.constant(["a", "b"])}
    deep = layers.input_from_feature_columns(features, [layers.embedding_column(word, 1)])
    wide, _, _ = layers.weighted_sum_from_feature_columns(features, [word], 1)
    train = tf.contrib.opt.LazyAdamOptimizer(0.1).minimize(deep[0] + wide[0] - deep[1] - wide[1])
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(train)
        for first, second in session.run([deep, wide]):
            assert second - first == pytest.approx(0.2, abs=1e-5)
    assert [record.collision_free for record in tfra_compat.explain()] == [True, True]


def test_columns_parse_their_own_features(layers):
    word = layers.sparse_column_with_hash_bucket("word", 5)
    age = layers.real_valued_column("age", 2, default_value=3)
    columns = [
        layers.embedding_column(layers.weighted_sparse_column(word, "weight"), 2),
        layers.crossed_column([word, layers.bucketized_column(age, [1.0])], 9),
    ]
    assert layers.create_feature_spec_for_parsing(columns) == {
        "word": tf.VarLenFeature(tf.string),
        "weight": tf.VarLenFeature(tf.float32),
        "age": tf.FixedLenFeature([2], tf.float32, [3.0, 3.0]),
    }


def test_columns_take_features_of_unknown_shape(layers):
    words, ages = tf.sparse_placeholder(tf.string), tf.placeholder(tf.float32, [None])
    word = layers.sparse_column_with_keys("word", ["a", "b"])
    decade = layers.bucketized_column(layers.real_valued_column("age"), [10])
    cross = layers.embedding_column(layers.crossed_column([word, decade], 5), 3)
    output = layers.input_from_feature_columns(
        {"word": words, "age": ages}, [cross, decade, layers.one_hot_column(word)]
    )
    assert output.shape.as_list() == [None, 7]
    feeds = {words: tf.SparseTensorValue(np.zeros([0, 2]), [], [2, 0]), ages: [5, 15]}
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        np.testing.assert_array_equal(session.run(output, feeds), np.eye(2, 7))


@pytest.mark.parametrize("use_resource", [False, True])
def test_weight_decay_waits_for_the_gradient(use_resource):
    weight = tf.Variable(4.0, use_resource=use_resource)
    train_op = tf.contrib.opt.MomentumWOptimizer(0.5, 0.125, 0.0).minimize(tf.square(weight))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(train_op)
        assert session.run(weight) == 4 - 0.5 * 4 - 0.125 * 8


def test_parallel_interleave():
    interleave = tf.contrib.data.parallel_interleave(
        lambda start: tf.data.Dataset.range(start, start + 2), cycle_length=2
    )
    dataset = tf.data.Dataset.range(0, 20, 10).apply(interleave).batch(4)
    assert evaluate(dataset.make_one_shot_iterator().get_next()).tolist() == [0, 10, 1, 11]


def test_mirrored_strategy_trains_an_estimator(tmp_path):
    def model_fn(features, mode):
        loss = tf.reduce_sum(tf.get_variable("w", initializer=1.0) * features)
        train_op = tf.train.GradientDescentOptimizer(1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    strategy = tf.contrib.distribute.MirroredStrategy(num_gpus=0)
    config = tf.estimator.RunConfig(str(tmp_path), train_distribute=strategy)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    estimator.train(lambda: tf.data.Dataset.from_tensors([2.0, 3.0]).repeat(), steps=2)
    assert estimator.get_variable_value("w") == -9


def joint(column):
    features = {"a": tf.constant(["x"]), "b": tf.constant(["y"]), "w": tf.constant([1.0])}
    tf.contrib.layers.joint_weighted_sum_from_feature_columns(features, [column], 1)


def deep(*columns):
    tf.contrib.layers.input_from_feature_columns({"a": tf.constant(["x"])}, columns)


def hashed(name, size=5, **options):
    return tf.contrib.layers.sparse_column_with_hash_bucket(name, size, **options)


REFUSALS = {
    "shared_name": lambda c: c.lookup.HashTable(None, -1, shared_name="x"),
    "auto_shard_dataset": lambda c: c.distribute.MirroredStrategy(auto_shard_dataset=True),
    "only one of devices": lambda c: c.distribute.MirroredStrategy(["/cpu:0"], num_gpus=1),
    "hparam_def": lambda c: c.training.HParams(hparam_def=object()),
    "needs vocab_size": lambda c: c.layers.embed_sequence([[1]]),
    "combiner='mean'": lambda c: joint(hashed("a", combiner="mean")),
    "unweighted ids": lambda c: joint(c.layers.weighted_sparse_column(hashed("a"), "w")),
    "ckpt_to_load_from": lambda c: joint(
        c.layers.crossed_column([hashed("a"), hashed("b")], 5, "sum", "path", "name")
    ),
    "wrap it in embedding_column": lambda c: deep(hashed("a")),
    "given twice": lambda c: deep(*[c.layers.one_hot_column(hashed("a"))] * 2),
    "from tf.contrib.layers": lambda c: deep(tf.feature_column.numeric_column("a")),
    "cannot share": lambda c: c.layers.shared_embedding_columns([hashed("a"), hashed("b", 6)], 2),
    "sorted boundaries": lambda c: c.layers.bucketized_column(
        c.layers.real_valued_column("a"), [2, 1]
    ),
    "distinct names": lambda c: c.estimator.multi_head([c.estimator.regression_head(name="a")] * 2),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal_names_the_cause(message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        REFUSALS[message](tf.contrib)


@pytest.fixture
def hparams():
    return tf.contrib.training.HParams(rate=0.5, units=[4], cell="gru", train=True, extra=None)


def test_hparams_keep_their_types(hparams):
    hparams.parse("rate=1, units=[8, 2],train=false,cell=a b").parse_json('{"extra": 3}')
    assert hparams.to_json() == (
        '{"rate": 1.0, "units": [8, 2], "cell": "a b", "train": false, "extra": 3}'
    )
    hparams.del_hparam("extra")
    hparams.add_hparam("depth", 2)
    assert "extra" not in hparams
    assert (hparams.depth, hparams.get("rate", 3), hparams.get("absent", 3)) == (2, 1.0, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rat=1", "unknown hyperparameter 'rat'"),
        ("rate=1,rate=2", "set twice"),
        ("units=[1.5]", "holds int"),
        ("units=3", "holds a list of int"),
        ("train=maybe", "holds bool"),
        ("units[0]=3", "expected name=value"),
    ],
)
def test_hparams_refuse_bad_text(hparams, text, message):
    with pytest.raises(ValueError, match=message):
        hparams.parse(text)


@pytest.mark.parametrize(("name", "value"), [("units", [1.5]), ("train", 1), ("cell", 2)])
def test_hparams_refuse_lossy_values(hparams, name, value):
    with pytest.raises(ValueError, match=name):
        hparams.set_hparam(name, value)
