"""How this folder's checkpoint was written, and the model that reads it.

Never write it again: it stands for the checkpoints that users have. A new format version gets a
folder of its own.
"""

import json
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat

OPTIONS = {"tables": {"sparse": tfra_compat.TableOptions(negative_ids=True)}}
IDS = [-(2**63), -1, 0, 1, 2, 3, 10, 22, 23, 999, 2**40, 2**63 - 1]
DECLARED_IDS = [key % 1000 for key in IDS]


class Model:
    """One table for each kind of content: pool, initial rows, legacy data, buckets and a base."""

    def __init__(self, shards):
        def table(name, shape, initializer, dtype=tf.float32):
            partitioner = tf.fixed_size_partitioner(shards)
            return tf.get_variable(name, shape, dtype, initializer, partitioner=partitioner)

        def pretrained(shape, dtype, partition_info):
            return np.random.default_rng(partition_info.var_offset).random(shape, np.float32)

        ids = self._ids = tf.placeholder(tf.int64, [None])
        random = tf.random_uniform_initializer(-1, 1)
        hashes = tf.strings.to_hash_bucket_fast(tf.as_string(ids), 5)
        self.adopted = table("adopted", [1000, 18], pretrained)
        self._rows = {
            "sparse": tf.nn.embedding_lookup(table("sparse", [33_000, 2], random, tf.float16), ids),
            "small": tf.nn.embedding_lookup(table("small", [23], random, tf.float64), ids % 23),
            "hashed": tf.nn.embedding_lookup(table("hashed", [5, 2, 2], pretrained), hashes),
            "adopted": tf.nn.embedding_lookup(self.adopted, ids % 1000, "div"),
        }
        loss = sum(tf.reduce_sum(tf.sin(tf.cast(x, tf.float32))) for x in self._rows.values())
        self._step = tf.train.AdagradOptimizer(0.5).minimize(loss)

    def read(self, session):
        rows = session.run(self._rows, {self._ids: IDS})
        return {name: each.tolist() for name, each in rows.items()}

    def train(self, session, ids):
        session.run(self._step, {self._ids: ids})


def main():
    folder = Path(__file__).parent
    assert not (folder / "expected.json").exists(), __doc__
    tfra_compat.install(incremental_saves=True, **OPTIONS)
    with tf.Graph().as_default(), tf.Session() as session:
        model = Model(shards=2)
        remove = tfra_compat.table(model.adopted).remove([10])
        saver = tf.train.Saver(max_to_keep=1, save_relative_paths=True)
        session.run(tf.global_variables_initializer())
        for step, ids in enumerate([IDS[::2], IDS[:4]]):
            model.train(session, ids)
            if step > 0:
                session.run(remove)
            saver.save(session, str(folder / "model.ckpt"), step, write_meta_graph=False)
        expected = {"rows": model.read(session)}
        model.train(session, IDS)
        expected["rows_after_step"] = model.read(session)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
