"""Programs written for TFRA. `test_against_tfra.py` also runs them with one import changed.

They keep to what TFRA gets right: a step looks up each key of a table once, and no initial value
is random. As a script, this runs them all in a folder and pickles their results there.
"""

import functools
import inspect
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.keras.optimizer_v2 import (
    adadelta,
    adagrad,
    adam,
    adamax,
    ftrl,
    gradient_descent,
    nadam,
    rmsprop,
)
from tensorflow_recommenders_addons import dynamic_embedding as de

v1, legacy, keras = tf.compat.v1, tf.keras.optimizers.legacy, tf.keras.optimizers
DIM = 3
TWO_SHARDS, THREE_SHARDS = ["/CPU:0"] * 2, ["/CPU:0"] * 3
KEYS = np.array([1, 2, 3, 7, 12, -1, -2, 2**31 + 5, 2**40 + 3, 2**63 - 1, -(2**63), 0])
ROWS = np.sin(np.arange(len(KEYS) * DIM, dtype=np.float32)).reshape(-1, DIM)
PROGRAMS = {}


def program(cases=None):
    def register(function):
        for case, arguments in (cases or {None: ()}).items():
            name = f"{function.__name__}-{case}" if case else function.__name__
            PROGRAMS[name] = lambda folder, arguments=arguments: function(folder, *arguments)
        return function

    return register


def batch(step, shape=(4, 2)):
    return np.random.default_rng(step).choice(KEYS, shape)


def in_order(exported):
    keys, rows = (np.asarray(each) for each in exported)
    order = np.argsort(keys)
    return keys[order], rows[order]


def words(ids):
    return tf.strings.as_string(ids) + "/é"


@program()
def signatures(_):
    names = """get_variable embedding_lookup embedding_lookup_unique embedding_lookup_sparse
        safe_embedding_lookup_sparse DynamicEmbeddingOptimizer enable_train_mode get_model_mode
        enable_inference_mode trainable_wrapper_filter warm_start WarmStartHook RestrictPolicy
        TimestampRestrictPolicy FrequencyRestrictPolicy CuckooHashTableCreator CuckooHashTableConfig
        RedisTableCreator RedisTableConfig HkvHashTableCreator HkvHashTableConfig FileSystemSaver
        Variable Variable.lookup Variable.upsert Variable.accum Variable.remove Variable.clear
        Variable.export Variable.size Variable.restrict Variable.get_slot_variables
        Variable.get_trainable_by_name Variable.save_to_file_system Variable.load_from_file_system
        keras.layers.Embedding keras.layers.BasicEmbedding keras.layers.SquashedEmbedding
        keras.layers.FieldWiseEmbedding keras.layers.HvdAllToAllEmbedding
        shadow_ops.ShadowVariable shadow_ops.embedding_lookup shadow_ops.embedding_lookup_unique
        ragged_embedding_ops.embedding_lookup_sparse TrainableWrapper.update_op
        ragged_embedding_ops.safe_embedding_lookup_sparse data_flow.dynamic_stitch
        keras.models.save_model keras.callbacks.DEHvdBroadcastGlobalVariablesCallback
        keras.callbacks.ModelCheckpoint train.DECheckpoint"""

    def describe(name):
        target = functools.reduce(getattr, name.split("."), de)
        parameters = inspect.signature(target.__init__ if inspect.isclass(target) else target)
        return [
            f"{each.kind} {each.name}={getattr(each.default, '__name__', repr(each.default))}"
            for each in parameters.parameters.values()
        ]

    return {name: describe(name) for name in names.split()}


_TYPES = """int64:float32 int64:float64 int64:half int64:bfloat16 int64:int8 int64:int32 int64:int64
    int64:string int32:float32 int32:int32 string:float32 string:int64 string:bool"""


