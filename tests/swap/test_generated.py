"""Seeded combinations that nobody thought of: of shapes, lookups and optimizers, and of orders."""

import dataclasses
import random

import pytest
import tensorflow.compat.v1 as tf
from harness import assert_matches_stock, make_table, programs, train, weights_for
from harness.optimizers import OPTIMIZERS, TRAIN_OPTIMIZERS

PARTITIONERS = {
    "none": None,
    "one": tf.min_max_variable_partitioner(1),
    "min_max": tf.min_max_variable_partitioner(3, min_slice_size=4),
    "fixed": tf.fixed_size_partitioner(4),
}


def dense(table, batch, case):
    return tf.nn.embedding_lookup(table, batch.ids(case.rows), case.strategy)


def int32_matrix(table, batch, case):
    ids = batch.ids(case.rows, [2], tf.int32)
    return tf.nn.embedding_lookup(table, ids, case.strategy, max_norm=1.5)


def hashed(table, batch, case):
    ids = tf.strings.to_hash_bucket_fast(batch.words(), case.rows)
    return tf.nn.embedding_lookup(table, ids, case.strategy)


def weighted_sparse(table, batch, case):
    ids = batch.sparse_ids(case.rows)
    return tf.nn.embedding_lookup_sparse(
        table, ids, weights_for(ids), case.strategy, combiner="mean"
    )


def safe_sparse(table, batch, case):
    ids = batch.sparse_ids(case.rows, empty_rows=True)
    return tf.nn.safe_embedding_lookup_sparse(table, ids, partition_strategy=case.strategy)


@dataclasses.dataclass
class Case:
    rows: int
    row_shape: tuple
    partitioner: str
    strategy: str
    lookups: list
    optimizer: str
    ref_variables: bool

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        row_shape = rng.choice([(), (1,), (5,), (16,), (35,), (2, 3)])
        lookups = [dense, int32_matrix, hashed]
        if len(row_shape) == 1:
            lookups += [weighted_sparse, safe_sparse]
        optimizer = rng.choice(sorted(OPTIMIZERS))
        return cls(
            rows=rng.choice([5, 12, 101, 4099]),
            row_shape=row_shape,
            partitioner=rng.choice(sorted(PARTITIONERS)),
            strategy=rng.choice(["mod", "div"]),
            lookups=rng.choices(lookups, k=rng.randint(1, 2)),
            optimizer=optimizer,
            ref_variables=optimizer in TRAIN_OPTIMIZERS and rng.random() < 0.5,
        )


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "apart"])
@pytest.mark.parametrize("seed", range(20))
def test_generated_model(seed, fuse):
    case = Case.draw(seed)
    print(case)

    def model(batch):
        shape, partitioner = (case.rows, *case.row_shape), PARTITIONERS[case.partitioner]
        table = make_table(shape=shape, parts=None, partitioner=partitioner)
        outputs = [lookup(table, batch, case) for lookup in case.lookups]
        return train(*outputs, optimizer=OPTIMIZERS[case.optimizer]())

    assert_matches_stock(model, dynamic=["table"], ref_variables=case.ref_variables, fuse=fuse)


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_generated_orders_of_reads_and_writes(first):
    records = [programs.compare(seed) for seed in range(first, first + 10)]
    assert sum(record.dynamic for record in records) >= 5
