"""Seeded programs that read and write one table many times in a run, in an order that edges fix.

Each statement waits for the last write, and a write also for the reads since. So stock TensorFlow
has one right answer, and a dropped edge or a late read shows as another number.

    PYTHONPATH=tests python -m harness.programs COUNT [FIRST_SEED]

compares that many programs, and prints how they ended.
"""

import collections
import contextlib
import functools
import gc
import itertools
import logging
import random
import sys
import time
import traceback

import numpy as np
import tensorflow.compat.v1 as tf

import tfra_compat
from harness import checks, id_forms
from harness.graphs import fresh_graph, without_graph_rewrites
from harness.models import distinct_rows, table_of
from harness.optimizers import OPTIMIZERS, TRAIN_OPTIMIZERS

_ROWS, _DIM, _BATCH, _RUNS = 7, 2, 4, 3
# To lowering, this is another task than that of ops with no device.
_SERVER = "/job:localhost/replica:0/task:0"
_PLAIN_HASH = id_forms.Form(id_forms.spare_rows, other_rows=0)


@functools.cache
def _words(bucket, count):
    """One for each bucket. With no collisions, a table computes the same without its buckets."""
    words = np.arange(100).astype(str)
    with fresh_graph(), tf.Session() as session:
        buckets = session.run(bucket(words, count)).tolist()
    return words[[buckets.index(each % count) for each in range(_ROWS)]]


class Program:
    """The constructor draws the settings, and `build` the statements."""

    def __init__(self, seed):
        self.seed = seed
        rng = random.Random(seed)
        self.ref_variables = rng.random() < 0.5
        self.control_flow_v2 = rng.random() < (0.25 if self.ref_variables else 0.6)
        self.parts = rng.choice([None, None, None, 2, 2, 3])
        self.strategy = rng.choice(["mod", "div"])
        self.hashed = rng.random() < 0.5
        self.optimizer = rng.choice(sorted(TRAIN_OPTIMIZERS if self.ref_variables else OPTIMIZERS))
        self.options = {"keep_buckets": rng.choice([True, None, None]), "fuse": rng.random() < 0.8}
        self.grappler = rng.random() < 0.5
        self.device = rng.choice(["", "", _SERVER])
        self.form, self.bucket = _PLAIN_HASH, id_forms.string_hash
        if rng.random() < 0.6:
            self.form = id_forms.FORMS[rng.choice(sorted(id_forms.FORMS))]
            if self.options["keep_buckets"] is None and rng.random() < 0.3:
                self.options["keep_buckets"], self.bucket = False, id_forms.modulo
        self.buckets = (_ROWS - self.form.other_rows) // self.form.hashes
        self.words = _words(self.bucket, self.buckets)

    def build(self):
        return _Builder(self)


