"""Estimator's exports: canned models on parsed Examples, with sparse and weighted columns."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import assert_close, assert_decisions, fresh_graph
from harness.exports import as_arrays, lookups_of, nodes_of, read_export, variables_of
from tensorflow_estimator.python.estimator.canned.saved_model_estimator import SavedModelEstimator

columns = tf.feature_column
_DEEP = "dnn/input_from_feature_columns/input_layer"
BY_WORD = [f"{_DEEP}/tags_weighted_by_scores_embedding/embedding_weights"]
BY_WORD += [f"{_DEEP}/city_embedding/embedding_weights", "linear/linear_model/user/weights"]
OTHERS = ["linear/linear_model/city_X_user/weights"]


def examples(numbers):
    def feature(values):
        if values and isinstance(values[0], float):
            return tf.train.Feature(float_list={"value": values})
        return tf.train.Feature(bytes_list={"value": [each.encode() for each in values]})

    def example(number):
        tags = range(number % 3)
        values = {
            "user": [f"user {number}"],
            "city": [["Oslo", "Lima", "Pune"][number % 3]],
            "tags": [f"tag {number + each}" for each in tags],
            "scores": [0.5 + each for each in tags],
        }
        features = {key: feature(each) for key, each in values.items() if each}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    return np.array([example(number) for number in numbers], object)


class Model:
    def __init__(self, folder, warm_start_from=None):
        cities = folder.parent / "cities.txt"
        cities.write_text("Oslo\nLima\n")
        user = columns.categorical_column_with_hash_bucket("user", 50)
        city = columns.categorical_column_with_vocabulary_file("city", str(cities), 2, 1)
        tags = columns.weighted_categorical_column(
            columns.categorical_column_with_hash_bucket("tags", 20_011), "scores"
        )
        wide = [user, columns.crossed_column([city, "user"], 1000)]
        deep = [columns.embedding_column(tags, 4), columns.embedding_column(city, 2)]
        self.spec = columns.make_parse_example_spec(wide + deep)
        self.receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(self.spec)
        self.estimator = tf.estimator.DNNLinearCombinedClassifier(
            str(folder),
            wide,
            dnn_feature_columns=deep,
            dnn_hidden_units=[3],
            input_layer_partitioner=tf.fixed_size_partitioner(2),
            config=tf.estimator.RunConfig(tf_random_seed=1, save_summary_steps=0),
            warm_start_from=warm_start_from,
        )

    def inputs(self, numbers):
        def input_fn():
            data = tf.data.Dataset.from_tensors((examples(numbers), np.array(numbers) % 2))
            return data.map(lambda text, labels: (tf.parse_example(text, self.spec), labels))

        return input_fn

    def predict(self, numbers, hooks=()):
        batches = self.estimator.predict(
            self.inputs(numbers), ["logits"], hooks, yield_single_examples=False
        )
        return list(batches)[0]["logits"]  # noqa: RUF015


class Decisions(tf.train.SessionRunHook):
    def __init__(self, **decisions):
        self._decisions = decisions

    def after_create_session(self, session, coord):
        assert_decisions(graph=session.graph, **self._decisions)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A static model, and its export."""
    folder = tmp_path_factory.mktemp("stock")
    with fresh_graph():
        model = Model(folder / "model")
        model.estimator.train(model.inputs(range(40)))
        return model, model.estimator.export_saved_model(str(folder / "export"), model.receiver)


@pytest.mark.parametrize("form", [contextlib.nullcontext, as_arrays])
def test_a_static_checkpoint_exports_as_on_stock(form, stock, consumer, tmp_path):
    model, stock_export = stock
    with fresh_graph({}), form():
        exported = model.estimator.export_saved_model(str(tmp_path), model.receiver)
    if form is as_arrays:
        assert sum(name.endswith("/.SERVING/rows") for name in variables_of(exported)) == 4
    else:
        assert variables_of(exported) == variables_of(stock_export)
        assert lookups_of(exported) == lookups_of(stock_export)

    [meta], [stock_meta] = (read_export(each).meta_graphs for each in (exported, stock_export))
    assert meta.signature_def == stock_meta.signature_def
    assert meta.meta_info_def.tags == stock_meta.meta_info_def.tags
    assert not any(
        op.name.startswith("TfraCompat") for op in meta.meta_info_def.stripped_op_list.op
    )
    requests = [{"inputs": examples(range(20, 60))}]
    assert_close(consumer.v1_loader(exported, requests), consumer.v1_loader(stock_export, requests))


def test_an_exporter_serves_what_the_estimator_predicts(stock, consumer, tmp_path):
    numbers = range(100)
    with fresh_graph({}):
        model = Model(tmp_path / "model", warm_start_from=stock[0].estimator.model_dir)
        decisions = Decisions(dynamic=OTHERS, collision_free=BY_WORD)
        model.estimator.train(model.inputs(range(30, 70)), [decisions])
        expected = model.predict(numbers, [decisions])
        exporter = tf.estimator.LatestExporter("latest", model.receiver)
        exported = exporter.export(model.estimator, str(tmp_path / "export"), None, {}, True)
    (tmp_path / "cities.txt").unlink()

    assert not any(node.op.startswith("TfraCompat") for node in nodes_of(exported))
    requests = [{"examples": examples(each)} for each in (numbers, numbers[:1], numbers[:17])]
    for route in (consumer.v1_loader, consumer.v2_loader, consumer.threads):
        for answer in route(exported, requests, "predict"):
            assert_close(answer["logits"], expected[: len(answer["logits"])])


