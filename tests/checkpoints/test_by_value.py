"""Programs that fetch their variables, and assign the values later or in another graph."""

import copy
import gc
import operator
import pickle
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import BEYOND, DECLARED, WORDS, assert_same_future, stock, swapped
from harness import DIM, ROWS, assert_decisions, initialized_session, make_table

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.checkpoints.table_copy import TableCopy

HUGE = 2 * 10**9
LOST = r"table 'table'.*would drop.*tfra-compat convert MODEL_DIR NEW_DIR --to static"


def load(session, variables, values):
    for variable, value in zip(variables, values):
        variable.load(value, session)


def feed(session, variables, values):
    placeholders = [tf.placeholder(each.dtype, each.shape) for each in variables]
    assigns = list(map(tf.assign, variables, placeholders))
    session.run(assigns, dict(zip(placeholders, values)))


def assign(session, variables, values):
    for variable, value in zip(variables, values):
        session.run(variable.assign(value))


@pytest.mark.parametrize(
    "put_back, model, ids",
    [
        (load, {"hashed": True}, WORDS),
        (load, {"hashed": True, "shape": (HUGE, DIM), "ref_variables": True}, WORDS),
        (load, {"shape": (HUGE, DIM), "optimizer": tf.train.AdamOptimizer}, DECLARED),
        (feed, {"hashed": True, "ref_variables": True, "strategy": "div"}, WORDS),
        (feed, {"parts": None, "shape": (ROWS,)}, DECLARED + BEYOND),
        (assign, {"hashed": True, "parts": 2}, WORDS),
        (assign, {"shape": (HUGE, DIM), "parts": None, "ref_variables": True}, DECLARED),
    ],
)
def test_a_model_goes_back_to_its_fetched_values(put_back, model, ids):
    with swapped(**model) as job:
        variables = tf.global_variables()
        best = job.initialize().train(ids[1::3], ids[-4:]).session.run(variables)
        assert any(isinstance(each, TableCopy) for each in best)
        expected = job.future(ids)
        # Also ids that had no row yet.
        assert not np.array_equal(job.train(ids).read(ids), expected["rows"])
        put_back(job.session, variables, copy.deepcopy(best))
        assert_same_future(job.future(ids), expected)
    with swapped(**model) as job:
        put_back(job.session, tf.global_variables(), best)
        assert_same_future(job.future(ids), expected)


def test_slots_stay_as_in_stock_if_only_the_weights_go_back():
    def rows(job, other):
        best = job.initialize().train([1, 2, other]).session.run([job.table])
        load(job.train([2, 3, 4]).session, [job.table], best)
        return job.train([1, 2, 3, 5]).read([1, 2, 3, 4, 5, other])

    # In the table, the last of these ids is beyond the declared rows.
    model = {"parts": None, "initializer": tf.constant_initializer(0.5)}
    with stock(**model) as job:
        expected = rows(job, 9)
    with swapped(**model) as job:
        np.testing.assert_allclose(rows(job, ROWS), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("limit", [None, 12])
def test_later_keys_neither_stay_nor_push_out_those_of_the_copy(limit):
    options = {"tables": {"": TableOptions(max_rows=limit)}}
    with swapped(options, hashed=True, parts=None) as job:
        export, variables = tfra_compat.table(job.table).export(), tf.global_variables()
        best, expected = job.initialize().train(WORDS[:10]).session.run([variables, export])
        load(job.train(WORDS[10:20], WORDS[20:30]).session, variables[::-1], best[::-1])
        np.testing.assert_equal(job.session.run(export), expected)


@pytest.fixture(scope="module")
def fetched():
    with swapped(hashed=True, parts=None) as job:
        return job.initialize().train(WORDS).session.run({"it": job.table})["it"]


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        np.mean,
        np.linalg.norm,
        np.zeros_like,
        pickle.dumps,
        list,
        bool,
        lambda value: value * 0.5,
        lambda value: np.ones(DIM) + value,
        lambda value: operator.iadd(value, 1),
        lambda value: value == value,
        lambda value: value[0],
        lambda value: operator.setitem(value, 0, 0),
        lambda value: value.astype(np.float16),
        lambda value: value.dtype,
        lambda value: np.array([value, 1], object),
        lambda value: np.stack([value, value]),
        lambda value: value.copy().T,
        tf.constant,
    ],
)
def test_a_copy_gives_no_number_that_would_drop_a_key(fetched, use):
    assert fetched.shape == (ROWS, DIM)
    with pytest.raises(tf.errors.InvalidArgumentError, match=LOST):
        use(fetched)


