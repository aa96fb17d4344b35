"""TFRA's API and the knowledge bank, on object stores."""

import numpy as np
import tensorflow.compat.v1 as tf
from numpy.testing import assert_array_equal
from stores.object_store import names_in

from tfra_compat import dynamic_embedding as de
from tfra_compat import knowledge_bank as kb

# All even, so that the second of two shards is empty.
KEYS = np.arange(100, dtype=np.int64) * 2
ROWS = np.arange(300, dtype=np.float32).reshape(100, 3)


def make_table():
    return de.Variable(dim=3, devices=["/CPU:0"] * 2, name="table")


def test_raw_files_are_opened_once_for_a_load(stores, folder):
    table = make_table()
    save = table.save_to_file_system(folder + "/")
    load = table.load_from_file_system(folder + "/", load_entire_dir=True, buffer_size=7)
    with tf.Session() as session:
        for rows in (ROWS, -ROWS):
            for op in (table.upsert(KEYS, rows), save, table.clear()):
                session.run(op)
            with stores.watching() as traffic:
                session.run(load)
            assert_array_equal(session.run(table.lookup(KEYS)), rows)
            assert len(traffic.of("open")) == len(traffic.of("close")) == 2
    stems = [f"table_mht_{i}of2_rank0_size1" for i in (1, 2)]
    assert names_in(folder) == [f"{stem}-{part}" for stem in stems for part in ("keys", "values")]


def test_a_saver_saves_a_table_over_its_checkpoint(folder):
    table, _ = make_table(), tf.Variable(1.0)
    saver = tf.train.Saver(sharded=True)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for rows in (ROWS, -ROWS, 2 * ROWS):
            session.run(table.upsert(KEYS, rows))
            saver.save(session, f"{folder}/model", write_meta_graph=False)
            session.run(table.clear())
            saver.restore(session, tf.train.latest_checkpoint(folder))
            assert_array_equal(session.run(table.lookup(KEYS)), rows)
    assert not [name for name in names_in(folder) if "temp" in name or "part" in name]


def test_a_bank_is_saved_in_its_folder_and_restored(folder):
    name, config = "bank_" + folder[-8:], kb.Config(dim=3)
    keys = ["a", "b"]
    found = kb.dynamic_embedding_lookup(keys, config, name)
    updates = [kb.dynamic_embedding_update(keys, x, config, name) for x in (ROWS[:2], ROWS[2:4])]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(updates[0])
        (path,) = session.run(kb.save_knowledge_bank(folder + "/", "", -1, False, [name]))
        session.run(updates[1])
        session.run(kb.restore_knowledge_bank(config, name, path))
        assert_array_equal(session.run(found), ROWS[:2])
    assert path.decode() == f"{folder}/{name}/rows"