def custom_estimator(folder):
    """It looks rows up when it trains and evaluates, and multiplies them all to predict."""

    def model_fn(features, labels, mode):
        table = tf.get_variable("table", [7, 2], partitioner=tf.fixed_size_partitioner(2))
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, tf.matmul(tf.one_hot(features["id"], 7), table))
        rows = tf.nn.embedding_lookup(table, features["id"], "div")
        loss = tf.losses.mean_squared_error(labels, tf.reduce_sum(rows, 1))
        step = tf.train.AdagradOptimizer(1.0).minimize(loss, tf.train.get_global_step())
        is_training = mode == tf.estimator.ModeKeys.TRAIN
        return tf.estimator.EstimatorSpec(mode, {"rows": rows}, loss, step if is_training else None)

    estimator = tf.estimator.Estimator(model_fn, str(folder))
    inputs = lambda: ({"id": tf.constant([1, 5])}, tf.constant([1.0, -1.0]))  # noqa: E731
    estimator.train(inputs, [Decisions(dynamic=["table"])], steps=2)
    return estimator


def serving_receiver():
    features = {"id": tf.placeholder(tf.int64, [None])}
    return tf.estimator.export.ServingInputReceiver(features, features)


def supervised_receiver():
    features, labels = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [None])
    return tf.estimator.experimental.build_raw_supervised_input_receiver_fn(
        {"id": features}, {"label": labels}
    )()


def labelled_receiver():
    receiver = supervised_receiver()
    return type(receiver)(receiver.features, receiver.labels["label"], receiver.receiver_tensors)


def test_several_modes_and_a_static_variable_that_reads_a_table(consumer, tmp_path):
    modes, ids = tf.estimator.ModeKeys, np.arange(7)
    with fresh_graph({}):
        estimator = custom_estimator(tmp_path / "model")
        export = estimator.experimental_export_all_saved_models
        alone = export(str(tmp_path / "alone"), {modes.PREDICT: serving_receiver})
        receivers = {modes.PREDICT: serving_receiver, modes.EVAL: labelled_receiver}
        both = export(str(tmp_path / "both"), receivers)

        with as_arrays(), pytest.raises(ValueError, match=r"\['train'\] is a training graph"):
            export(str(tmp_path / "refused"), {**receivers, modes.TRAIN: labelled_receiver})
        assert list((tmp_path / "refused").iterdir()) == []

    [evaluated] = consumer.v1_loader(both, [{"id": ids, "label": ids}], "eval", ["eval"])
    for folder in (alone, both):
        [predicted] = consumer.v1_loader(folder, [{"id": ids}])
        assert_close(predicted["output"], evaluated["predictions/rows"])
    assert variables_of(alone)["table"] == [7, 2]


def test_an_export_of_complete_tables_trains_on(tmp_path):
    modes, losses = tf.estimator.ModeKeys, []
    batch = lambda: ({"id": tf.constant([1, 5], tf.int64)}, {"label": tf.ones(2)})  # noqa: E731
    with fresh_graph({}):
        estimator = custom_estimator(tmp_path / "model")
        receivers = dict.fromkeys([modes.TRAIN, modes.EVAL], labelled_receiver)
        folder = estimator.experimental_export_all_saved_models(str(tmp_path), receivers)
        estimator.train(lambda: (batch()[0], batch()[1]["label"]), steps=1)
        expected = estimator.evaluate(lambda: (batch()[0], batch()[1]["label"]), steps=1)["loss"]
    for install in (None, {}):
        with fresh_graph(install):
            loaded = SavedModelEstimator(folder, str(tmp_path / f"loaded_{install is None}"))
            losses.append(loaded.train(batch, steps=1).evaluate(batch, steps=1)["loss"])
    assert_close(losses, [expected] * 2)


def hashing_model_fn(features, labels, mode):
    """`users` loses its buckets and becomes arrays. `items` is complete."""
    users, items = tf.get_variable("users", [20, 4]), tf.get_variable("items", [30, 4])
    rows = tf.nn.embedding_lookup(users, tf.strings.to_hash_bucket_fast(features["user"], 20))
    scores = tf.reduce_sum(rows * tf.nn.embedding_lookup(items, features["item"]), 1)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"scores": scores})
    loss = tf.losses.mean_squared_error(labels, scores)
    step = tf.train.AdagradOptimizer(0.5).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def test_an_export_starts_other_estimators(tmp_path):
    features = {"user": np.array([f"user {n}" for n in range(60)]), "item": np.arange(60) % 30}

    def predictions(estimator):
        batches = lambda: tf.data.Dataset.from_tensors(features)  # noqa: E731
        return list(estimator.predict(batches, yield_single_examples=False))

    def receiver():
        inputs = {"user": tf.placeholder(tf.string, [60]), "item": tf.placeholder(tf.int64, [60])}
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    with fresh_graph({}):
        first = tf.estimator.Estimator(hashing_model_fn, str(tmp_path / "first"))
        first.train(
            lambda: tf.data.Dataset.from_tensors((features, np.arange(60) % 2)).repeat(3),
            [Decisions(dynamic=["items"], collision_free=["users"])],
        )
        folder = first.export_saved_model(str(tmp_path / "export"), receiver).decode()
        assert {"items", "users/.SERVING/rows"} <= variables_of(folder).keys()
        expected = predictions(first)
        second = tf.estimator.Estimator(
            hashing_model_fn, str(tmp_path / "second"), warm_start_from=folder
        )
        assert_close(predictions(second), expected)
    for install in (None, {}):
        with fresh_graph(install):
            assert_close(
                predictions(SavedModelEstimator(folder, str(tmp_path / "third"))), expected
            )