class _Builder:
    def __init__(self, program):
        self._program, self._rng = program, random.Random(f"statements {program.seed}")
        with tf.device(program.device):
            self.table = table_of(distinct_rows(_ROWS, _DIM), parts=program.parts)
        self._parts = list(self.table) if program.parts else [self.table]
        self._counter = tf.get_variable("counter", initializer=0)
        self._optimizer = functools.cache(OPTIMIZERS[program.optimizer])
        self.flag, self.passes = (tf.placeholder(tf.bool, []) for _ in range(2))
        self.inputs, self.statements = [], []
        self._last_write, self._reads, self._outputs = [], [], []
        # What was computed from the table at one point, to be used at a later one.
        self._copies, self._products = [], []

        names = self._rng.choices(list(_STATEMENTS), list(_STATEMENTS.values()), k=4)
        for name in names[: self._rng.randint(2, 4)]:
            self.statements.append(name)
            getattr(self, name)()
        # What is not fetched runs only if something waits for it.
        self.fetches = [each for each in self._outputs if self._rng.random() < 0.5]
        with self._reading(self._input()) as ids:
            self.fetches.append(self._rows(ids))
        self.all = tf.placeholder(self.inputs[0].dtype, [None])
        rows = tf.nn.embedding_lookup(self.table, self._ids_of(self.all), program.strategy)
        self.state = [rows, self._counter]

    def values(self, numbers):
        return self._program.words[numbers] if self._program.hashed else numbers

    # Statements

    def look_up(self):
        with self._reading(self._input(), may_use_ids=False) as ids:
            self._read(self._nested(lambda: self._rows(ids), writes=False))

    def look_up_after_its_ids(self):
        with self._reading(self._input()) as ids:
            self._read(self._rows(ids))

    def read_whole(self):
        part = self._rng.choice(self._parts)
        with tf.control_dependencies(self._last_write):
            self._read(self._nested(lambda: tf.reduce_sum(part * tf.identity(2.0)), writes=False))

    def count(self):
        with self._writing():
            self._wrote(tf.assign_add(self._counter, 1))

    def check(self):
        with self._writing():
            self._wrote(tf.Assert(self.passes, ["a check by the program"]))

    def train(self):
        with self._writing():
            self._wrote(self._optimizer().apply_gradients(self._gradients()))

    def train_with_a_penalty(self):
        """The step waits for the loss, which on a ref variable it would otherwise race with."""
        with self._writing():
            loss = tf.nn.l2_loss(self._rows(self._ids()) - 0.5)
            # A partitioned variable joins its parts outside all control dependencies.
            loss += self._rng.choice([tf.nn.l2_loss, tf.norm])(tf.concat(self._parts, 0)) / 4
            self._outputs.append(loss)
            with tf.control_dependencies([loss] if self._program.ref_variables else []):
                gradients = tf.gradients(loss, self._parts, tf.ones([]))
            if self._rng.random() < 0.3:
                gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
            self._wrote(self._optimizer().apply_gradients(zip(gradients, self._parts)))

    def shrink(self):
        part = self._rng.choice(self._parts)

        def write():
            with tf.control_dependencies([tf.assign_sub(part, tf.tanh(part) / 4)]):
                return tf.identity(1.0)

        with self._writing():
            self._wrote(self._nested(write, writes=True))

    def train_on_a_join(self):
        """The gradient comes back in pieces, with edges of the program's own in between."""
        with self._writing():
            rows = [self._rows(self._ids()) for _ in range(2)]
            with tf.control_dependencies([tf.assign_add(self._counter, 1).op]):
                loss = tf.nn.l2_loss(tf.concat(rows, 1) - 0.5)
            self._minimize(loss)

    def train_through_control_flow(self):
        """Stock's gradient is dense after a v2 loop, and lists all rows for a branch not taken."""
        with self._writing():
            ids = self._ids()

            def look_up():
                return tf.nn.embedding_lookup(self.table, ids, self._program.strategy)

            # The gradient of a v1 loop has zeros for row 0, which move a bucket and not its keys.
            # TensorFlow can also fail to build that of one v1 loop in another.
            is_v2, options = self._program.control_flow_v2, self._program.options
            inner = functools.partial(self._nested, look_up, writes=False, may_loop=is_v2)
            loss = self._nested(inner, writes=False, may_loop=is_v2 or options["keep_buckets"])
            self._outputs.append(loss)
            self._minimize(loss)

    def train_on_a_transform(self):
        with self._writing():
            if self._can_gather_from_a_copy():
                # Not `convert_to_tensor`, which joins partitions without the block's control edges.
                whole = self._transformed(tf.concat(self._parts, 0))
            else:
                whole = list(map(self._transformed, self._parts))
            rows = tf.nn.embedding_lookup(whole, self._ids(), self._program.strategy)
            self._outputs.append(rows)
            self._minimize(tf.nn.l2_loss(rows - 0.5))

    def scatter(self):
        part = self._rng.choice(self._parts)
        ids = self._ids() if part is self.table else tf.constant([1, 0, 1], tf.int64)
        scatter = self._rng.choice([tf.scatter_add, tf.scatter_sub, tf.scatter_mul])

        def write():
            values = tf.fill([tf.size(ids), _DIM], 0.75)
            with tf.control_dependencies([scatter(part, ids, values)]):
                return tf.identity(1.0)

        with self._writing():
            self._wrote(self._nested(write, writes=True))

    def decay(self):
        part, factor = self._rng.choice(self._parts), tf.placeholder_with_default(0.5, [])
        with self._writing():
            self._wrote(tf.assign(part, part * self._rng.choice([factor, 0.75])))

    def accumulate_in_variables(self):
        """Two gradients are summed in a variable, as rows or whole, and then applied."""
        is_dense = self._rng.random() < 0.3
        with tf.control_dependencies(None):
            sums = [
                tf.Variable(tf.zeros(part.shape), False, name=f"sum_{len(self.statements)}_{n}")
                for n, part in enumerate(self._parts)
            ]
        for _ in range(2):
            with self._writing():
                gradients = [gradient for gradient, _ in self._gradients()]
                adds = [
                    total.assign_add(each)
                    if is_dense
                    else tf.scatter_add(total, each.indices, each.values)
                    for total, each in zip(sums, gradients)
                ]
                self._wrote(tf.group(adds))
        with self._writing():
            steps = []
            for part, total, gradient in zip(self._parts, sums, gradients):
                rows = tf.gather(total, gradient.indices) / 8
                steps.append(tf.scatter_sub(part, gradient.indices, rows))
            self._wrote(tf.group(steps))

    def accumulate_in_an_accumulator(self):
        with tf.control_dependencies(None):
            accumulators = [tf.SparseConditionalAccumulator(tf.float32) for _ in self._parts]
        for _ in range(2):
            with self._writing():
                pairs = zip(accumulators, self._gradients())
                adds = [a.apply_indexed_slices_grad(_summed(g), 1 << 30) for a, (g, _) in pairs]
                self._wrote(tf.group(adds))
        with self._writing():
            means = (each.take_indexed_slices_grad(2) for each in accumulators)
            steps = [tf.scatter_sub(p, m.indices, m.values / 8) for p, m in zip(self._parts, means)]
            self._wrote(tf.group(steps))

    def copy(self):
        """Writes wait for a lookup in the copy, or for the copy itself."""
        ids = self._ids()
        with tf.control_dependencies(self._last_write):
            if self._program.parts:
                copy = tf.concat(self._parts, 0)
            else:
                copy = tf.raw_ops.Snapshot(input=self.table)
            if self._rng.random() < 0.4:
                copy = self._transformed(copy if self._program.parts else self.table)
        self._copies.append(copy)
        if self._rng.random() < 0.8 and self._can_gather_from_a_copy():
            self._read(tf.gather(copy, ids))
        else:
            self._reads.append(copy)

    def use_a_copy(self):
        if not self._copies:
            self.copy()
        copy = self._rng.choice(self._copies)
        ids = self._ids_of(late(self._input()))
        kind = self._rng.choice(["awaited", "free", "after the write"])
        with tf.control_dependencies(self._last_write if kind == "after the write" else []):
            rows = tf.gather(copy, ids) if self._can_gather_from_a_copy() else tf.reduce_sum(copy)
        self._outputs += [rows, rows]
        if kind == "awaited":
            self._reads.append(rows)

    def make_a_product(self):
        part = self._rng.choice(self._parts)
        with tf.control_dependencies(self._last_write):
            self._products.append((part, part * 0.5))
        self._reads.append(self._products[-1][1])

    def assign_a_product(self):
        if not self._products:
            self.make_a_product()
        with self._writing():
            self._wrote(tf.assign(*self._products.pop()))

    # Their parts

    def _input(self):
        self.inputs.append(tf.placeholder(tf.string if self._program.hashed else tf.int64, [None]))
        return self.inputs[-1]

    def _ids_of(self, values):
        program = self._program
        if not program.hashed:
            return tf.identity(values)
        ids = program.form.ids(values, program.bucket, program.buckets)
        return ids if program.form is _PLAIN_HASH else tf.cast(tf.reshape(ids, [-1]), tf.int64)

    def _ids(self):
        with tf.control_dependencies(None):
            values = self._input()
        return self._ids_of(values)

    def _rows(self, ids):
        [kind] = self._rng.choices(["dense", "sparse", "safe"], [8, 1, 1])
        strategy = {"partition_strategy": self._program.strategy}
        if kind == "dense":
            return tf.nn.embedding_lookup(self.table, ids, **strategy)
        count = tf.size(ids, out_type=tf.int64)
        places = tf.stack([tf.range(count), tf.zeros([count], tf.int64)], 1)
        sparse = tf.SparseTensor(places, ids, [count, 1])
        if kind == "sparse":
            return tf.nn.embedding_lookup_sparse(
                self.table, sparse, None, combiner="sum", **strategy
            )
        return tf.nn.safe_embedding_lookup_sparse(self.table, sparse, **strategy)

    def _transformed(self, whole):
        transforms = [lambda rows: rows * 1.5, lambda rows: tf.nn.l2_normalize(rows, 1), tf.tanh]
        return self._rng.choice(transforms)(whole)

    def _minimize(self, loss):
        if isinstance(self._optimizer(), tf.train.Optimizer):
            self._wrote(self._optimizer().minimize(loss, var_list=self._parts))
        else:
            self._wrote(tf.group(self._optimizer().get_updates(loss, self._parts)))

    def _gradients(self):
        loss = tf.nn.l2_loss(self._rows(self._ids()) - 0.5)
        self._outputs.append(loss)
        return list(zip(tf.gradients(loss, self._parts), self._parts))

    def _can_gather_from_a_copy(self):
        """A table that is also looked up with `mod` would stay static for that reason."""
        return not self._program.parts or self._program.strategy == "div"

    def _nested(self, compute, writes, may_loop=True):
        """Runs `compute` as it is, in a branch, in a loop or in a function."""
        program = self._program
        kinds = ["plain", "plain"]
        if not (writes and program.ref_variables and program.control_flow_v2):
            kinds += ["cond", "loop"] if may_loop else ["cond"]
        if not program.ref_variables:
            kinds.append("function")
        kind = self._rng.choice(kinds)
        self.statements[-1] += f" ({kind})"

        def total():
            return tf.reduce_sum(tf.sin(compute()))

        def next_round(number, so_far):
            with tf.control_dependencies([so_far]):
                return number + 1, so_far + total()

        if kind == "cond":
            return tf.cond(self.flag, total, lambda: tf.constant(0.0))
        if kind == "loop":
            return tf.while_loop(lambda number, _: number < 2, next_round, (0, 0.0))[1]
        return tf.function(total, autograph=False)() if kind == "function" else compute()

    @contextlib.contextmanager
    def _reading(self, values, may_use_ids=True):
        """Gives ids. The edge from the last write is on them, on the block, or on both."""
        on_ids, on_block = self._rng.choice([(0, 1), (1, 1), (1, 0)][: 2 + may_use_ids])
        ids = None if on_ids else self._ids_of(values)
        with tf.control_dependencies(self._last_write):
            ids = self._ids_of(values) if on_ids else ids
            if on_block:
                yield ids
        if not on_block:
            yield ids

    def _writing(self):
        return tf.control_dependencies([*self._last_write, *self._reads])

    def _read(self, result):
        self._reads.append(result)
        self._outputs.append(result)

    def _wrote(self, result):
        self._last_write, self._reads = [result], []