@program({pair: tuple(map(tf.as_dtype, pair.split(":"))) for pair in _TYPES.split()})
def table_operations(_, key_dtype, value_dtype):
    keys = words(KEYS) if key_dtype == tf.string else tf.cast(KEYS[:7], key_dtype)
    values = np.arange(len(keys) * DIM).reshape(-1, DIM)
    values = values % 2 if value_dtype == tf.bool else values
    values = words(values) if value_dtype == tf.string else tf.cast(values, value_dtype)
    table = de.Variable(key_dtype, value_dtype, DIM, initializer=values[-1])
    table.upsert(keys[:5], values[:5])
    table.upsert(keys[:1], values[1:2])
    table.remove(keys[3:6])
    results = [table.size(), *table.lookup(keys, return_exists=True), *in_order(table.export())]
    table.clear()
    return [np.asarray(each) for each in (*results, table.size(), table.lookup(keys[None]))]


@program()
def accumulation(_):
    creator = de.CuckooHashTableCreator(de.CuckooHashTableConfig(), de.FileSystemSaver())
    table = de.Variable(dim=DIM, initializer=0.5, devices=TWO_SHARDS, kv_creator=creator)
    table.upsert(tf.constant(KEYS[:4]), ROWS[:4])
    keys = tf.constant(KEYS[2:6])
    table.accum(keys, tf.constant(ROWS[4:8]), tf.constant(ROWS[8:]), [True, False, True, False])
    return in_order(table.export())


_FTRL = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1}
V1_OPTIMIZERS = {
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "adadelta": lambda: v1.train.AdadeltaOptimizer(20.0, 0.9, 1e-4),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1, 0.3),
    "adagrad_da": lambda: v1.train.AdagradDAOptimizer(0.1, v1.train.get_global_step(), **_FTRL),
    "adam": lambda: v1.train.AdamOptimizer(0.1, 0.8, 0.9),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1, l2_shrinkage_regularization_strength=0.1, **_FTRL),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.5, use_nesterov=True),
    "proximal_adagrad": lambda: v1.train.ProximalAdagradOptimizer(0.1, **_FTRL),
    "proximal_sgd": lambda: v1.train.ProximalGradientDescentOptimizer(0.1, **_FTRL),
    "rms_prop": lambda: v1.train.RMSPropOptimizer(0.1, momentum=0.5),
    "centered_rms_prop": lambda: v1.train.RMSPropOptimizer(0.1, centered=True),
}


@program({name: (make,) for name, make in V1_OPTIMIZERS.items()})
def session_training(_, make_optimizer):
    with tf.Graph().as_default(), v1.Session() as session:
        step, ids = v1.train.create_global_step(), v1.placeholder(tf.int64, [None, 2])
        table = de.get_variable("items", dim=DIM, devices=TWO_SHARDS, initializer=0.25)
        dense = v1.get_variable("dense", initializer=ROWS[0] + 1)
        rows = de.embedding_lookup_unique(table, ids, name="lookup")
        loss = tf.reduce_sum(tf.sin(rows * dense))
        optimizer = de.DynamicEmbeddingOptimizer(make_optimizer())
        gradients, variables = zip(*optimizer.compute_gradients(loss))
        clipped, norm = tf.clip_by_global_norm(gradients, 2.0)
        train = optimizer.apply_gradients(zip(clipped, variables), step)
        session.run([v1.global_variables_initializer(), table.upsert(KEYS[:8], ROWS[:8])])
        steps = [session.run([loss, norm, train], {ids: batch(i)})[:2] for i in range(5)]
        # TFRA keeps a row's slots only once they are trained.
        trained = np.unique([batch(i) for i in range(5)])
        slots = {each.name: each.lookup(trained) for each in table.get_slot_variables(optimizer)}
        return steps, in_order(session.run(table.export())), session.run([slots, dense, step])


@program(
    {
        "distinct": (de.embedding_lookup, KEYS),
        "repeated": (de.embedding_lookup_unique, KEYS[[0, 1, 2, 3, 2, 5, 0, 7, 8, 9, 0, 11]]),
    }
)
def var_list_and_penalty(_, look_up, ids):
    with tf.Graph().as_default(), v1.Session() as session:
        tables, loss = [], 0
        for scope in ("wide", "deep", "frozen"):
            with v1.variable_scope(scope):
                tables.append(de.get_variable("ids", dim=DIM, initializer=0.1 * len(tables)))
                rows, last = look_up(tables[-1], tf.constant(ids), return_trainable=True)
                loss += tf.reduce_sum(tf.sin(rows) * ROWS)
        loss += tf.add_n([tf.nn.l2_loss(each) for each in v1.trainable_variables()])
        steps = [
            de.DynamicEmbeddingOptimizer(V1_OPTIMIZERS[optimizer]()).minimize(
                loss, var_list=v1.trainable_variables(scope)
            )
            for scope, optimizer in (("wide", "ftrl"), ("deep", "adam"))
        ]
        session.run(v1.global_variables_initializer())
        for step in steps * 2:
            session.run(step)
        exports = [in_order(session.run(table.export())) for table in tables]
        return exports, session.run([loss, last.ids]), last.params.name


