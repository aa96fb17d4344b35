import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import fresh_graph
from planning.programs import WORDS, hashed, lookup, one_table, session_program

import tfra_compat
from tfra_compat.lowering.core.context import Context
from tfra_compat.planning import proof, room
from tfra_compat.planning.replay import Replay


def test_shuffles_dropout_and_unseeded_initializers_are_no_difference(plan):
    def program():
        def with_bag(word):
            return word, tf.strings.split([word])

        batches = tf.data.Dataset.from_tensor_slices(WORDS).shuffle(60).repeat().map(with_bag)
        words, bags = tf.data.make_one_shot_iterator(batches.batch(8)).get_next()
        # So large that the swap draws other initial rows than stock TensorFlow.
        table = tf.get_variable("users", [20_000, 4], partitioner=tf.fixed_size_partitioner(2))
        rows = tf.nn.embedding_lookup(table, hashed(words, 20_000))
        rows += tf.reduce_mean(lookup("bags", hashed(bags.values, 40)), 0)
        rows = tf.map_fn(lambda row: tf.nn.dropout(row, rate=0.5), tf.nn.dropout(rows, rate=0.2))
        step = tf.train.AdamOptimizer(0.01).minimize(tf.nn.l2_loss(rows - 1))
        with tf.train.MonitoredSession() as session:
            while True:
                session.run(step)

    result = plan(program).proof
    assert (result.verdict, result.steps, result.tables) == ("same", 20, 2), result
    assert result.stock_seconds > 0 and result.swapped_seconds > 0


@pytest.fixture
def other_rounding(monkeypatch):
    """The swapped model, which is made first, sums each batch in the opposite order."""
    make, train, made = Replay.__init__, Replay.train, []

    def note(side, *arguments):
        made.append(side)
        make(side, *arguments)

    def reverse(side, step, feeds):
        order = -1 if side is made[0] else 1
        train(side, step, {name: value[::order] for name, value in feeds.items()})

    monkeypatch.setattr(Replay, "__init__", note)
    monkeypatch.setattr(Replay, "train", reverse)


def weights_of(words):
    return tf.cast(hashed(words, 1000), tf.float32) / 1000


def test_rounding_that_training_magnifies_is_no_difference(plan, other_rounding):
    def chaotic(words):
        rows = lookup("users", hashed(words, 2), rows=2)
        return tf.reduce_sum(tf.sin(rows * (5 + weights_of(words)[:, None])))

    result = plan(session_program(chaotic, tf.train.GradientDescentOptimizer(0.2))).proof
    assert result.verdict == "same" and "one at a time" in result.detail, result


def test_rounding_that_one_step_of_adam_magnifies_is_no_difference(plan, other_rounding):
    """The bias cancels, so its gradient is only rounding, which Adam scales up to a whole step."""

    def pairwise(words):
        ids, bias = hashed(words, 2), tf.get_variable("bias", initializer=[0.3, -0.2])
        scores = tf.reduce_sum(lookup("users", ids, rows=2), 1) + weights_of(words)
        margin = scores + tf.gather(bias, ids) - tf.gather(bias, ids)
        return tf.reduce_sum(tf.nn.softplus(margin)) * tf.random.uniform([], 1, 2)

    result = plan(session_program(pairwise, tf.train.AdamOptimizer(0.1)), steps=10).proof
    assert result.verdict == "same" and "rounding alone moves bias" in result.detail, result


def test_an_update_that_is_one_percent_off_is_found(plan, monkeypatch):
    update = Context.update

    def planted(context, node, rule, columns, ids, rows, *others, **attrs):
        factor = context.graph.add_constant(node, "factor", 1.01, tf.float32.as_datatype_enum)
        rows = context.graph.add(node, "planted", "Mul", rows, factor)
        return update(context, node, rule, columns, ids, rows, *others, **attrs)

    monkeypatch.setattr(Context, "update", planted)
    result = plan(session_program(one_table)).proof
    assert (result.verdict, result.steps) == ("different", 1), result
    assert "users" in result.detail and result.largest_difference > 1e-3


def test_an_option_that_changes_the_model_is_named(plan):
    result = plan(session_program(one_table, tf.train.AdamOptimizer(0.01)), lazy_adam=True).proof
    assert (result.verdict, result.steps) == ("different", 2), result
    assert "lazy_adam" in result.detail


def test_stock_is_stock_after_the_program_itself_uninstalls(plan):
    def program():
        tfra_compat.uninstall()
        tfra_compat.install(lazy_adam=True)
        session_program(one_table, tf.train.AdamOptimizer(0.01))()
        tfra_compat.uninstall()

    assert plan(program, steps=2).proof.verdict == "different"


def test_ref_variables_and_a_vocabulary(plan):
    def model(words):
        start = tf.lookup.KeyValueTensorInitializer(WORDS[:30], np.arange(30))
        ids = tf.lookup.StaticVocabularyTable(start, 10).lookup(words)
        return tf.nn.l2_loss(lookup("users", ids, regularizer=tf.nn.l2_loss)) + sum(
            tf.losses.get_regularization_losses()
        )

    with fresh_graph(ref_variables=True, control_flow_v2=False):
        found = plan(session_program(model))
    assert found.proof.verdict == "same", found.proof
    users = found.by_name["users"]
    # The 30 words of the vocabulary do not collide.
    assert users.distinct_ids == 60 and 0.3 < users.colliding_share <= 0.5


@pytest.mark.parametrize(
    ("steps", "options", "why"),
    [(5, {"exclude": "users"}, "no table was swapped"), (0, {}, "no training step ran")],
)
def test_a_comparison_of_nothing_is_no_proof(plan, steps, options, why):
    result = plan(session_program(one_table, steps=steps), **options).proof
    assert (result.verdict, result.detail) == ("not_compared", why)


def test_a_static_model_that_does_not_fit_is_not_built(plan):
    def huge(words):
        table = tf.get_variable("users", [2**40, 4])
        return tf.nn.l2_loss(tf.nn.embedding_lookup(table, hashed(words, 2**40)))

    found = plan(session_program(huge))
    assert found.proof.verdict == "not_compared"
    assert "does not fit in memory" in found.proof.detail
    users = found.by_name["users"]
    assert (users.distinct_ids, users.colliding_share, users.static_bytes) == (60, 0, 2**45)
    assert 0 < users.dynamic_bytes < room.free_memory()


def test_input_inside_a_loop_is_not_replayed(plan):
    def model(words):
        batches = tf.data.Dataset.from_tensor_slices(WORDS).shuffle(60).repeat()
        iterator = tf.data.make_one_shot_iterator(batches)
        return one_table(tf.map_fn(lambda _: iterator.get_next(), words))

    result = plan(session_program(model), steps=2).proof
    assert result.verdict == "not_compared" and "cannot be repeated" in result.detail


@pytest.mark.parametrize(
    ("stock", "swapped", "expected"),
    [
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([4.0, 1.0], [4.0, 2.0], 0.25),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([1.0], [np.nan], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
        ([10**17], [10**17 + 1], np.inf),
        ([], [], 0),
    ],
)
def test_difference(stock, swapped, expected):
    assert proof.difference(stock, swapped) == expected
