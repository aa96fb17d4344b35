"""Writes the checkpoints in this folder. Run it with TFRA 0.7.2, which `make bench` installs:

    .venv-tfra/bin/python tests/checkpoints/data/tfra/make_fixtures.py

Each case has an expected.json with the rows of `ids`, and with those after one more step on them.
The second match only if the slots were restored too.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.training import saver as patched_saver
from tensorflow_recommenders_addons import dynamic_embedding as de

HERE = Path(__file__).parent
IDS = [0, 1, 5, 12, 22, 23, 1000, 2**40 + 3, 2**63 - 1]


def write(case, optimizer, storage, key_dtype=tf.int64):
    folder = HERE / case
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    keys = [key for key in IDS if key <= key_dtype.max]
    saver = de.FileSystemSaver(proc_size=1, proc_rank=0) if storage == "beside" else None
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(1)
        with tf.variable_scope("model"):
            table = de.get_variable(
                "items",
                key_dtype,
                dim=3,
                devices=["/cpu:0"] * 2,
                initializer=tf.random_normal_initializer(),
                kv_creator=de.CuckooHashTableCreator(saver=saver),
            )
        ids = tf.placeholder(key_dtype, [None])
        rows = de.embedding_lookup(table, ids, name="lookup")
        optimizer = de.DynamicEmbeddingOptimizer(optimizer)
        step = optimizer.minimize(tf.reduce_sum(tf.sin(rows)))
        session.run(tf.global_variables_initializer())
        for count in (len(keys), 3, 5):
            session.run(step, {ids: np.random.default_rng(count).permutation(keys)[:count]})

        if storage == "files":
            for each in (table, *table.get_slot_variables(optimizer)):
                session.run(each.save_to_file_system(str(folder), proc_size=1, proc_rank=0))
        else:
            saver = patched_saver.Saver(save_relative_paths=True)
            saver.save(session, str(folder / "model.ckpt"), 3, write_meta_graph=False)
        expected = {"ids": keys, "rows": session.run(rows, {ids: keys}).tolist()}
        session.run(step, {ids: keys})
        expected["rows_after_step"] = session.run(rows, {ids: keys}).tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    tf.disable_eager_execution()
    write("tensors_adam", tf.train.AdamOptimizer(0.1), "tensors")
    write(
        "tensors_rmsprop_int32", tf.train.RMSPropOptimizer(0.1, momentum=0.5), "tensors", tf.int32
    )
    write("beside_ftrl", tf.train.FtrlOptimizer(0.1), "beside")
    write("files_adagrad", tf.train.AdagradOptimizer(0.1), "files")