@program({name: (name,) for name in ("sum", "mean", "sqrtn")})
def sparse_lookups(_, combiner):
    with tf.Graph().as_default(), v1.Session() as session:
        places = [[0, 0], [0, 1], [0, 2], [1, 0], [2, 1], [2, 2]]
        ids = tf.SparseTensor(places, KEYS[[0, 5, 0, 9, 3, 1]], [3, 3])
        weights = ids.with_values([1.0, 2.0, 0.5, 3.0, 1.5, 0.25])
        gappy = tf.SparseTensor([[0, 0, 0], [0, 0, 1], [1, 0, 1]], KEYS[[4, 6, 2]], [2, 2, 2])
        some_negative = gappy.with_values([2.0, -1.0, 0.5])
        lookups = [
            (de.embedding_lookup_sparse, ids, None, {}),
            (de.embedding_lookup_sparse, ids, weights, {}),
            (de.safe_embedding_lookup_sparse, gappy, None, {}),
            (de.safe_embedding_lookup_sparse, gappy, some_negative, {}),
            (de.safe_embedding_lookup_sparse, gappy, some_negative, {"default_id": 7}),
        ]
        tables, outputs = [], []
        for number, (look_up, keys, scales, more) in enumerate(lookups):
            tables.append(de.get_variable(f"table_{number}", dim=DIM))
            outputs.append(look_up(tables[-1], keys, scales, combiner=combiner, **more))
        loss = tf.add_n([tf.reduce_sum(tf.sin(rows)) for rows in outputs])
        train = de.DynamicEmbeddingOptimizer(V1_OPTIMIZERS["sgd"]()).minimize(loss)
        session.run([table.upsert(KEYS, ROWS) for table in tables])
        outputs, _ = session.run([outputs, train])
        return outputs, list(map(in_order, session.run([table.export() for table in tables])))


_SCHEDULE = keras.schedules.ExponentialDecay(0.1, 2, 0.5)
KERAS_OPTIMIZERS = {
    "legacy_sgd": lambda: legacy.SGD(_SCHEDULE),
    "legacy_momentum": lambda: legacy.SGD(0.1, 0.5, nesterov=True, clipnorm=1.0),
    "legacy_adadelta": lambda: legacy.Adadelta(20.0, 0.9, 1e-4),
    "legacy_adagrad": lambda: legacy.Adagrad(0.1, 0.3, 0.01),
    "legacy_adam": lambda: legacy.Adam(0.1, 0.8, 0.9, global_clipnorm=1.0),
    "legacy_amsgrad": lambda: legacy.Adam(0.1, 0.8, 0.5, amsgrad=True),
    "legacy_adamax": lambda: legacy.Adamax(_SCHEDULE, 0.8, 0.5, 0.01),
    "legacy_nadam": lambda: legacy.Nadam(0.1, 0.8, 0.9, 0.01, schedule_decay=2.0),
    "legacy_ftrl": lambda: legacy.Ftrl(0.1, beta=0.2, **_FTRL),
    "legacy_rms_prop": lambda: legacy.RMSprop(0.1, epsilon=0.01),
    "legacy_rms_momentum": lambda: legacy.RMSprop(0.1, momentum=0.5, epsilon=0.01),
    "legacy_rms_centered": lambda: legacy.RMSprop(0.1, momentum=0.5, centered=True),
    "sgd": lambda: keras.SGD(_SCHEDULE),
    "momentum": lambda: keras.SGD(0.1, 0.5, clipvalue=0.5),
    "adadelta": lambda: keras.Adadelta(20.0, 0.9, 1e-4),
    "adagrad": lambda: keras.Adagrad(0.1, 0.3, 0.01),
    "adam": lambda: keras.Adam(0.1, 0.8, 0.9, global_clipnorm=1.0),
    "adamax": lambda: keras.Adamax(0.1, 0.8, 0.5, 0.01, weight_decay=0.3),
    "nadam": lambda: keras.Nadam(0.1, 0.8, 0.9, 0.01, jit_compile=False),
    "adamw": lambda: keras.AdamW(0.1, weight_decay=0.3, amsgrad=True),
    "ftrl": lambda: keras.Ftrl(0.1, beta=0.2, l2_shrinkage_regularization_strength=0.1, **_FTRL),
    "rms_prop": lambda: keras.RMSprop(0.1, epsilon=0.01),
    "rms_centered": lambda: keras.RMSprop(0.1, momentum=0.5, centered=True),
}

