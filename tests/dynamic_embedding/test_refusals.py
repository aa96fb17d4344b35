"""What cannot be honoured is refused by name."""

import pytest
import tensorflow as tf

from tfra_compat import dynamic_embedding as de
from tfra_compat import embedding_variable as ev

v1, keras, layers = tf.compat.v1, tf.keras.optimizers, de.keras.layers
wrap, pool = de.DynamicEmbeddingOptimizer, de.ragged_embedding_ops.embedding_lookup_sparse
SPARSE = tf.SparseTensor([[0, 0]], tf.constant([1], tf.int64), [1, 1])


def step(optimizer, change=lambda gradient: gradient):
    layer = layers.Embedding(2)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer([-1]))
    optimizer.apply_gradients([(change(tape.gradient(loss, layer.shadow)), layer.shadow)])


def hkv(**settings):
    return de.Variable(kv_creator=de.HkvHashTableCreator(de.HkvHashTableConfig(**settings)))


def restrict(*arguments, **keywords):
    de.Variable(restrict_policy=de.TimestampRestrictPolicy).restrict(*arguments, **keywords)


def reuse(**arguments):
    de.get_variable("table", dim=2)
    with v1.variable_scope("", reuse=True):
        de.get_variable("table", **arguments)


def under(strategy):
    with strategy.scope():
        layers.Embedding(2)


class OwnArithmetic(keras.SGD):
    def update_step(self, gradient, variable):
        pass


class OwnSparseStep(v1.train.AdamOptimizer):
    def _resource_apply_sparse(self, gradient, variable, indices):
        return super()._resource_apply_sparse(tf.sign(gradient), variable, indices)


class OwnRate(keras.legacy.SGD):
    def _prepare_local(self, device, dtype, state):
        state[device, dtype]["lr_t"] = 0.5


class OwnNadam(keras.legacy.Nadam):
    def _resource_apply_dense(self, gradient, variable):
        pass


class OwnCreator(de.CuckooHashTableCreator):
    def create(self):
        pass