# By method, how often it is drawn.
_STATEMENTS = {
    "look_up": 4,
    "look_up_after_its_ids": 2,
    "read_whole": 1,
    "count": 2,
    "check": 1,
    "train": 4,
    "train_with_a_penalty": 2,
    "shrink": 1.5,
    "train_on_a_join": 1,
    "train_through_control_flow": 2,
    "train_on_a_transform": 1.5,
    "scatter": 3,
    "decay": 2,
    "accumulate_in_variables": 1,
    "accumulate_in_an_accumulator": 1,
    "copy": 1.5,
    "use_a_copy": 1.5,
    "make_a_product": 0.5,
    "assign_a_product": 1,
}


def _summed(gradient):
    """An accumulator wants sorted ids, each once."""
    ids, places = tf.unique(tf.cast(gradient.indices, tf.int64))
    sums, order = tf.unsorted_segment_sum(gradient.values, places, tf.size(ids)), tf.argsort(ids)
    return tf.IndexedSlices(tf.gather(sums, order), tf.gather(ids, order))


def late(values):
    """So that an update wins the race, if nothing holds it back."""

    def wait():
        time.sleep(0.01)
        return True

    with tf.control_dependencies([tf.py_func(wait, [], tf.bool)]):
        return tf.identity(values)


def _run(program, built, grappler):
    config = None if grappler else without_graph_rewrites()
    rng, results = np.random.default_rng(program.seed), []
    with tf.Session(config=config) as session:
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        for number in itertools.count():
            feeds = {each: built.values(rng.integers(_ROWS, size=_BATCH)) for each in built.inputs}
            feeds.update({built.flag: number != 1, built.passes: number < _RUNS})
            if number == _RUNS:
                break
            results.append(session.run(built.fetches, feeds))
        results.append(session.run(built.state, {built.all: built.values(np.arange(_ROWS))}))
        try:
            session.run(built.fetches, feeds)
        except tf.errors.InvalidArgumentError as error:
            assert "a check by the program" in error.message
            results.append("the assertion failed")
    return results


