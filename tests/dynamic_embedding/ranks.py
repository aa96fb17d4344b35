"""One rank of a job with an all-to-all layer, and what a single process makes of the same data."""

import uuid

import numpy as np
import tensorflow as tf
from harness import assert_close

from tfra_compat import dynamic_embedding as de

RANKS, STEPS = 2, 3
KEYS = np.array([0, 1, 2, 3, 8, -1, -2, 2**40 + 1])


def batch(step, rank):
    # The ranks' batches differ in size, and one step asks rank 1 for nothing.
    keys = KEYS[KEYS % 2 == 0] if step == 1 else KEYS
    return np.random.default_rng([step, rank]).choice(keys, (3 + rank, 2))


def _train(layer, batches, synchronous=False, compiled=False):
    dense = tf.Variable([1.0, -2.0])
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.Adam(0.1), synchronous=synchronous)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(
                tf.sin(layer(ids) * dense + tf.cast(ids % 5, tf.float32)[..., None])
            )
        variables = [*layer.trainable_variables, dense]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    run = tf.function(step) if compiled else step
    for ids in batches:
        run(tf.constant(ids))
    return {"rows": layer(KEYS).numpy(), "dense": dense.numpy()}


def alone():
    batches = [
        np.concatenate([batch(step, rank) for rank in range(RANKS)]) for step in range(STEPS)
    ]
    # Layers of one name share their table.
    layer = de.keras.layers.Embedding(2, initializer=[0.1, 0.2], name=uuid.uuid4().hex)
    return _train(layer, batches)


def as_rank(unique, compiled=False):
    """Returns what `alone` does, and the keys that this rank holds."""
    import horovod.tensorflow as hvd

    hvd.init()
    layer = de.keras.layers.HvdAllToAllEmbedding(
        unique, unique, embedding_size=2, initializer=[0.1, 0.2], name=f"rank_{hvd.rank()}"
    )
    result = _train(layer, [batch(step, hvd.rank()) for step in range(STEPS)], True, compiled)
    return result, set(layer.params.export()[0].numpy().tolist())


def checkpoint(name):
    layer = de.keras.layers.HvdAllToAllEmbedding(embedding_size=1, name=name)
    return tf.train.Checkpoint(layer=layer, step=tf.Variable(0))


def save_and_restore(paths, compiled=False):
    """Saves a row to this rank's path, and returns the row as restored, or the error."""
    import horovod.tensorflow as hvd

    hvd.init()
    saved, restored = (checkpoint(f"{each}_{uuid.uuid4().hex}") for each in ("saved", "restored"))
    saved.layer.params.upsert([hvd.rank()], [[7 + hvd.rank()]])
    if not (path := paths[hvd.rank()]):
        return None
    try:
        (tf.function(saved.write, autograph=False) if compiled else saved.write)(path)
    except (RuntimeError, tf.errors.OpError) as error:
        return str(error)
    restored.read(path).assert_consumed()
    return float(restored.layer.params.lookup(hvd.rank())[0])


def assert_like_one_process(results):
    expected = alone()
    seen = {int(key) for s in range(STEPS) for r in range(RANKS) for key in batch(s, r).flat}
    for rank, (result, held) in enumerate(results):
        assert_close(result, expected)
        assert held == {key for key in seen if key % RANKS == rank}
