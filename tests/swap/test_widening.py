"""Removing hash collisions. The oracle is a stock model in which every word has its own row."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    Batch,
    InTurn,
    assert_close,
    assert_decisions,
    assert_matches_stock,
    assert_ran_on_tables,
    fresh_graph,
    initialized_session,
    make_table,
    table_of,
    tracing,
    train,
    weights_for,
)
from harness.graphs import without_graph_rewrites

import tfra_compat

BUCKETS = 7
WORDS = [str(number) for number in range(30)]


def fast_hash(words):
    return tf.strings.to_hash_bucket_fast(words, BUCKETS)


def strong_hash(words):
    return tf.strings.to_hash_bucket_strong(words, BUCKETS, [1, 2])


def old_hash(words):
    return tf.strings.to_hash_bucket(words, BUCKETS)


def cross(words):
    return tf.sparse.cross_hashed([words[:, None], words[:, None] + "x"], BUCKETS).values


def number(words):
    return tf.strings.to_number(words, tf.int64)


def modulo(words):
    return number(words) % BUCKETS


def bucket_table(parts=3):
    return make_table(shape=[BUCKETS, DIM], parts=parts)


def dense(table, to_ids, batch, strategy):
    ids = tf.reshape(to_ids(batch.words(len(WORDS))), [-1, 2])
    return tf.nn.embedding_lookup(table, tf.identity(ids), strategy)


def twice(table, to_ids, batch, strategy):
    return dense(table, to_ids, batch, strategy) - dense(table, to_ids, batch, strategy) / 2


def safe_sparse(table, to_ids, batch, strategy):
    words = batch.sparse_words(len(WORDS), empty_rows=True)
    ids = words.with_values(to_ids(words.values))
    return tf.nn.safe_embedding_lookup_sparse(
        table, ids, weights_for(ids), partition_strategy=strategy
    )


def assert_learns_like_a_vocabulary(
    folder, to_ids=fast_hash, lookup=dense, parts=3, strategy="mod", optimizer=None, **options
):
    def build(table, to_ids):
        batch = Batch()
        step = train(lookup(table, to_ids, batch, strategy), optimizer=optimizer and optimizer())
        every_word = tf.nn.embedding_lookup(table, to_ids(tf.constant(WORDS)), strategy)
        return batch, step, every_word

    def run(session, batch, step, steps, **trace):
        return [session.run(step, batch.feeds(number), **trace) for number in steps]

    with fresh_graph():
        *_, every_word = build(bucket_table(parts), to_ids)
        with initialized_session(config=without_graph_rewrites()) as session:
            start = session.run(every_word)
            static_path = tf.train.Saver().save(session, f"{folder}/static")
    with fresh_graph():
        batch, step, every_word = build(table_of(start, parts=None), number)
        with initialized_session(config=without_graph_rewrites()) as session:
            expected = run(session, batch, step, range(8)), session.run(every_word)
    assert len(np.unique(start, axis=0)) <= BUCKETS < len(np.unique(expected[1], axis=0))

    with fresh_graph(options):
        batch, step, every_word = build(bucket_table(parts), to_ids)
        saver, trace = tf.train.Saver(), tracing()
        assert_decisions(collision_free=["table"])
        with tf.Session() as session:
            saver.restore(session, static_path)
            np.testing.assert_array_equal(session.run(every_word), start)
            steps = run(session, batch, step, range(4))
            dynamic_path = saver.save(session, f"{folder}/dynamic")
        with tf.Session() as session:
            saver.restore(session, dynamic_path)
            steps += run(session, batch, step, range(4, 8), **trace)
            assert_close((steps, session.run(every_word)), expected)
        assert_ran_on_tables(trace["run_metadata"], ["table"])


@pytest.mark.parametrize("to_ids", [strong_hash, old_hash])
def test_string_hash(to_ids, tmp_path):
    assert_learns_like_a_vocabulary(tmp_path, to_ids)


@pytest.mark.parametrize(("parts", "strategy"), [(None, "mod"), (3, "mod"), (3, "div")])
@pytest.mark.parametrize("lookup", [twice, safe_sparse])
def test_lookup(lookup, parts, strategy, tmp_path):
    assert_learns_like_a_vocabulary(tmp_path, lookup=lookup, parts=parts, strategy=strategy)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tf.train.GradientDescentOptimizer(0.1),
        lambda: tf.train.FtrlOptimizer(0.1),
        lambda: tf.train.AdamOptimizer(0.05),
        lambda: tf.keras.optimizers.legacy.Adamax(0.05),
    ],
    ids=["sgd", "ftrl", "adam", "keras_adamax"],
)
def test_optimizer(optimizer, tmp_path):
    assert_learns_like_a_vocabulary(tmp_path, optimizer=optimizer)


@pytest.mark.parametrize("to_ids", [cross, modulo])
def test_cross_and_modulo_widen_on_request(to_ids, tmp_path):
    options = tfra_compat.TableOptions(keep_buckets=False)
    assert_learns_like_a_vocabulary(tmp_path, to_ids, keep_buckets=True, tables={"table": options})


@pytest.mark.parametrize("to_ids", [cross, modulo])
def test_cross_and_modulo_keep_their_buckets_by_default_and_say_so(to_ids):
    def model(batch):
        return train(dense(bucket_table(), to_ids, batch, "mod"))

    assert_matches_stock(model, dynamic=["table"], keep_buckets=None)
    tfra_compat.install()
    model(Batch())
    assert "keep_buckets=False" in tfra_compat.explain()[0].reason


def with_fed_ids(table, ids, batch):
    return train(
        tf.nn.embedding_lookup(table, ids), tf.nn.embedding_lookup(table, batch.ids(BUCKETS))
    )


def with_narrow_negatives(table, ids, batch):
    labels = ids[:, None]
    negatives = tf.random.uniform_candidate_sampler(labels, 1, 3, True, BUCKETS, seed=1)
    inputs, biases = batch.floats([DIM]), make_table("biases", [BUCKETS])
    return train(
        tf.nn.sampled_softmax_loss(table, biases, labels, inputs, 3, BUCKETS, 1, negatives)
    )


def with_whole_table_read(table, ids, batch):
    rows = tf.nn.embedding_lookup(table, ids)
    return InTurn(train(rows), tf.matmul(rows, table, transpose_b=True))


def with_arithmetic_on_the_ids(table, ids, batch):
    return train(tf.nn.embedding_lookup(table, ids // 2))


def with_one_constant_id(table, ids, batch):
    return train(tf.nn.embedding_lookup(table, ids) * tf.nn.embedding_lookup(table, [3]))


def with_gather(table, ids, batch):
    return train(tf.gather(table, ids))


def with_scatter_by_bucket(table, ids, batch):
    step = train(tf.nn.embedding_lookup(table, ids))
    return InTurn(step, tf.group(tf.scatter_add(next(iter(table)), batch.ids(2), 0.5)))


@pytest.mark.parametrize(
    "use",
    [
        with_fed_ids,
        with_narrow_negatives,
        with_whole_table_read,
        with_arithmetic_on_the_ids,
        with_one_constant_id,
        with_gather,
        with_scatter_by_bucket,
    ],
)
def test_table_keeps_its_buckets(use):
    tables = ["table", "biases"] if use is with_narrow_negatives else ["table"]
    assert_matches_stock(
        lambda batch: use(bucket_table(), fast_hash(batch.words()), batch),
        dynamic=tables,
        keep_buckets=None,
    )


def test_other_consumers_of_the_hash_keep_the_buckets():
    def run():
        ids = fast_hash(WORDS)
        widened = bucket_table()
        tf.summary.histogram("widened", widened)
        others = [table_of(np.eye(BUCKETS), name) for name in ("bucketed", "excluded")]
        step = train(tf.nn.embedding_lookup(widened, ids))
        fetches = [ids, tf.one_hot(ids, BUCKETS), [tf.nn.embedding_lookup(t, ids) for t in others]]
        with initialized_session() as session:
            return session.run([fetches, step])[0]

    with fresh_graph():
        expected = run()
    bucketed = tfra_compat.TableOptions(keep_buckets=True)
    tfra_compat.install(exclude="excluded", tables={"bucketed": bucketed})
    assert_close(run(), expected)
    assert_decisions(["bucketed"], {"excluded": "exclude="}, collision_free=["table"])


def test_feature_columns_part_colliding_words_and_the_indicator_does_not():
    tfra_compat.install()
    words = tf.placeholder(tf.string, [None, 1])
    # One bucket, so that every word collides.
    column = tf.feature_column.categorical_column_with_hash_bucket("word", 1)
    features = {"word": words}
    rows = tf.feature_column.input_layer(
        features, [tf.feature_column.embedding_column(column, DIM)]
    )
    scores = tf.feature_column.linear_model(features, [column])
    marks = tf.feature_column.input_layer(features, [tf.feature_column.indicator_column(column)])
    step = train(rows, scores)
    outputs = [rows, scores - tf.trainable_variables(".*bias_weights")[0], marks]

    with initialized_session() as session:
        before = session.run(outputs, {words: [["a"], ["b"]]})
        session.run(step, {words: [["a"]]})
        after = session.run(outputs, {words: [["a"], ["b"]]})
    assert_decisions(
        collision_free=["input_layer/word_embedding/embedding_weights", "linear_model/word/weights"]
    )
    for old, new in zip(before[:2], after[:2]):
        np.testing.assert_array_equal([old[0], new[1]], [old[1], old[1]])
        assert (new[0] != old[0]).all()
    np.testing.assert_array_equal(after[2], [[1], [1]])


def test_feeding_the_bucket_ids_of_a_widened_lookup_is_refused():
    tfra_compat.install()
    ids = fast_hash(tf.constant(["a"]))
    rows = tf.nn.embedding_lookup(bucket_table(), ids)
    with initialized_session() as session:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="keep_buckets"):
            session.run(rows, {ids: [3]})
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="keep_buckets"):
            session.make_callable(rows, [ids])([3])


def test_wide_rows_do_not_restore_into_buckets(tmp_path):
    def build():
        step = train(tf.nn.embedding_lookup(bucket_table(), fast_hash(WORDS)))
        return step, tf.train.Saver()

    with fresh_graph(install={}):
        step, saver = build()
        with initialized_session() as session:
            session.run(step)
            path = saver.save(session, str(tmp_path / "model"))
    tfra_compat.install(keep_buckets=True)
    _, saver = build()
    with tf.Session() as session, pytest.raises(tf.errors.OpError, match=r"(?s)table.*bucket"):
        saver.restore(session, path)


def test_rows_trained_on_ids_hashed_elsewhere_serve_a_graph_that_hashes(tmp_path):
    with fresh_graph(install={}):
        dataset = tf.data.Dataset.from_tensors(WORDS).map(fast_hash)
        rows = tf.nn.embedding_lookup(bucket_table(), dataset.get_single_element())
        step = train(rows)
        assert_decisions(dynamic=["table"])
        with initialized_session() as session:
            session.run(step)
            expected = session.run(rows)
            path = tf.train.Saver().save(session, str(tmp_path / "model"))
    tfra_compat.install()
    rows = tf.nn.embedding_lookup(bucket_table(), fast_hash(WORDS))
    assert_decisions(collision_free=["table"])
    with tf.Session() as session:
        tf.train.Saver().restore(session, path)
        np.testing.assert_array_equal(session.run(rows), expected)


def sparse_rows(ids):
    return tf.RaggedTensor.from_tensor(tf.reshape(ids, [2, -1])).to_sparse()


REARRANGEMENTS = {
    "broadcast": lambda ids: tf.broadcast_to(ids, [2, tf.size(ids)]),
    "pad": lambda ids: tf.pad(ids, [[0, 1]], constant_values=-1)[:-1],
    "reverse_sequence": lambda ids: tf.reverse_sequence(ids[None], [3], seq_axis=1),
    "roll": lambda ids: tf.roll(ids, 1, 0),
    "ragged_gather": lambda ids: (
        tf.gather(tf.RaggedTensor.from_row_starts(ids, [0, 2]), [1]).values
    ),
    "sparse_concat": lambda ids: tf.sparse.concat(1, [sparse_rows(ids), sparse_rows(ids)]).values,
    "sparse_split": lambda ids: (
        tf.sparse.split(sp_input=sparse_rows(ids), num_split=2, axis=0)[1].values
    ),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearranged_hashes_lose_their_buckets(name, tmp_path):
    def lookup(table, to_ids, batch, strategy):
        ids = REARRANGEMENTS[name](to_ids(batch.words(len(WORDS))))
        return tf.nn.embedding_lookup(table, ids, strategy)

    assert_learns_like_a_vocabulary(tmp_path, lookup=lookup)


def hashed_in_a_dataset(words):
    dataset = tf.data.Dataset.from_tensors(words).map(fast_hash)
    return tf.data.make_initializable_iterator(dataset).get_next()


@pytest.mark.parametrize(
    ("to_ids", "reason"),
    [
        (hashed_in_a_dataset, "keeps its buckets: keep_buckets=False would remove those of String"),
        (lambda words: fast_hash(words) // 2, "keeps its buckets: its ids come from FloorDiv"),
        (lambda words: tf.range(tf.size(fast_hash(words))), "ids arrive as integers"),
    ],
    ids=["dataset", "arithmetic", "positions"],
)
def test_reason_tells_of_a_hash_that_is_out_of_reach(to_ids, reason):
    tfra_compat.install()
    tf.nn.embedding_lookup(bucket_table(), to_ids(Batch().words()))
    assert tfra_compat.explain()[0].reason.startswith(reason)


def test_reason_for_keeping_buckets_outlasts_the_first_run():
    tfra_compat.install()
    batch = Batch()
    with_fed_ids(bucket_table(), fast_hash(batch.words()), batch)
    before = tfra_compat.explain()
    with initialized_session():
        assert tfra_compat.explain() == before
