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


def new_model(mpi_size=None, rows=(0.1, 0.2), **settings):
    layer = de.keras.layers.HvdAllToAllEmbedding(
        mpi_size=mpi_size,
        embedding_size=2,
        initializer=list(rows),
        name=f"layer_{uuid.uuid4().hex}",
        restrict_policy=de.FrequencyRestrictPolicy,
        **settings,
    )
    dense = tf.keras.layers.Dense(1, kernel_initializer="ones")
    model = tf.keras.Sequential([layer, dense])
    # Not by a call, for which all ranks would have to be here.
    dense.build([None, 2])
    model.built = True
    optimizer = tf.keras.optimizers.legacy.Adam(0.1)
    model.compile(de.DynamicEmbeddingOptimizer(optimizer, synchronous=mpi_size != 1), "mse")
    return model


def state_of(model):
    """The rows, slots and counts that this rank holds, by key."""
    table = model.layers[0].params
    for slot in ("Adam/m", "Adam/v"):
        table._table.add_slot(slot)
    keys = table.export()[0]
    columns = [table._table.find(keys, slot) for slot in (None, "Adam/m", "Adam/v")]
    columns.append(tf.cast(table.restrict_policy.status.lookup(keys), tf.float32))
    return dict(zip(keys.numpy().tolist(), tf.concat(columns, 1).numpy().tolist()))


def fit_and_save_jointly(folder):
    """Needs real Horovod. Returns this rank's state, its states as restored, and its kernel."""
    import horovod.tensorflow as hvd

    hvd.init()
    model, callbacks = new_model(), de.keras.callbacks
    model.layers[1].kernel.assign_add([[hvd.rank()], [0]])
    examples = np.concatenate([batch(step, hvd.rank())[:3] for step in range(STEPS)])
    saving = [
        callbacks.ModelCheckpoint(f"{folder}/best-{{loss:.3f}}", "loss", 0, True, True),
        callbacks.ModelCheckpoint(f"{folder}/last"),
    ]
    broadcast = callbacks.DEHvdBroadcastGlobalVariablesCallback()
    labels = np.ones((len(examples), 2, 1))
    model.fit(examples, labels, 3, epochs=2, verbose=0, callbacks=[broadcast, *saving])
    de.keras.models.save_model(model, f"{folder}/export")
    path = de.train.DECheckpoint(model=model).save(f"{folder}/objects/model")
    restored = [new_model() for _ in range(3)]
    de.train.DECheckpoint(model=restored[0]).restore(path).expect_partial()
    restored[1].load_weights(f"{folder}/last/variables/variables").expect_partial()
    restored[2].load_weights(tf.train.latest_checkpoint(folder)).expect_partial()
    restored.append(tf.keras.models.load_model(f"{folder}/export"))
    return state_of(model), list(map(state_of, restored)), model.layers[1].kernel.numpy()