OLD_KERAS_OPTIMIZERS = {
    "adadelta": lambda: adadelta.Adadelta(20.0, 0.9, 1e-4),
    "adagrad": lambda: adagrad.Adagrad(0.1, 0.3, 0.01),
    "adam": lambda: adam.Adam(0.1, 0.8, 0.9),
    "adamax": lambda: adamax.Adamax(0.1, 0.8, 0.5, 0.01),
    "ftrl": lambda: ftrl.Ftrl(0.1, beta=0.2, **_FTRL),
    "momentum": lambda: gradient_descent.SGD(0.1, 0.5, decay=0.1),
    "nadam": lambda: nadam.Nadam(0.1, 0.8, 0.9, 0.01, schedule_decay=2.0),
    "rms_prop": lambda: rmsprop.RMSprop(0.1, epsilon=0.01),
}
_WITH_SLOTS = {
    **{f"old_keras_{name}": make for name, make in OLD_KERAS_OPTIMIZERS.items()},
    **{f"v1_{name}": V1_OPTIMIZERS[name] for name in ("adam", "ftrl")},
    "legacy_amsgrad": KERAS_OPTIMIZERS["legacy_amsgrad"],
}


@program({name: (make,) for name, make in _WITH_SLOTS.items()})
def slots_of_a_table_alone(_, make_optimizer):
    with tf.Graph().as_default(), v1.Session() as session:
        table, ids = de.get_variable("items", dim=DIM), v1.placeholder(tf.int64, [None])
        rows, wrapper = de.embedding_lookup(table, ids, name="lookup", return_trainable=True)
        loss = tf.reduce_sum(tf.sin(rows))
        optimizer = de.DynamicEmbeddingOptimizer(make_optimizer())
        train = optimizer.apply_gradients(zip(tf.gradients(loss, wrapper), [wrapper]))
        session.run([v1.global_variables_initializer(), table.upsert(KEYS, ROWS)])
        for start in (0, 2, 3):
            session.run(train, {ids: KEYS[start : start + 4]})
        slots = {name: optimizer.get_slot(wrapper, name) for name in optimizer.get_slot_names()}
        values = [[tf.identity(each), each.params.lookup(KEYS[:7])] for each in slots.values()]
        names = [[name, each.params.name, each.trainable] for name, each in slots.items()]
        return names, session.run(values, {ids: KEYS[1:3]}), in_order(session.run(table.export()))


_TFRA_FAILS_ON = ("adagrad", "ftrl")


@program({k: (k, make) for k, make in KERAS_OPTIMIZERS.items() if k not in _TFRA_FAILS_ON})
def tape_training(_, name, make_optimizer):
    layer = de.keras.layers.Embedding(DIM, initializer=tf.keras.initializers.Ones(), name=name)
    layer.params.upsert(KEYS[:8], ROWS[:8])
    dense = tf.Variable(ROWS[0] + 1)
    optimizer = de.DynamicEmbeddingOptimizer(make_optimizer())
    for step in range(5):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(layer(tf.constant(batch(step))) * dense))
        variables = [*layer.trainable_variables, dense]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    return in_order(layer.params.export()), dense.numpy(), optimizer.iterations.numpy()


