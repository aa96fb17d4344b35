"""One small model, run on stock TensorFlow or swapped, for tests that pass checkpoints around."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    ROWS,
    assert_decisions,
    assert_ran_on_tables,
    fresh_graph,
    loss_of,
    make_table,
    tracing,
)
from harness.graphs import without_graph_rewrites

from tfra_compat.checkpoints import Checkpoint, Level

DATA = Path(__file__).with_name("data")
DECLARED = list(range(ROWS))
BEYOND = [ROWS, 1000, 2**40 + 3, 2**63 - 1]
# Under `hashed=True`, these collide in every bucket.
WORDS = list(range(5 * ROWS))


class Job:
    """A table, a dense scale and an optimizer. Add ops before the first call that runs any."""

    def __init__(
        self,
        options,
        *,
        name="table",
        shape=(ROWS, DIM),
        strategy="mod",
        hashed=False,
        optimizer=None,
        cluster=None,
        **table_arguments,
    ):
        self._options, self._name, self._hashed, self._cluster = options, name, hashed, cluster
        with tf.device(cluster and cluster.device_setter()):
            self.table = make_table(name, shape, **table_arguments)
            self.ids = ids = tf.placeholder(tf.int64, [None], "ids")
            if hashed:
                ids = tf.strings.to_hash_bucket_fast(tf.as_string(ids), shape[0])
            self.rows = tf.nn.embedding_lookup(self.table, ids, strategy)
            self.scale = tf.get_variable("scale", [], initializer=tf.ones_initializer())
            self.outputs = tf.multiply(tf.cast(self.rows, tf.float32), self.scale, "outputs")
            optimizer = optimizer() if optimizer else tf.train.AdagradOptimizer(0.1)
            self.global_step = tf.train.get_or_create_global_step()
            self.step = optimizer.minimize(loss_of(self.outputs), self.global_step, name="step")

    @functools.cached_property
    def session(self):
        if self._options is not None:
            assert_decisions(**self._decisions())
        config = without_graph_rewrites() if self._options is None else None
        return tf.Session(self._cluster.target if self._cluster else "", config=config)

    @functools.cached_property
    def saver(self):
        return tf.train.Saver(sharded=True, save_relative_paths=True)

    def initialize(self):
        self.session.run(tf.global_variables_initializer())
        return self

    def train(self, *batches):
        for ids in batches:
            self.session.run(self.step, {self.ids: ids})
        return self

    def read(self, ids):
        trace = tracing()
        rows = self.session.run(self.rows, {self.ids: ids}, **trace)
        swapped = self._options is not None and "exclude" not in self._options
        assert_ran_on_tables(trace["run_metadata"], [self._name] if swapped else [])
        return rows

    def future(self, ids):
        """Predictions now and after a step, which match only if the slots do. Takes that step."""
        predict = functools.partial(self.session.run, self.outputs, {self.ids: ids})
        rows, now = self.read(ids), predict()
        self.train(ids[::2])
        return {"rows": rows, "now": now, "next": predict()}

    def save(self, folder, saver=None):
        tf.io.gfile.makedirs(str(folder))
        # Only the graph says how a static checkpoint is laid out.
        return (saver or self.saver).save(
            self.session,
            f"{folder}/model.ckpt",
            self.global_step,
            write_meta_graph=self._options is None,
        )

    def restore(self, prefix):
        self.saver.restore(self.session, str(prefix))
        return self

    def _decisions(self):
        if "exclude" in self._options:
            return {"static": {self._name: "exclude"}}
        wide = self._hashed and not self._options.get("keep_buckets")
        return {"collision_free" if wide else "dynamic": [self._name]}


@contextlib.contextmanager
def running(options, ref_variables=False, control_flow_v2=True, **arguments):
    """A Job on stock TensorFlow if `options` is None, and otherwise under `install(**options)`."""
    with fresh_graph(options, ref_variables, control_flow_v2):
        job = Job(options, **arguments)
        yield job
        if "session" in vars(job):
            job.session.close()


stock = functools.partial(running, None)


def swapped(options=None, **arguments):
    return running(options or {}, **arguments)


def trained_checkpoint(folder, job, ids):
    """Trains some of `ids` in the context `job`. Returns the prefix, and the job's future."""
    with job as job:
        prefix = job.initialize().train(ids[1::2], ids[::3], ids[-2:]).save(folder)
        return prefix, job.future(ids)


def assert_same_future(actual, expected, exact=True):
    """Restoring copies bits. Only across stock and swapped may the next step round otherwise."""
    np.testing.assert_array_equal(actual["rows"], expected["rows"])
    np.testing.assert_array_equal(actual["now"], expected["now"])
    assert not np.array_equal(expected["next"], expected["now"])
    np.testing.assert_allclose(actual["next"], expected["next"], rtol=0, atol=0 if exact else 2e-6)


def buckets_of(words):
    with tf.Graph().as_default(), tf.Session() as session:
        return session.run(tf.strings.to_hash_bucket_fast(tf.as_string(words), ROWS))


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def tensors_in(prefix):
    """As they are stored. Call it on stock TensorFlow."""
    reader = tf.train.NewCheckpointReader(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def forms_in(prefix, name="table"):
    return ["stock" if each.is_stock else "keyed" for each in Checkpoint(prefix).table(name).shards]


def keyed_tensors(prefix):
    """The same checkpoint with every table in keyed form, as the format's page has it."""
    checkpoint, reader = Checkpoint(prefix), tf.train.NewCheckpointReader(prefix)
    tensors = {name: reader.get_tensor(name) for name in checkpoint.static_names}
    for table in map(checkpoint.table, checkpoint.table_names):
        geometry = table.geometry
        for shard in table.shards:
            header = [1, table.shape[0], geometry.shards, shard.number, geometry.strategy == "div"]
            header += [table.wide, shard.base_rows_are_initial, False]
            parts = {"keys_from": np.frombuffer(table.keys_from.encode(), np.uint8)}
            for level in Level:
                chunks = list(shard.chunks(level))
                header += [shard.rows[level], len(chunks)]
                for number, (keys, rows) in enumerate(chunks):
                    parts[f"{level.value}/{number:05}/values"] = rows
                    if table.keys_from == table.name:
                        parts[f"{level.value}/{number:05}/keys"] = keys
            parts |= {"header": np.int64([*header, *table.row_shape]), "pool": shard.pool()}
            stem = f"{table.name}/.TFRA_COMPAT/{shard.number:05}/"
            tensors |= {stem + name: value for name, value in parts.items()}
    return tensors


def in_form(form, prefix):
    """A small table with only declared ids is saved in stock form, and may be wanted in keyed."""
    assert set(forms_in(prefix)) == {"stock"}
    if form == "keyed":
        tensors = keyed_tensors(prefix)
        for path in tf.io.gfile.glob(prefix + ".data-*"):
            tf.io.gfile.remove(path)
        assert set(forms_in(write_tensors(prefix, tensors))) == {"keyed"}
    return prefix


def write_tensors(prefix, tensors):
    """Makes a checkpoint with valid checksums out of any tensors."""
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(
            tf.raw_ops.SaveV2(
                prefix=str(prefix),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.constant(value) for value in tensors.values()],
            )
        )
    return str(prefix)