CASES = {
    r"\('int64', 'float32', 2\), not \('int64', 'float32', 3\)": lambda: reuse(dim=3),
    "partitioner: the table": lambda: de.Variable(devices=["/CPU:0"] * 2, partitioner=min),
    "name a CPU, not /GPU:0": lambda: de.Variable(devices="/GPU:0"),
    "kv_creator must be": lambda: de.Variable(kv_creator=de.CuckooHashTableCreator),
    "OwnCreator: only": OwnCreator,
    "takes a CuckooHashTableConfig": lambda: de.CuckooHashTableCreator(de.RedisTableConfig()),
    "save_path": lambda: de.FileSystemSaver(save_path="elsewhere"),
    "proc_rank=None": lambda: de.FileSystemSaver(proc_size=2),
    "evict_strategy": lambda: hkv(evict_strategy=de.HkvEvictStrategy.EPOCHLRU),
    "gen_scores_fn": lambda: hkv(gen_scores_fn=abs),
    "restrict_policy must be": lambda: de.Variable(restrict_policy="lru"),
    "has no restrict_policy": lambda: de.Variable().restrict(5),
    "num_reserved must be at least 0": lambda: restrict(-1),
    "trigger must be an integer": lambda: restrict(1, trigger=2.5),
    "does not take triger": lambda: restrict(1, triger=2),
    "cannot hold the strings": lambda: de.Variable(tf.string).save_to_file_system("unused"),
    "file_name_list": lambda: de.Variable().load_from_file_system("unused", file_name_list="ab"),
    "int32, and 4294967297 is not": lambda: de.embedding_lookup(de.Variable(tf.int32), [2**32 + 1]),
    "int64 keys, but the ids are int32": lambda: de.embedding_lookup(de.Variable(), tf.range(2)),
    "params must be a dynamic": lambda: de.embedding_lookup(tf.Variable([[1.0]]), [0]),
    "params must be one table": lambda: de.embedding_lookup([de.Variable()] * 2, [0]),
    "partition_strategy": lambda: de.embedding_lookup(de.Variable(), [0], "name"),
    "combiner must be 'mean'": lambda: de.embedding_lookup_sparse(None, SPARSE, None, combiner="x"),
    "must be a SparseTensor": lambda: de.safe_embedding_lookup_sparse(de.Variable(), [[1]]),
    "does not take hvd": lambda: wrap(keras.SGD(), hvd=True),
    "takes an optimizer object": lambda: wrap("adam"),
    "already wrapped": lambda: wrap(wrap(keras.SGD()), synchronous=True),
    "Adafactor cannot train": lambda: step(wrap(keras.Adafactor())),
    "OwnNadam cannot train": lambda: step(wrap(OwnNadam())),
    "keeps no ids": lambda: layers.Embedding(2).shadow.update_op(),
    "does not take exists": lambda: de.shadow_ops.ShadowVariable(de.Variable(), exists=None),
    "must be a ShadowVariable": lambda: de.shadow_ops.embedding_lookup(de.Variable(), [1]),
    "embedding_size is 3": lambda: de.shadow_ops.embedding_lookup_unique(
        layers.Embedding(2).shadow, [1], 3
    ),
    "must be a RaggedTensor": lambda: pool(de.Variable(), SPARSE, None),
    "row lengths of the ids": lambda: pool(
        de.Variable(tf.int32), tf.ragged.constant([[1], [2, 3]]), tf.ragged.constant([[1, 2], [3]])
    ),
    "constraint, given": lambda: ev.EmbeddingVariable(2, 0.0, constraint=abs),
    "takes no variable_def": lambda: ev.EmbeddingVariable(2, 0.0, import_scope="scope"),
    "OwnSparseStep cannot train": lambda: step(wrap(OwnSparseStep())),
    "OwnArithmetic cannot train": lambda: step(wrap(OwnArithmetic())),
    "OwnRate cannot train": lambda: step(wrap(OwnRate())),
    "needs a momentum": lambda: step(wrap(keras.legacy.RMSprop(centered=True))),
    "use_ema": lambda: step(wrap(keras.SGD(use_ema=True))),
    "was made dense": lambda: step(wrap(keras.SGD()), tf.convert_to_tensor),
    "no array to read": lambda: tf.nn.l2_loss(layers.Embedding(2).shadow),
    "CentralStorageStrategy": lambda: under(tf.distribute.experimental.CentralStorageStrategy()),
    "mask_zero": lambda: layers.Embedding(2, mask_zero=True),
    "slot_map_fn must be": lambda: layers.FieldWiseEmbedding(2, 2),
    r"one of \['mean'": lambda: layers.FieldWiseEmbedding(2, 2, abs, combiner="max"),
    "field outside 0 to 1": lambda: layers.FieldWiseEmbedding(2, 2, abs)(
        tf.ones([1, 1], "int64") * 2
    ),
    r"shape \[batch, n\]": lambda: layers.FieldWiseEmbedding(2, 2, abs)(SPARSE.values),
    "regularizer": lambda: ev.get_variable("table", 2, regularizer=tf.nn.l2_loss),
    "there is no table": lambda: ev.get_variable("table", 2, reuse=True),
    "asks for 1 x 2": lambda: ev.get_variable("t", 2, partitioner=v1.fixed_size_partitioner(2, 1)),
}


@pytest.mark.parametrize("message", CASES)
def test_is_refused(message):
    errors = (TypeError, ValueError, NotImplementedError, tf.errors.InvalidArgumentError)
    with pytest.raises(errors, match=message):
        CASES[message]()


def test_a_graph_shares_a_table_only_on_request(session):
    table = de.get_variable("table")
    with pytest.raises(ValueError, match="'table' already exists"):
        de.get_variable("table")
    with v1.variable_scope("", reuse=v1.AUTO_REUSE):
        assert de.get_variable("table") is table


@pytest.mark.parametrize(
    "make",
    [
        keras.SGD,
        keras.Adam,
        keras.Adagrad,
        keras.legacy.Adam,
        lambda: v1.train.AdagradOptimizer(0.1),
    ],
)
def test_a_stock_optimizer_is_refused(make):
    layer, optimizer = layers.Embedding(2), make()

    def train():
        optimizer.minimize(lambda: tf.reduce_sum(layer([3])), var_list=layer.trainable_variables)

    for way in (tf.function(train), train):
        with pytest.raises(TypeError, match=r"only be trained by DynamicEmbeddingOptimizer"):
            way()