@program()
def function_training(_):
    table = de.get_variable("in_function", tf.string, dim=DIM, initializer=tf.constant(ROWS[1]))
    optimizer = de.DynamicEmbeddingOptimizer(legacy.Adam(0.1))

    @tf.function(autograph=False)
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(de.embedding_lookup(table, words(ids), name="rows")))
        variables = [table.get_trainable_by_name("rows")]
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    losses = [step(KEYS[start : start + 4]).numpy() for start in (0, 2, 3)]
    return losses, in_order(table.export())


@program()
def shadows(_):
    table = de.get_variable("shadowed", dim=DIM, initializer=0.5)
    table.upsert(KEYS[:8], ROWS[:8])
    shadow = de.shadow_ops.ShadowVariable(table, "trained")
    clipped = de.shadow_ops.ShadowVariable(table, name="clipped", max_norm=1.0, trainable=False)
    optimizer = de.DynamicEmbeddingOptimizer(OLD_KERAS_OPTIMIZERS["nadam"]())
    ragged = tf.RaggedTensor.from_row_lengths(KEYS[[0, 9, 0, 3]], [3, 0, 1])

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            rows = de.shadow_ops.embedding_lookup_unique(shadow, ragged, DIM)
            loss = tf.reduce_sum(tf.sin(rows.values))
        optimizer.apply_gradients([(tape.gradient(loss, shadow), shadow)])
        return rows.to_tensor()

    steps = [step().numpy() for _ in range(3)]
    rows = de.shadow_ops.embedding_lookup(clipped, KEYS).numpy()
    slot = optimizer.get_slot(shadow, "v").params.lookup(KEYS).numpy()
    return steps, rows, slot, clipped.trainable, table.get_trainable_by_name("trained") is shadow


@program({name: (name,) for name in ("sum", "mean", "sqrtn")})
def ragged_lookups(_, combiner):
    table = de.Variable(dim=DIM, name=f"ragged_{combiner}")
    table.upsert(KEYS, ROWS)
    shadow, ragged = de.shadow_ops.ShadowVariable(table), de.ragged_embedding_ops
    ids = tf.RaggedTensor.from_row_lengths(KEYS[[0, 5, 0, 9, 3]], [3, 0, 1, 1, 0])
    weights = ids.with_values([1.0, 2.0, 0.5, -3.0, 1.5])
    results = []
    for scales in (None, weights):
        results.append(ragged.embedding_lookup_sparse(shadow, ids, scales, combiner=combiner))
        for default in (None, 7):
            results.append(
                ragged.safe_embedding_lookup_sparse(shadow, ids, scales, combiner, default)
            )
    results.append(ragged.safe_embedding_lookup_sparse(shadow, ids[1:2], None, combiner, 7))
    return [each.numpy() for each in results]


@program()
def shards_and_policies(_):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        policy = de.FrequencyRestrictPolicy
        table = de.get_variable(
            "items", dim=DIM, devices=TWO_SHARDS, initializer=0.5, restrict_policy=policy
        )
        read, wrapper = de.embedding_lookup(table, tf.constant(KEYS[:5]), return_trainable=True)
        session.run(table.upsert(KEYS[:2], ROWS[:2]))
        session.run(read)
        session.run(wrapper.update_op())
        counts = in_order(session.run(table.restrict_policy.freq_var.export()))
        owners = session.run(table.partition_fn(tf.constant(KEYS), 2))
        found = []
        for number, shard in enumerate(table.tables):
            keys, rows = tf.constant(KEYS[owners == number]), ROWS[owners == number]
            session.run(shard.insert(keys[-1:], rows[-1:]))
            session.run(shard.accum(keys[-2:], rows[-2:], [False, True]))
            session.run(shard.remove(keys[:1]))
            found.append(session.run(shard.lookup(keys, tf.fill([DIM], 9.0), return_exists=True)))
        exports = session.run([shard.export() for shard in table.tables])
        sizes = session.run([shard.size() for shard in table.tables])
        assert sizes == [len(keys) for keys, _ in exports]
        session.run(table.tables[0].clear())
        assert session.run(table.size()) == sizes[1] > 0
        stamped = de.get_variable("stamped", restrict_policy=de.TimestampRestrictPolicy)
        assert stamped.restrict_policy.tstp_var is stamped.restrict_policy.status
        fill, _ = stamped.upsert(KEYS, ROWS[:, :1]), stamped.size()
        graph.finalize()
        session.run(fill)
        names = [shard.name for shard in table.tables]
        whole = in_order(map(np.concatenate, zip(*exports)))
        listed = graph.get_collection(de.GraphKeys.DYNAMIC_EMBEDDING_VARIABLES)
        return counts, found, whole, names, session.run(stamped.size()), listed