def test_only_a_table_that_makes_the_same_keys_takes_a_copy(fetched):
    for job, error in [
        (stock(hashed=True, parts=None), LOST),
        (swapped({"exclude": "table"}, hashed=True, parts=None), LOST),
        (swapped({"keep_buckets": True}, hashed=True, parts=None), "without hash buckets"),
        (swapped(hashed=True, parts=None, dtype=tf.float64), LOST),
    ]:
        with job as job:
            before = job.initialize().read(WORDS)
            with pytest.raises(tf.errors.OpError, match=error):
                job.table.load(fetched, job.session)
            np.testing.assert_array_equal(job.read(WORDS), before)


def test_a_copy_does_not_go_into_another_partition():
    with swapped(hashed=True) as job:
        first, second, _ = job.table
        [value] = job.initialize().train(WORDS).session.run([first])
        with pytest.raises(tf.errors.FailedPreconditionError, match="holds other ids"):
            second.load(value, job.session)


def test_no_other_op_gets_the_bytes_of_a_copy(fetched):
    with swapped(hashed=True, parts=None) as job:
        fed = tf.placeholder(tf.float32)
        assigned = tf.group(job.table.assign(fed))
        job.initialize()
        for other in (fed, tf.reduce_sum(fed), tf.reduce_sum(tf.convert_to_tensor(fetched))):
            with pytest.raises(tf.errors.InvalidArgumentError, match=LOST):
                job.session.run([assigned, other], {fed: fetched})


def test_a_large_table_with_few_rows_is_still_an_array_to_those_who_use_it():
    parts, ids = 40, [0, 40, 80]
    with swapped(shape=(parts << 18, 32), parts=parts) as job:
        first = next(iter(job.table))
        [value] = job.initialize().train(ids[1:]).session.run([first])
        expected, untouched = job.read(ids), value.copy()
        assert value.packed.nbytes < 1 << 20
        np.testing.assert_array_equal((value + 0)[:3], expected)
        value[1] *= 2
        first.load(value, job.session)
        np.testing.assert_array_equal(job.read(ids), expected * [[1], [2], [1]])
        first.load(untouched, job.session)
        np.testing.assert_array_equal(job.read(ids), expected)
        assert type(pickle.loads(pickle.dumps(untouched))) is np.ndarray


def test_a_table_beyond_the_machines_memory_is_no_array():
    with swapped(shape=(HUGE, 1000), parts=None) as job:
        [value] = job.initialize().session.run([job.table])
        with pytest.raises(tf.errors.ResourceExhaustedError, match=r"'table'.*--to npz"):
            np.asarray(value)


def test_a_copy_is_freed_with_its_last_reference():
    with swapped(hashed=True, parts=None) as job:
        [value] = job.initialize().train(WORDS).session.run([job.table])
        job.table.load(value, job.session)
        # TensorFlow lets go of what it was fed in its next run.
        job.read(WORDS)
        memory = weakref.ref(value.packed)
        gc.disable()
        try:
            del value
            assert memory() is None
        finally:
            gc.enable()


