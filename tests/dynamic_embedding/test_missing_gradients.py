"""A table that the program asks to train is trained, or the step is refused."""

import pytest
import tensorflow as tf

from tfra_compat import dynamic_embedding as de

v1, keras = tf.compat.v1, tf.keras.optimizers
scaled = tf.keras.mixed_precision.LossScaleOptimizer
IDS = [3, 3, -4]
OPTIMIZERS = {
    "v1": lambda: v1.train.GradientDescentOptimizer(1.0),
    "legacy": lambda: keras.legacy.SGD(1.0),
    "keras": lambda: keras.SGD(1.0),
    "scaled legacy": lambda: scaled(keras.legacy.SGD(1.0)),
    "scaled keras": lambda: scaled(keras.SGD(1.0)),
}


def sgd(kind="keras"):
    return de.DynamicEmbeddingOptimizer(OPTIMIZERS[kind]())


def look_up(table, name="rows"):
    return de.embedding_lookup(table, IDS, name=name, return_trainable=True)


# Each adds 1 to the gradient of a row for each time that it is in IDS.
USES = {
    "earlier rows": lambda table, rows, wrapper: rows,
    "the wrapper": lambda table, rows, wrapper: tf.identity(wrapper),
    "both": lambda table, rows, wrapper: (rows + wrapper) / 2,
    "a new lookup": lambda table, rows, wrapper: look_up(table)[0],
    "two new lookups": lambda table, *_: (look_up(table, "a")[0] + look_up(table, "b")[0]) / 2,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["v1", "legacy", "scaled legacy"])
def test_a_callable_loss_trains_the_table_in_a_graph(session, kind, use):
    table, bias = de.get_variable("table"), tf.Variable(0.0)
    rows, wrapper = look_up(table)
    step = sgd(kind).minimize(
        lambda: tf.reduce_sum(USES[use](table, rows, wrapper)) + bias, var_list=[wrapper, bias]
    )
    session.run(v1.global_variables_initializer())
    session.run(step)
    assert session.run(bias) == -1
    assert session.run(table.lookup([3, -4])).tolist() == [[-2], [-1]]


def test_any_wrapper_stands_for_its_table_in_a_graph(session):
    table, unused, bias = de.get_variable("table"), de.get_variable("unused"), tf.Variable(0.0)
    variables = [look_up(table)[1], look_up(unused)[1], bias]
    loss = tf.reduce_sum(look_up(table, "other")[0]) + bias
    step = sgd("v1").minimize(loss, var_list=variables, grad_loss=tf.constant(3.0))
    session.run(v1.global_variables_initializer())
    session.run(step)
    assert session.run(table.lookup([3, -4])).tolist() == [[-6], [-3]]
    assert session.run(unused.size()) == 0


def test_a_tape_in_a_graph_sees_a_wrapper_that_is_read(session):
    table = de.get_variable("table")
    _, wrapper = look_up(table)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(wrapper)
    session.run(sgd("v1").apply_gradients([(tape.gradient(loss, wrapper), wrapper)]))
    assert session.run(table.lookup([3, -4])).tolist() == [[-2], [-1]]


def test_a_layer_that_is_thawed_in_a_graph_trains(session):
    layer = de.keras.layers.Embedding(1, initializer="zeros", name="rows", trainable=False)
    layer.trainable = True
    session.run(sgd("v1").minimize(tf.reduce_sum(layer(IDS)), var_list=layer.trainable_variables))
    assert session.run(layer.params.lookup(3)) == -2


def eagerly(function):
    return function


def traced(function):
    return tf.function(function, autograph=False)


@pytest.mark.parametrize("use", ["earlier rows", "two new lookups"])
@pytest.mark.parametrize("way", [eagerly, traced])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_gradient_that_is_gone_is_refused(kind, way, use):
    table, bias, optimizer = de.Variable(name="table"), tf.Variable(0.0), sgd(kind)

    def step():
        rows, wrapper = look_up(table)
        optimizer.minimize(
            lambda: tf.reduce_sum(USES[use](table, rows, wrapper)) + bias, var_list=[wrapper, bias]
        )

    with pytest.raises(ValueError, match="'table' is among the variables to train and the loss"):
        way(step)()
    assert bias.numpy() == 0