@program()
def model_fit(_):
    layers, constant = de.keras.layers, tf.keras.initializers.Constant
    embeddings = [
        layers.BasicEmbedding(DIM, tf.string, initializer=constant(0.1), name="basic"),
        layers.SquashedEmbedding(DIM, combiner="mean", initializer=constant(0.2), name="squashed"),
        layers.FieldWiseEmbedding(DIM, 2, lambda ids: ids % 2, initializer=constant(0.3)),
    ]
    ids = tf.keras.Input([4], dtype=tf.int64)
    parts = [embeddings[0](words(ids)), embeddings[1](ids), embeddings[2](ids)]
    joined = tf.concat([tf.keras.layers.Flatten()(part) for part in parts], 1)
    kernel = constant(np.cos(np.arange(joined.shape[1]))[:, None])
    model = tf.keras.Model(ids, tf.keras.layers.Dense(1, kernel_initializer=kernel)(joined))
    model.compile(de.DynamicEmbeddingOptimizer(legacy.Adam(0.05)), "mse")
    examples = batch(0, (12, 4))
    labels = (examples[:, :1] % 3).astype(np.float32)
    history = model.fit(examples, labels, batch_size=4, epochs=2, shuffle=False, verbose=0)
    tables = [in_order(layer.params.export()) for layer in embeddings]
    return np.float32(history.history["loss"]), model.predict(examples, verbose=0), tables


@program()
def restriction(_):
    with tf.Graph().as_default(), v1.Session() as session:
        table = de.get_variable("items", dim=DIM, restrict_policy=de.FrequencyRestrictPolicy)
        ids = v1.placeholder(tf.int64, [None])
        loss = tf.reduce_sum(tf.sin(de.embedding_lookup_unique(table, ids, name="lookup")))
        train = de.DynamicEmbeddingOptimizer(V1_OPTIMIZERS["adagrad"]()).minimize(loss)
        for count in range(1, 9):
            session.run(train, {ids: np.tile(KEYS[:count], 2)})
        results = []
        for restrict in (table.restrict(2, trigger=8), table.restrict(5)):
            session.run(restrict)
            results.append(in_order(session.run(table.export())))
        session.run(train, {ids: KEYS[3:7]})
        status = table.restrict_policy.status
        return results, [in_order(session.run(each.export())) for each in (table, status)]


ESTIMATORS = {
    "adam": {"optimizer": V1_OPTIMIZERS["adam"], "policy": de.FrequencyRestrictPolicy},
    "strings": {"optimizer": V1_OPTIMIZERS["ftrl"], "key_dtype": tf.string},
    "keras": {"optimizer": KERAS_OPTIMIZERS["legacy_adam"]},
}


def estimator(model_dir, optimizer, key_dtype=tf.int64, policy=None):
    def model_fn(features, mode):
        with v1.variable_scope("model"):
            table = de.get_variable(
                "items",
                key_dtype,
                dim=DIM,
                devices=TWO_SHARDS,
                initializer=tf.constant(ROWS[2]),
                restrict_policy=policy,
            )
            keys = words(features) if key_dtype == tf.string else features
            rows = de.embedding_lookup_unique(table, keys, name="lookup")
            outputs = rows * v1.get_variable("dense", initializer=ROWS[0] + 1)
        if mode == tf.estimator.ModeKeys.PREDICT:
            counts = table.restrict_policy.status.lookup(keys) if policy else rows
            return tf.estimator.EstimatorSpec(mode, {"outputs": outputs, "counts": counts})
        loss, step = tf.reduce_sum(tf.sin(outputs)), v1.train.get_global_step()
        wrapped = de.DynamicEmbeddingOptimizer(optimizer())
        if isinstance(wrapped, legacy.Optimizer):
            wrapped.iterations = step
            (train,) = wrapped.get_updates(loss, v1.trainable_variables())
        else:
            train = wrapped.minimize(loss, step)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    return tf.estimator.Estimator(model_fn, str(model_dir))