def compare(seed):
    """Asserts that the program computes what it does on stock, and returns its table's record."""
    program = Program(seed)
    behaviour = {"ref_variables": program.ref_variables, "control_flow_v2": program.control_flow_v2}
    with fresh_graph(program.options, **behaviour):
        built = program.build()
        print(vars(program), built.statements)
        [record] = [each for each in tfra_compat.explain() if each.name == "table"]
        # Grappler can itself let a static variable's update overtake a read.
        actual = _run(program, built, program.grappler and record.dynamic)
        tfra_compat.uninstall()
        expected = _run(program, built, grappler=False)
    checks.assert_close(actual, expected)
    assert record.reason
    return record


def main(count, first=0):
    tf.logging.set_verbosity(tf.logging.ERROR)
    logging.getLogger("tfra_compat").setLevel(logging.ERROR)
    tf.debugging.disable_traceback_filtering()
    # As in conftest.py: the collector would take a tenth of the time.
    gc.set_threshold(50_000)
    gc.freeze()
    endings = collections.Counter()
    for seed in range(first, first + count):
        try:
            record = compare(seed)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            ending = "failed"
        else:
            ending = "swapped without buckets" if checks.has_whole_hashes(record) else "swapped"
            ending = ending if record.dynamic else "static"
            print(record.reason)
        print(f"seed {seed}: {ending}", flush=True)
        endings[ending] += 1
    print(dict(endings))
    return int("failed" in endings)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
