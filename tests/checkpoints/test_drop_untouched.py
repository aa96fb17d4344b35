"""`tfra-compat convert --to dynamic --drop-untouched`."""

import os
from functools import partial

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from checkpoints.jobs import assert_same_future, files_in, stock, swapped
from harness import distinct_rows, fresh_graph, loss_of, make_table
from harness.optimizers import OPTIMIZERS

import tfra_compat
from tfra_compat import TableOptions
from tfra_compat.checkpoints import Checkpoint, Level
from tfra_compat.cli import main

SHAPE = (300, 8)
TRAINED = list(range(5, 300, 7))
UNTRAINED = sorted(set(range(300)) - set(TRAINED))


@pytest.fixture
def convert(tmp_path, capsys):
    """Gives what the command printed, and the new checkpoint. The source must not change."""

    def run(prefix, code=0):
        source, target = os.path.dirname(prefix), tmp_path / "converted"
        before = files_in(source)
        capsys.readouterr()
        assert main(["convert", prefix, str(target), "--to", "dynamic", "--drop-untouched"]) == code
        assert files_in(source) == before
        assert bool(files_in(target)) == (code == 0)
        printed = capsys.readouterr()
        return printed.err if code else (printed.out, tf.train.latest_checkpoint(str(target)))

    return run


def save(job, folder):
    os.makedirs(folder / "source", exist_ok=True)
    return job.saver.save(job.session, str(folder / "source/model.ckpt"))


def trained(folder, steps=1, **arguments):
    with stock(**{"shape": SHAPE, **arguments}) as job:
        prefix = save(job.initialize().train(*[TRAINED] * steps), folder)
        return prefix, job.future(TRAINED)


def keys_in(prefix, level, name="table"):
    shards = Checkpoint(prefix).table(name).shards
    return sorted(key for shard in shards for keys, _ in shard.chunks(level) for key in keys)


@pytest.mark.parametrize(
    ("optimizer", "arguments"),
    [
        ("adagrad", {}),
        ("adagrad", {"parts": None, "ref_variables": True}),
        ("ftrl", {"strategy": "div"}),
        ("adam", {"dtype": tf.float64}),
        ("momentum", {}),
        ("rmsprop", {}),
    ],
)
def test_trained_rows_go_on_as_in_stock(tmp_path, convert, optimizer, arguments):
    arguments = {"shape": SHAPE, "optimizer": OPTIMIZERS[optimizer], **arguments}
    prefix, expected = trained(tmp_path, **arguments)
    printed, converted = convert(prefix)
    assert f"table: dropped {len(UNTRAINED)} of 300 rows. Their ids now read new random" in printed
    assert keys_in(converted, Level.OWN) == TRAINED
    assert not keys_in(converted, Level.BASE)
    # Other partitions show that the checkpoint knows its strategy.
    with swapped(**{**arguments, "parts": 2}) as job:
        assert_same_future(job.restore(converted).future(TRAINED), expected, exact=False)
        assert job.read(UNTRAINED).std() == pytest.approx(0.5, rel=0.1)


def test_a_constant_initializer_changes_no_number(tmp_path, convert):
    arguments = {"shape": SHAPE, "initializer": tf.constant_initializer(0.25)}
    with stock(**arguments) as job:
        job.initialize().train(TRAINED)
        # No slot shows this row, and its weights do.
        first = next(iter(job.table))
        first.load(job.session.run(first) + (np.arange(100) == 0)[:, None], job.session)
        prefix, expected = save(job, tmp_path), job.future(range(300))
    printed, converted = convert(prefix)
    assert f"dropped {len(UNTRAINED) - 1} of 300 rows. Their ids now read the constant" in printed
    with swapped(**arguments) as job:
        assert_same_future(job.restore(converted).future(range(300)), expected, exact=False)


def test_rows_that_no_initializer_gives_stay(tmp_path, convert):
    with stock(shape=SHAPE, parts=None) as job:
        rows = job.initialize().train(TRAINED).read(range(300))
        rows[0], rows[1, 3] = 0, 9
        job.table.load(rows, job.session)
        prefix = save(job, tmp_path)
    assert keys_in(convert(prefix)[1], Level.OWN) == [0, 1, *TRAINED]


