"""A model whose rows are addressed by original value, and the forms that its ids can take."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from checkpoints.jobs import files_in
from harness import DIM, fresh_graph, loss_of, make_table, minimize
from harness.graphs import without_graph_rewrites

import tfra_compat
from tfra_compat.checkpoints import Checkpoint, Level, model_folder, summary

# More than 65,536 elements, so that initial rows come from the pool.
LARGE, SMALL = 17_011, 101
USERS = [f"user {number} é" for number in range(60)]
NUMBERS = [*range(3, 100, 2), 5000, 10**12 + 7]
fast = tf.strings.to_hash_bucket_fast


class Form(NamedTuple):
    """`ids` takes the values and the declared rows. `trained` is a trained value's source."""

    ids: Callable[[Any, int], Any]
    values: list[Any] = USERS
    trained: str = "own"
    options: dict[str, Any] = {}  # noqa: RUF012
    field: str = ""
    strategy: str = "mod"
    # Whose row a value reads that was trained only before the swap.
    migrated: str = "bucket"


def _beside_hours(values, rows):
    hours = tf.placeholder_with_default(tf.fill(tf.shape(values), np.int64(3)), [None], "hour")
    return tf.stack([hours, 24 + fast(values, rows - 24)], 1)[:, 1]


def _after_a_hash(values, rows):
    words = tf.placeholder_with_default(tf.fill(tf.shape(values), "w"), [None], "word")
    return tf.stack([fast(words, 2), 2 + values], 1)[:, 1]


def _through_a_dataset(values, rows):
    hashed = tf.data.Dataset.from_tensors(values).map(lambda each: fast(each, rows - 1) + 1)
    return tf.data.experimental.get_single_element(hashed)


def _moved_while_running(values, rows):
    return fast(values, 50) + tf.placeholder_with_default(np.int64(40), [])


FORMS = {
    "hash": Form(fast),
    "kept_hash": Form(fast, trained="bucket", options={"keep_buckets": True}, strategy="div"),
    "salted": Form(
        lambda values, rows: tf.strings.to_hash_bucket_strong(values, rows - 1, [3, 4]) + 1,
        strategy="div",
    ),
    "hashed_numbers": Form(lambda values, rows: fast(tf.as_string(values), rows), NUMBERS),
    "ids": Form(lambda values, rows: values, NUMBERS, migrated="own"),
    "moved_ids": Form(lambda values, rows: values + 1, NUMBERS, strategy="div", migrated="own"),
    "kept_modulo": Form(lambda values, rows: values % (rows - 1) + 1, NUMBERS, trained="bucket"),
    "modulo": Form(
        lambda values, rows: values % (rows - 1) + 1, NUMBERS, options={"keep_buckets": False}
    ),
    "second_field": Form(_beside_hours, field="24"),
    "plain_field": Form(_after_a_hash, NUMBERS[:40], field="values", migrated="own"),
    "dataset": Form(_through_a_dataset, trained="bucket"),
    "running_offset": Form(_moved_while_running, field="@40"),
}


class Model:
    def __init__(
        self, form, rows=LARGE, parts=3, optimizer=None, scope="", swaps=True, **arguments
    ):
        self.form, self._swaps = form, swaps
        dtype = tf.string if isinstance(form.values[0], str) else tf.int64
        self.values = tf.placeholder(dtype, [None], "values")
        self.table = make_table(shape=[rows, DIM], parts=parts, **arguments)
        self.rows = tf.nn.embedding_lookup(self.table, form.ids(self.values, rows), form.strategy)
        tf.get_variable(
            "note", initializer=tf.constant(["a string", "is copied too"]), trainable=False
        )
        self._global_step = tf.train.get_or_create_global_step()
        # Under a scope, as in the canned estimators, each partition of a slot has its own name.
        with tf.variable_scope(scope):
            self._step = minimize(
                loss_of(tf.cast(self.rows, tf.float32)), optimizer and optimizer()
            )
        self.saver = tf.train.Saver(sharded=True, save_relative_paths=True, max_to_keep=None)
        self._saves = 0

    @functools.cached_property
    def session(self):
        session = tf.Session(config=without_graph_rewrites())
        if self._swaps:
            assert [each.dynamic for each in tfra_compat.explain()] == [True]
        return session

    def start(self, folder=None):
        if folder:
            prefix = tf.train.latest_checkpoint(folder) if Path(folder).is_dir() else str(folder)
            self.saver.restore(self.session, prefix)
            self._saves = int(prefix.rpartition("-")[2])
        else:
            self.session.run(tf.global_variables_initializer())
        return self

    def train(self, values):
        self.session.run(self._step, {self.values: values})
        return self

    def read(self, values):
        return self.session.run(self.rows, {self.values: values})

    def save(self, folder):
        Path(folder).mkdir(exist_ok=True)
        self._saves += 1
        return self.saver.save(self.session, f"{folder}/model.ckpt", self._saves)


@contextlib.contextmanager
def running(form, options=(), **arguments):
    """On stock TensorFlow if `options` is None."""
    with fresh_graph(None if options is None else {**form.options, **dict(options)}):
        model = Model(form, swaps=options is not None, **arguments)
        try:
            yield model
        finally:
            if "session" in vars(model):
                model.session.close()


def in_range(form, values, rows=LARGE):
    """Those that stock TensorFlow accepts."""
    return [each for each in values if each < rows - 2] if form.migrated == "own" else values


def flags(form, *values):
    return ["--table=table", f"--field={form.field}", *(f"--id={each}" for each in values)]


def stored_rows(folder):
    """By checkpoint, variable and key, the bytes of each row that differs from an initial one."""
    found = {}
    for prefix in model_folder.checkpoints(str(folder)):
        checkpoint = Checkpoint(prefix)
        summary.summarize(checkpoint, lambda *_: None)
        for table in map(checkpoint.table, checkpoint.table_names):
            for shard in table.shards:
                for level in [Level.OWN] if shard.base_rows_are_initial else Level:
                    for keys, rows in shard.chunks(level):
                        place = os.path.basename(prefix), table.name, level
                        found.update(
                            ((*place, k), r.tobytes()) for k, r in zip(keys.tolist(), rows)
                        )
    return found


def holders(folder, *secrets):
    """The files that have any of these bytes, outside the kept checkpoints."""
    files = files_in(folder).items()
    return [
        name for name, data in files if "_kept/" not in name and any(x in data for x in secrets)
    ]


def rows_of_key(folder, key, rows):
    """All that any checkpoint stores for a key and its bucket, but for untrained slots."""
    found = {data for (*_, each), data in stored_rows(folder).items() if each in (key, key % rows)}
    return {data for data in found if len(set(np.frombuffer(data, np.float32))) > 1}
