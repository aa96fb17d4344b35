"""Savers, warm starts, raw files and restriction."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from dynamic_embedding.ported import programs
from harness import assert_close

from tfra_compat import dynamic_embedding as de
from tfra_compat import embedding_variable as ev

v1 = tf.compat.v1
KEYS, ROWS, DIM = programs.KEYS, programs.ROWS, programs.DIM


def train(model_dir, ids, hooks=(), name="table"):
    """One step that adds 1 to the rows of `ids`. Returns the table afterwards."""
    with tf.Graph().as_default():
        step, table = v1.train.create_global_step(), de.get_variable(name)
        loss = -tf.reduce_sum(de.embedding_lookup(table, ids))
        optimizer = de.DynamicEmbeddingOptimizer(v1.train.GradientDescentOptimizer(1))
        train_op, export = optimizer.minimize(loss, step), table.export()
        with v1.train.MonitoredTrainingSession(checkpoint_dir=model_dir, hooks=hooks) as session:
            session.run(train_op)
            keys, rows = session.run(export)
    return dict(zip(keys.tolist(), rows[:, 0].tolist()))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("source"))
    train(folder, list(range(100)))
    return folder


def test_the_hook_loads_once_and_never_resets_trained_rows(source, tmp_path):
    hooks, old = [de.WarmStartHook(source, ".*")], dict.fromkeys(range(100), 1)
    assert train(str(tmp_path), [100, 101], hooks) == {**old, 100: 1, 101: 1}
    assert train(str(tmp_path), [0], hooks) == {**old, 0: 2, 100: 1, 101: 1}
    assert train(str(tmp_path), [0], hooks)[0] == 3


def test_the_hook_loads_before_workers_may_start(source, session):
    step, table = v1.train.create_global_step(), de.get_variable("renamed")
    de.WarmStartHook(source, ["ren"], {"renamed": "table"}).begin()
    session.run(step.initializer)
    assert session.run(table.size()) == 100


def test_warm_start_replaces_the_rows(source, session):
    table = de.get_variable("table", devices=["/CPU:0"] * 3)
    session.run(table.upsert([5, -5], [[7], [7]]))
    session.run(de.warm_start(source))
    assert session.run([table.size(), table.lookup(5)]) == [100, 1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["other"], ValueError, r"'other' matches no table of \['new'\]"),
        ([["new", "other"]], ValueError, "'other' matches no table"),
        ([[]], ValueError, "is empty"),
        ([[3]], TypeError, "takes regexes and tables"),
        ([".*", {"nwe": "table"}], ValueError, "no selected table is named.*nwe"),
        ([".*"], tf.errors.NotFoundError, "new"),
    ],
)
def test_warm_start_never_loads_nothing(source, session, arguments, error, message):
    de.get_variable("new")
    with pytest.raises(error, match=message):
        session.run(de.warm_start(source, *arguments))


def test_a_saver_takes_a_table_and_refuses_what_stands_for_it(session, tmp_path):
    table = de.get_variable("table", dim=DIM, restrict_policy=de.FrequencyRestrictPolicy)
    status = table.restrict_policy.status
    de.embedding_lookup(table, KEYS)
    saver = v1.train.Saver([table])
    session.run([table.upsert(KEYS, ROWS), table.restrict_policy.apply_update(KEYS)])
    path = saver.save(session, str(tmp_path / "model"))
    session.run([table.clear(), status.clear()])
    saver.restore(session, path)
    assert_close(session.run(table.lookup(KEYS)), ROWS)
    assert session.run(status.size()) == len(KEYS)
    with pytest.raises(TypeError, match="save_the_table_not_its_wrapper"):
        v1.train.Saver(v1.trainable_variables())


@pytest.mark.parametrize("listed", [lambda: None, v1.global_variables], ids=["default", "listed"])
def test_an_embedding_variable_is_saved_as_a_global_variable(tmp_path, listed):
    for expected in (1, 1 + 1 + 0.5):
        with tf.Graph().as_default():
            variable = ev.get_variable(
                "table", 1, initializer=0.0, partitioner=v1.fixed_size_partitioner(2)
            )
            rows = tf.nn.embedding_lookup(variable, [-3])
            optimizer = de.DynamicEmbeddingOptimizer(v1.train.MomentumOptimizer(1, 0.5))
            step = optimizer.minimize(-tf.reduce_sum(rows), v1.train.create_global_step())
            with v1.train.MonitoredTrainingSession(
                checkpoint_dir=str(tmp_path),
                scaffold=v1.train.Scaffold(saver=v1.train.Saver(listed())),
            ) as session:
                session.run(step)
                assert session.run(rows) == expected


def test_resumes_from_the_raw_files_beside_tfras_checkpoint(session):
    folder = Path(__file__).parents[1] / "checkpoints/data/tfra/beside_ftrl"
    expected = json.loads((folder / "expected.json").read_text())
    creator = de.CuckooHashTableCreator(saver=de.FileSystemSaver(proc_size=1, proc_rank=0))
    rows = de.embedding_lookup(
        de.get_variable("model/items", dim=3, kv_creator=creator), expected["ids"]
    )
    optimizer = de.DynamicEmbeddingOptimizer(v1.train.FtrlOptimizer(0.1))
    step = optimizer.minimize(tf.reduce_sum(tf.sin(rows)))
    v1.train.Saver().restore(session, str(folder / "model.ckpt-3"))
    session.run(step)
    assert_close(session.run(rows), np.float32(expected["rows_after_step"]))


def test_an_imported_graph_trains_without_its_code(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        rows = de.embedding_lookup(de.get_variable("table"), [3, 3])
        optimizer = de.DynamicEmbeddingOptimizer(v1.train.MomentumOptimizer(1, 0.5))
        train_op = optimizer.minimize(-tf.reduce_sum(rows))
        session.run(train_op)
        path = v1.train.Saver().save(session, str(tmp_path / "model"))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(path + ".meta").restore(session, path)
        session.run(train_op.name)
        assert session.run(rows.name).tolist() == [[2 + 3]] * 2


def test_an_estimator_exports_its_tables(tmp_path):
    model = programs.estimator(tmp_path, **programs.ESTIMATORS["strings"])
    expected = programs.train_and_predict(tmp_path, "strings", range(2))["outputs"]

    def receiver():
        ids = v1.placeholder(tf.int64, [None])
        return tf.estimator.export.TensorServingInputReceiver(ids, {"ids": ids})

    loaded = tf.saved_model.load(model.export_saved_model(str(tmp_path / "export"), receiver))
    served = loaded.signatures["serving_default"](ids=tf.constant(KEYS))
    assert_close(served["outputs"].numpy(), expected)


def filled(shards=2, name="table", **arguments):
    table = de.Variable(dim=DIM, devices=["/CPU:0"] * shards, name=name, **arguments)
    table.upsert(KEYS, ROWS)
    return table


def test_raw_files_of_all_ranks_load_into_any_shards(tmp_path):
    folder = tmp_path / "odd [name]*"
    for rank in range(2):
        part = filled()
        part.remove(KEYS[rank::2])
        part.save_to_file_system(folder, proc_size=2, proc_rank=rank)
    filled(name="table_mht_other").save_to_file_system(folder)
    table = de.Variable(dim=DIM, devices=["/CPU:0"] * 3, name="table")
    table.upsert([99], [[1, 2, 3]])
    table.load_from_file_system(folder, load_entire_dir=True, buffer_size=2)
    assert_close(table.lookup(KEYS).numpy(), ROWS)
    assert table.size() == len(KEYS) + 1

    (folder / "table_mht_2of2_rank1_size2-keys").unlink()
    with pytest.raises(tf.errors.DataLossError, match="3 parts of 4"):
        table.load_from_file_system(folder, load_entire_dir=True)
    filled().save_to_file_system(folder)
    with pytest.raises(tf.errors.DataLossError, match="not all from the same save"):
        table.load_from_file_system(folder, load_entire_dir=True)


def test_raw_files_are_replaced_or_appended_to(tmp_path, session, monkeypatch):
    monkeypatch.setenv("TFRA_SAVED_KV", str(tmp_path))
    table, names = de.get_variable("table", dim=DIM, devices=["/CPU:0"] * 2), ["left", "right"]
    for rows, append in [(ROWS + 2, False), (ROWS + 1, False), (ROWS, True)]:
        session.run(table.upsert(KEYS, rows))
        session.run(
            table.save_to_file_system("unused", file_name_list=names, append_to_file=append)
        )
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 2 * (
        KEYS.nbytes + ROWS.nbytes
    )
    session.run(table.clear())
    session.run(table.load_from_file_system("unused", file_name_list=names, buffer_size=1))
    assert_close(session.run(table.lookup(KEYS)), ROWS)


def test_slots_move_through_raw_files(tmp_path):
    def trained():
        tf.keras.backend.clear_session()
        layer = de.keras.layers.Embedding(DIM, initializer="ones")
        optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.Adam(0.1))
        optimizer.minimize(lambda: tf.reduce_sum(layer(KEYS) * ROWS), layer.trainable_variables)
        return [layer.params, *layer.params.get_slot_variables(optimizer)]

    saved, loaded = trained(), trained()
    assert [each.name.partition("/")[2] for each in saved] == ["", "Adam/m", "Adam/v"]
    loaded[0].clear()
    for source, target in zip(saved, loaded):
        source.save_to_file_system(tmp_path)
        target.load_from_file_system(tmp_path)
    assert_close(loaded[1].lookup(KEYS).numpy(), ROWS * np.float32(0.1))
    for source, target in zip(saved, loaded):
        np.testing.assert_array_equal(target.lookup(KEYS), source.lookup(KEYS))
    with pytest.raises(TypeError, match="is a slot"):
        loaded[1].remove(KEYS)


def test_damaged_raw_files_load_nothing(tmp_path):
    table = de.Variable(dim=DIM, devices=["/CPU:0"] * 2, name="table")
    for entire in (False, True):
        with pytest.raises(tf.errors.NotFoundError, match="table_mht_"):
            table.load_from_file_system(tmp_path, load_entire_dir=entire)
    filled().save_to_file_system(tmp_path)
    last = tmp_path / "table_mht_2of2_rank0_size1-values"
    last.write_bytes(last.read_bytes()[:-4])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not int64 keys with rows of 3"):
        table.load_from_file_system(tmp_path)
    assert table.size() == 0


@pytest.mark.parametrize("in_function", [False, True])
def test_restriction_keeps_the_newest_rows_over_all_shards(in_function):
    layer = de.keras.layers.Embedding(
        DIM, devices=["/CPU:0"] * 3, restrict_policy=de.TimestampRestrictPolicy
    )
    table, status = layer.params, layer.params.restrict_policy.status
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.Adagrad())
    before = int(tf.timestamp())
    optimizer.minimize(lambda: tf.reduce_sum(layer(KEYS)), layer.trainable_variables)
    stamps = status.lookup(KEYS).numpy()
    assert before <= stamps.min() <= stamps.max() <= tf.timestamp()
    status.upsert(KEYS, stamps - np.arange(len(KEYS), dtype=np.int32)[:, None])
    table.remove(KEYS[:1])
    (tf.function if in_function else lambda restrict: restrict)(lambda: table.restrict(4))()
    for each in (table, status, *table.get_slot_variables(optimizer)):
        assert sorted(each.export()[0].numpy()) == sorted(KEYS[1:5])


def test_the_savers_for_horovod_work_without_it(tmp_path):
    def new_model(name):
        model = tf.keras.Sequential([de.keras.layers.SquashedEmbedding(1, name=name)])
        model.compile(de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.SGD(0.5)), "mse")
        return model

    model, callback = new_model("saved"), de.keras.callbacks.ModelCheckpoint
    saving = callback(f"{tmp_path}/weights", save_weights_only=True)
    model.fit(np.array([[5]]), np.float32([3]), verbose=0, callbacks=[saving])
    for path in (f"{tmp_path}/weights", de.train.Checkpoint(model).save(tmp_path / "objects")):
        restored = new_model(f"restored_{len(path)}")
        de.train.Checkpoint(restored).restore(path).expect_partial()
        assert float(restored.layers[0].params.lookup(5)[0]) == pytest.approx(3)