def test_hashes_start_from_the_buckets_that_stay(tmp_path, convert):
    prefix, expected = trained(tmp_path, hashed=True)
    with swapped(shape=SHAPE, hashed=True) as job:
        job.restore(convert(prefix)[1])
        np.testing.assert_array_equal(job.read(TRAINED), expected["rows"])


def test_a_policy_governs_what_a_migrated_table_keeps(tmp_path, convert, log):
    prefix, _ = trained(tmp_path)
    options = {"tables": {"": TableOptions(max_rows=30)}}
    with swapped(options, shape=SHAPE) as job:
        size = tfra_compat.table(job.table).size()
        job.restore(prefix).train([0, 1000])
        assert job.session.run(size) == 301
        prefix, expected = save(job, tmp_path / "migrated"), job.read([0, 1000, *TRAINED])
    printed, converted = convert(prefix)
    assert f"dropped {len(UNTRAINED) - 1} of 300 rows" in printed
    log.clear()
    with swapped(options, shape=SHAPE) as job:
        size = tfra_compat.table(job.table).size()
        np.testing.assert_array_equal(job.restore(converted).read([0, 1000, *TRAINED]), expected)
        assert job.train([0, 1, 2]).session.run(size) == 30
    assert not [each for each in log.messages if "--drop-untouched" in each]


def test_a_table_without_buckets_keeps_its_keys(tmp_path, convert):
    arguments = {"shape": (300, 64), "parts": None, "hashed": True}
    prefix, _ = trained(tmp_path, **arguments)
    words = [*TRAINED, 1000, 1001]
    with swapped({"incremental_saves": True}, **arguments) as job:
        save(job.restore(prefix).train(words[-5:]), tmp_path / "migrated")
        prefix, expected = save(job.train(words[:3]), tmp_path / "migrated"), job.future(words)
    assert Checkpoint(prefix).base_ids
    converted = convert(prefix)[1]
    assert keys_in(converted, Level.OWN) == keys_in(prefix, Level.OWN)
    assert 30 < len(keys_in(converted, Level.BASE)) <= len(TRAINED)
    with swapped(**arguments) as job:
        assert_same_future(job.restore(converted).future(words), expected)


def two_tables():
    """One under Keras's Adam, which saves each partition's slots apart, and one under SGD."""
    tables = [make_table(name, (300, 256), parts=2) for name in ("table", "plain")]
    rows = [tf.nn.embedding_lookup(each, TRAINED) for each in tables]
    loss = loss_of(*rows)
    steps = [
        OPTIMIZERS["keras_adam"]().get_updates(loss, list(tables[0])),
        tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=list(tables[1])),
    ]
    return steps, [rows[0], tf.nn.embedding_lookup(tables[1], np.arange(300))], tf.train.Saver()


@pytest.mark.parametrize("migrated", [False, True])
def test_other_tables_stay_as_they_are(tmp_path, convert, migrated):
    def run(options, source, target):
        with fresh_graph(options), tf.Session() as session:
            steps, rows, saver = two_tables()
            if source:
                saver.restore(session, source)
            else:
                session.run(tf.global_variables_initializer())
            session.run(steps)
            prefix = saver.save(session, str(tmp_path / target / "model.ckpt"))
            return prefix, session.run(rows)

    prefix, _ = run(None, None, "static")
    if migrated:
        prefix, _ = run({"incremental_saves": True}, prefix, "migrated")
    printed, converted = convert(prefix)
    assert f"table: dropped {len(UNTRAINED)} of 300 rows" in printed
    assert "plain: left as it is, because its optimizer has no slots" in printed
    for actual, expected in zip(run({}, converted, "a")[1], run({}, prefix, "b")[1]):
        np.testing.assert_array_equal(actual, expected)