def train_and_predict(model_dir, case, steps):
    model, dataset = estimator(model_dir, **ESTIMATORS[case]), tf.data.Dataset
    model.train(lambda: dataset.from_tensor_slices(np.stack([batch(step) for step in steps])))
    return next(model.predict(lambda: dataset.from_tensors(KEYS), yield_single_examples=False))


@program({name: (name,) for name in ESTIMATORS})
def estimator_training(folder, case):
    """Leaves `<case>-halfway`, from which another process can take the second half."""
    first = train_and_predict(folder / case, case, range(3))
    shutil.copytree(folder / case, folder / f"{case}-halfway")
    index = folder / f"{case}-halfway/checkpoint"
    index.write_text('model_checkpoint_path: "model.ckpt-3"\n')
    return first, train_and_predict(folder / case, case, range(3, 6))


def raw_tables():
    return {
        "a/long": (de.Variable(dim=DIM, devices=THREE_SHARDS, name="a/long"), KEYS, ROWS),
        "short": (
            de.Variable(tf.int32, tf.float64, DIM, TWO_SHARDS, name="short"),
            np.int32(KEYS[:7]),
            np.float64(ROWS[:7]),
        ),
    }


@program()
def write_raw_files(folder):
    for table, keys, rows in raw_tables().values():
        table.upsert(tf.constant(keys), tf.constant(rows))
        table.save_to_file_system(str(folder / "raw"), proc_size=2, proc_rank=1, buffer_size=2)
    return {path.name: path.stat().st_size for path in (folder / "raw").iterdir()}


def write_object_checkpoint(folder):
    layer = de.keras.layers.Embedding(DIM, name="saved")
    layer.params.upsert(KEYS, ROWS)
    tf.train.Checkpoint(layer=layer).write(str(folder / "objects"))


def read_raw_files(folder):
    results = {}
    for name, (table, keys, _) in raw_tables().items():
        table.load_from_file_system(str(folder / "raw"), proc_size=2, proc_rank=1)
        results[name] = table.lookup(tf.constant(keys)).numpy()
    return results


def in_redis(folder, port, store_mode, tag, start, **settings):
    """Runs `start(table, saver, session)` on a table in Redis, and returns the table's rows."""
    settings.update(redis_connection_mode=2, redis_host_port=[port], table_store_mode=store_mode)
    path = folder / "redis.json"
    path.write_text(json.dumps({**settings, "model_tag_runtime": tag, "model_tag_import": tag}))
    creator = de.RedisTableCreator(de.RedisTableConfig(str(path)))
    with v1.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope("model"):
            table = de.get_variable("items", dim=DIM, kv_creator=creator, initializer=0.0)
        v1.Variable(0, name="dense")
        session.run(v1.global_variables_initializer())
        start(table, v1.train.Saver(), session)
        return session.run(table.lookup(tf.constant(KEYS)))


def write_to_redis(folder, port, store_mode):
    def fill_and_save(table, saver, session):
        session.run(table.upsert(tf.constant(KEYS), tf.constant(ROWS)))
        saver.save(session, str(folder / f"redis-{store_mode}"))

    in_redis(
        folder, port, store_mode, f"mode{store_mode}", fill_and_save, model_lib_abs_dir=f"{folder}/"
    )


if __name__ == "__main__":
    from public_names import public_names

    own, others = map(Path, sys.argv[1:3])
    results = {name: run(own) for name, run in PROGRAMS.items()}
    results["public_names"] = public_names(de)
    write_object_checkpoint(own)
    for store_mode in range(3):
        write_to_redis(own, int(sys.argv[3]), store_mode)
    results["read_raw_files"] = read_raw_files(others)
    (own / "results.pickle").write_bytes(pickle.dumps(results))