def test_the_in_memory_evaluator_measures_what_a_checkpoint_gives(tmp_path):
    def batches(start, stop):
        numbers = np.arange(start, stop)
        features = {"user": numbers.astype(str), "item": numbers % ROWS, "ad": numbers * 10**9}
        return lambda: tf.data.Dataset.from_tensors((features, np.float32(numbers % 2))).repeat()

    def model_fn(features, labels, mode):
        users = tf.strings.to_hash_bucket_fast(features["user"], ROWS)
        rows = tf.nn.embedding_lookup(make_table("users"), users)
        rows += tf.nn.embedding_lookup(make_table("items"), features["item"])
        rows += tf.nn.embedding_lookup(make_table("ads", [HUGE, DIM]), features["ad"])
        logits = tf.reduce_sum(rows * tf.get_variable("w", initializer=tf.ones([DIM])), 1)
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, logits)
        loss = tf.reduce_mean((logits - labels) ** 2)
        graphs[mode] = tf.get_default_graph()
        if mode == "eval":
            return tf.estimator.EstimatorSpec(mode, loss=loss)
        step = tf.train.AdagradOptimizer(0.2).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    graphs = {}
    tfra_compat.install()
    config = tf.estimator.RunConfig(str(tmp_path), save_checkpoints_steps=2)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    # Half of these are never trained.
    held_out = batches(30, 90)
    hook = tf.estimator.experimental.InMemoryEvaluatorHook(estimator, held_out, 1, every_n_iter=2)
    estimator.train(batches(0, 60), steps=2, hooks=[hook])
    assert_decisions(["items", "ads"], collision_free=["users"], graph=graphs["train"])

    losses = {
        event.step: value.simple_value
        for path in (tmp_path / "eval").iterdir()
        for event in tf.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == "loss"
    }
    assert losses[0] != losses[2]
    assert losses == {
        step: estimator.evaluate(held_out, 1, None, f"{tmp_path}/model.ckpt-{step}", "a")["loss"]
        for step in (0, 2)
    }


def test_keras_restores_its_best_weights(tmp_path):
    keras = tf.keras
    tfra_compat.install()
    ids = keras.Input([], dtype="int64")
    buckets = keras.layers.Lambda(lambda x: tf.strings.to_hash_bucket_fast(tf.as_string(x), ROWS))
    rows = keras.layers.Embedding(ROWS, DIM, name="words")(buckets(ids))
    rows += keras.layers.Embedding(HUGE, DIM, name="ids")(ids)
    model = keras.Model(ids, keras.layers.Dense(1)(rows))
    model.compile(keras.optimizers.legacy.Adagrad(0.1), "mse")
    words, labels, predictions = np.int64(WORDS), np.float32(WORDS) % 2 - 0.5, []
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: predictions.append(predict())),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    ]

    def predict():
        return model.predict_on_batch(words)

    with tf.Session():
        # The better it learns, the worse it validates.
        validation = (words, -labels)
        model.fit(words, labels, 200, 9, 0, callbacks, validation_data=validation)
        assert len(predictions) == 3 and not np.allclose(predictions[0], predictions[2])
        np.testing.assert_array_equal(predict(), predictions[0])
        assert_decisions(["ids/embeddings"], collision_free=["words/embeddings"])
        with pytest.raises(tf.errors.OpError, match="whole"):
            model.save_weights(str(tmp_path / "weights.h5"))


def test_tables_that_an_array_holds_are_fetched_as_arrays():
    tfra_compat.install()
    table = make_table(parts=None)
    rows = tf.nn.embedding_lookup(table, DECLARED)
    with initialized_session() as session:
        expected, *values = session.run([rows, table, table.read_value(), tf.identity(table)])
    assert_decisions(dynamic=["table"])
    assert {type(each) for each in values} == {np.ndarray}
    np.testing.assert_array_equal(values, [expected] * 3)


def test_a_value_that_is_fed_in_place_of_a_table_is_what_comes_back():
    with swapped(parts=None) as job:
        passed = tf.identity(job.table)
        fed = np.ones([ROWS, DIM], np.float32)
        [value] = job.initialize().session.run([tf.identity(passed)], {passed: fed})
        np.testing.assert_array_equal(value, fed)


def test_a_moving_average_goes_back_too():
    with swapped(hashed=True, parts=None) as job:
        averages = tf.train.ExponentialMovingAverage(0.5)
        update, average = averages.apply([job.table]), averages.average(job.table)
        buckets = tf.strings.to_hash_bucket_fast(tf.as_string(job.ids), ROWS)
        rows, ids = tf.nn.embedding_lookup(average, buckets), {job.ids: WORDS}
        job.initialize().train(WORDS).session.run(update)
        best, expected = job.session.run([average, rows], ids)
        job.train(WORDS).session.run(update)
        with pytest.raises(ValueError, match="cannot be fed"):
            average.load(best, job.session)
        feed(job.session, [average], [best])
        np.testing.assert_array_equal(job.session.run(rows, ids), expected)