def test_a_row_whose_moments_faded_is_not_taken_for_untrained(tmp_path, convert):
    with stock(shape=SHAPE, optimizer=partial(tf.train.AdamOptimizer, 1e-3, 0.1, 0.1)) as job:
        prefix = save(job.initialize().train([0], *[[1]] * 50), tmp_path)
    for slot in ("table/Adam", "table/Adam_1"):
        assert not tf.train.load_variable(prefix, slot)[0].any()
    assert "have had the steps to go back to their initial value" in convert(prefix, code=1)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"optimizer": OPTIMIZERS["sgd"]}, "its optimizer has no slots"),
        ({"optimizer": partial(tf.train.MomentumOptimizer, 0.1, 1e-9), "steps": 2}, "slots decay"),
        ({"dtype": tf.float16, "optimizer": OPTIMIZERS["adam"]}, "slots of 16 bits"),
        (
            {"initializer": tf.constant_initializer(distinct_rows(*SHAPE)), "parts": None},
            "neither random nor constant",
        ),
    ],
)
def test_a_job_whose_slots_show_nothing_is_refused(tmp_path, convert, arguments, reason):
    assert reason in convert(trained(tmp_path, **arguments)[0], code=1)


def _without_slots(job, folder):
    return tf.train.Saver([job.table]).save(job.session, str(folder / "source/model.ckpt"))


def _without_graph(job, folder):
    os.remove((prefix := save(job, folder)) + ".meta")
    return prefix


def _with_a_damaged_graph(job, folder):
    with open((prefix := save(job, folder)) + ".meta", "wb") as file:
        file.write(b"\xff" * 100)
    return prefix


def _with_damaged_rows(job, folder):
    with open((prefix := save(job, folder)) + ".data-00000-of-00001", "r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    return prefix


def _warm_started(job, folder):
    tf.train.warm_start(save(job, folder / "yesterday"), "table")
    return save(job.initialize(), folder)


def _assigned(job, folder):
    job.session.run(tf.assign(job.table, tf.random_normal(SHAPE, stddev=0.5)))
    return save(job, folder)


def _loaded(job, folder):
    job.table.load(distinct_rows(*SHAPE) / 2, job.session)
    return save(job, folder)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (_without_slots, "the checkpoint does not have table/Adagrad"),
        (_without_graph, ".meta is missing"),
        (_with_a_damaged_graph, "cannot follow the graph"),
        (_with_damaged_rows, "hecksum"),
        (_warm_started, "warm-started or restored without its slots"),
        (_assigned, "writes it and leaves no trace in a slot"),
        (_loaded, "not spread as its initializer spreads them"),
    ],
)
def test_a_checkpoint_that_cannot_show_it_is_refused(tmp_path, convert, write, reason):
    with stock(shape=SHAPE, parts=None) as job:
        prefix = write(job.initialize().train(TRAINED), tmp_path)
    assert reason in convert(prefix, code=1)


@pytest.mark.parametrize("flags", [["dynamic"], ["static", "--drop-untouched"]])
def test_the_two_flags_go_together(tmp_path, capsys, flags):
    assert main(["convert", "model", str(tmp_path), "--to", *flags]) == 2
    assert "--drop-untouched" in capsys.readouterr().err


def test_a_canned_estimator_resumes(tmp_path, convert):
    def estimator(folder):
        ids = tf.feature_column.categorical_column_with_identity("id", 300)
        columns = [tf.feature_column.embedding_column(ids, 8)]
        return tf.estimator.DNNLinearCombinedRegressor(
            str(folder), [ids], dnn_feature_columns=columns, dnn_hidden_units=[16]
        )

    def batch():
        ids = np.array(TRAINED)[:, None]
        return tf.data.Dataset.from_tensors(({"id": ids}, ids / 100))

    class AllSwapped(tf.train.SessionRunHook):
        def end(self, session):
            assert [each.dynamic for each in tfra_compat.explain(session.graph)] == [True, True]

    model = estimator(tmp_path / "source").train(batch)
    expected = model.evaluate(batch)["loss"]
    printed, converted = convert(model.latest_checkpoint())
    assert printed.count(f"dropped {len(UNTRAINED)} of 300 rows") == 2
    with fresh_graph({}):
        resumed = estimator(os.path.dirname(converted))
        assert resumed.evaluate(batch, hooks=[AllSwapped()])["loss"] == pytest.approx(
            expected, rel=1e-6
        )