@pytest.mark.parametrize("way", [eagerly, traced])
@pytest.mark.parametrize("kind", ["v1", "legacy", "keras"])
def test_tables_that_are_unused_or_left_out_stay_as_they_are(kind, way):
    unused, left_out, trained = (de.Variable(name=name) for name in "abc")
    bias, optimizer = tf.Variable(0.0), sgd(kind)
    earlier = [look_up(table) for table in (unused, trained)]

    def loss():
        rows = de.embedding_lookup(left_out, IDS) + look_up(trained)[0]
        return tf.reduce_sum(rows + tf.stop_gradient(earlier[0][0]) + earlier[1][0]) + bias

    way(lambda: optimizer.minimize(loss, var_list=[earlier[0][1], earlier[1][1], bias]) and None)()
    assert [unused.size(), left_out.size(), trained.lookup(3), bias.numpy()] == [0, 0, -2, -1]


def test_autograph_still_converts_the_loss():
    layer = de.keras.layers.Embedding(1, initializer="zeros", name="rows")
    optimizer = sgd()

    def loss():
        total = tf.reduce_sum(layer(IDS))
        return total if total < 1 else -total

    @tf.function
    def step():
        variables = layer.trainable_variables
        optimizer.apply_gradients(optimizer.compute_gradients(lambda: loss(), variables))

    step()
    assert layer.params.lookup(3) == -2


def tape_step(optimizer, loss, variables):
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(loss())
    optimizer.apply_gradients(zip(tape.gradient(value, variables()), variables()))


@pytest.mark.parametrize("kind", ["v1", "keras", "scaled keras"])
def test_a_tape_with_the_wrapper_of_another_lookup_is_refused(kind):
    table, bias = de.Variable(), tf.Variable(0.0)
    _, wrapper = look_up(table)
    with pytest.raises(ValueError, match="under the name of the lookup that gave the wrapper"):
        tape_step(sgd(kind), lambda: look_up(table, "other")[0] + bias, lambda: [wrapper, bias])


def test_a_listed_table_that_cannot_have_a_gradient_is_refused():
    def step(table):
        bias = tf.Variable(0.0)
        tape_step(sgd(), lambda: look_up(table)[0] + bias, lambda: [look_up(table)[1], bias])

    with pytest.raises(ValueError, match="made with trainable=False"):
        step(de.Variable(trainable=False))
    de.enable_inference_mode()
    try:
        with pytest.raises(ValueError, match=r"Call enable_train_mode\(\)"):
            step(de.Variable())
    finally:
        de.enable_train_mode()


class OwnLookup(tf.keras.layers.Layer):
    def __init__(self, keeps_wrapper=False, **kwargs):
        super().__init__(**kwargs)
        self.table, self.keeps_wrapper = de.Variable(name="table", initializer=1.0), keeps_wrapper

    def call(self, ids):
        if not self.keeps_wrapper:
            return de.embedding_lookup(self.table, ids, name="rows")
        rows, self.wrapper = de.embedding_lookup(self.table, ids, return_trainable=True)
        return rows


def rows_after_fit(layer):
    ids = tf.keras.Input([], dtype=tf.int64)
    model = tf.keras.Model(ids, tf.keras.layers.Dense(1)(layer(ids)))
    model.compile(sgd(), "mse")
    model.train_on_batch(tf.constant(IDS, tf.int64), tf.ones([3, 1]))
    return layer.table.size()


def test_keras_trains_the_table_of_a_custom_layer_or_says_how_to():
    with pytest.raises(ValueError, match="OwnLookup looks up the dynamic table 'table', but"):
        rows_after_fit(OwnLookup())
    assert rows_after_fit(OwnLookup(keeps_wrapper=True)) == 2
    assert rows_after_fit(OwnLookup(trainable=False)) == 0


@pytest.mark.parametrize("way", [eagerly, traced])
def test_a_modules_variables_without_its_table_are_refused(way):
    class Model(tf.Module):
        def __init__(self):
            self.table, self.bias = de.Variable(), tf.Variable(0.0)

        def __call__(self):
            return de.embedding_lookup(self.table, IDS, name="rows") + self.bias

    model = Model()
    with pytest.raises(ValueError, match="trainable_variables leave the table out"):
        tape_step(sgd(), way(model.__call__), lambda: model.trainable_variables)
    # The table may have an optimizer of its own.
    wrapper = model.table.get_trainable_by_name("rows")
    tape_step(sgd(), model, lambda: model.trainable_variables)
    tape_step(sgd(), model, lambda: [wrapper])
    assert [model.bias.numpy(), model.table.lookup(3)] == [-3, -2]


def test_a_function_trains_the_table_of_that_name():
    table, optimizer = de.get_variable("table"), sgd()

    @traced
    def step():
        same = de.get_variable("table")
        tape_step(optimizer, lambda: look_up(same)[0], lambda: [same.get_trainable_by_name("rows")])

    step()
    assert table.lookup(3) == -2
