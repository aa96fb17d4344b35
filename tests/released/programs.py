"""The programs whose checkpoints and graphs are in data/, one for each stored feature.

`python programs.py NAME` wrote data/NAME with the first release. Never write one again: it stands
for what users have. A new stored feature gets a new program.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from tfra_compat import dynamic_embedding as de

DATA = Path(__file__).with_name("data")


def embedding(rows, shards, initializer=None, width=3):
    return tf.get_variable(
        "table",
        [rows, width],
        initializer=initializer or tf.random_uniform_initializer(-1, 1),
        partitioner=tf.fixed_size_partitioner(shards),
    )


def train(rows, optimizer):
    loss = tf.reduce_sum(tf.sin(rows * tf.range(1.0, int(rows.shape[-1]) + 1)))
    step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    tf.group(step, name="step")
    tf.identity(rows[:, :3], name="rows")


def hashes(ids, shards):
    buckets = tf.strings.to_hash_bucket_fast(tf.as_string(ids), 5)
    train(tf.nn.embedding_lookup(embedding(5, shards), buckets), tf.train.AdagradOptimizer(0.5))


def fields(ids, shards):
    """The first release kept the buckets of this table. Its ids do not collide."""
    user = tf.strings.to_hash_bucket_fast(tf.as_string(ids), 40) + 1
    rows = tf.nn.embedding_lookup(embedding(44, shards), tf.concat([user, 41 + ids % 3], 0))
    train(rows, tf.train.AdagradOptimizer(0.5))


def plain_ids(ids, shards):
    train(tf.nn.embedding_lookup(embedding(8, shards), ids), tf.train.AdagradOptimizer(0.5))


def adam(ids, shards):
    table = embedding(10**6, shards, tf.constant_initializer(0.25))
    train(tf.nn.embedding_lookup(table, ids), tf.train.AdamOptimizer(0.1))


def bounded(ids, shards):
    table = embedding(10**6, shards, tf.constant_initializer(0.25))
    train(tf.nn.embedding_lookup(table, ids), tf.train.MomentumOptimizer(0.1, 0.5))


def wide_rows(ids, shards):
    table = embedding(10**6, shards, tf.constant_initializer(0.25), width=64)
    train(tf.nn.embedding_lookup(table, ids), tf.train.GradientDescentOptimizer(0.1))


def string_keys(ids, shards):
    table = de.get_variable(
        "table", tf.string, dim=3, devices=["/cpu:0"] * shards, initializer=0.25
    )
    rows = de.embedding_lookup(table, tf.as_string(ids), name="lookup")
    train(tf.reshape(rows, [-1, 3]), de.DynamicEmbeddingOptimizer(tf.train.AdamOptimizer(0.1)))


def table_calls(ids, shards):
    """Its training step makes every call of `tfra_compat.table`."""
    table = embedding(10**6, shards, tf.constant_initializer(0.25))
    rows, view = tf.nn.embedding_lookup(table, ids), tfra_compat.table(table)
    keys, values = view.export()
    figures = [view.size(), view.stats()["rows"], tf.reduce_sum(keys)]
    summary = tf.cast(tf.stack(figures), tf.float32) + tf.reduce_sum(values)
    with tf.control_dependencies([summary]):
        cleared = view.clear()
    with tf.control_dependencies([cleared]):
        written = view.upsert(ids, summary * tf.cast(ids[:, None], tf.float32))
    with tf.control_dependencies([written]):
        tf.group(view.remove(ids[:1]), name="step")
    tf.identity(rows, name="rows")


class Program(NamedTuple):
    model: object
    saved_after: list  # Batches of ids, with a save after each.
    next_batches: list
    on_stock: tuple = ()  # Batches trained before the swap.
    options: dict = {}  # noqa: RUF012
    shards: int = 2

    def build(self, shards):
        self.model(tf.placeholder(tf.int64, [None], name="ids"), shards)
        return tf.train.Saver(max_to_keep=1, save_relative_paths=True)

    def rows_while_resuming(self, session):
        """What every id that it ever trains reads now, and after each further step."""
        ids = sorted({each for batch in self.saved_after + self.next_batches for each in batch})
        seen = [session.run("rows:0", {"ids:0": ids})]
        for batch in self.next_batches:
            session.run("step", {"ids:0": batch})
            seen.append(session.run("rows:0", {"ids:0": ids}))
        return np.stack(seen)


POLICY = tfra_compat.TableOptions(admit_after=2, expire_after_steps=5, max_rows=3, evict="lfu")
PROGRAMS = {
    "hashes_over_buckets": Program(
        hashes, [[0, 1, 2, 3], [2, 3, 4, 5, 6]], [[0, 6, 7, 8, 9]], on_stock=(range(20),)
    ),
    "fields_in_buckets": Program(fields, [[0, 1, 2], [2, 3]], [[0, 3, 4], [4]], on_stock=([1, 4],)),
    "ids_beyond_rows": Program(
        plain_ids, [[1, 8, 13], [2, 8, 10**12]], [[0, 1, 5, 13, 10**12]], on_stock=(range(8),)
    ),
    "adam": Program(adam, [[1, 2], [2, 3], [999_999]], [[4], [1, 4]]),
    # 5 is waiting for admission at the save, 3 has the lowest count, and 1 is the first to expire.
    "policy": Program(
        bounded,
        [[1, 2], [1, 2], [1, 2, 3], [1, 2], [2, 3, 5]],
        [[5], [5, 6], [2, 5], [2, 6], [2], [2]],
        options={"tables": {"table": POLICY}},
        shards=1,
    ),
    "incremental": Program(
        wide_rows,
        [list(range(260)), [3, 300]],
        [[3, 4, 301]],
        options={"incremental_saves": True},
        shards=1,
    ),
    "string_keys": Program(string_keys, [[1, 22], [22, -333]], [[1, 4444]]),
    "table_calls": Program(table_calls, [[1, 2, 3], [4, 5, 6]], [[7, 5, 8]]),
}


def write(name):
    program, folder = PROGRAMS[name], DATA / name
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        if program.on_stock:
            with tf.Graph().as_default(), tf.Session() as session:
                saver = program.build(program.shards)
                session.run(tf.global_variables_initializer())
                for batch in program.on_stock:
                    session.run("step", {"ids:0": list(batch)})
                static = saver.save(session, f"{scratch}/static")
        tfra_compat.install(**program.options)
        with tf.Graph().as_default(), tf.Session() as session:
            saver = program.build(program.shards)
            session.run(tf.global_variables_initializer())
            if program.on_stock:
                saver.restore(session, static)
            for step, batch in enumerate(program.saved_after):
                session.run("step", {"ids:0": batch})
                has_graph = name in ("hashes_over_buckets", "table_calls")
                saver.save(session, str(folder / "model.ckpt"), step, write_meta_graph=has_graph)
            rows = program.rows_while_resuming(session)
    np.save(folder / "expected.npy", rows)


if __name__ == "__main__":
    write(sys.argv[1])
