"""Serves exports from C, on a TensorFlow that was built apart. `make test-c-api` runs this."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from harness import (
    DIM,
    assert_close,
    assert_decisions,
    fresh_graph,
    initialized_session,
    loss_of,
    make_table,
    minimize,
)
from harness.exports import read_export, simple_save

from tfra_compat import TableOptions

PROGRAM = Path(__file__).parents[3] / "build/serve"


def serve_from_c(folder, strings, signature="serving_default", output="rows"):
    signature = read_export(folder).meta_graphs[0].signature_def[signature]
    [given] = signature.inputs.values()
    ops = [info.name.removesuffix(":0") for info in (given, signature.outputs[output])]
    request = b"".join(struct.pack("I", len(each)) + each for each in strings)
    answer = subprocess.run([PROGRAM, folder, *ops], input=request, capture_output=True)
    assert answer.returncode == 0, answer.stderr.decode()
    return np.frombuffer(answer.stdout, np.float32).reshape(len(strings), -1)


@pytest.mark.parametrize("export_dtype", [None, "float16", "bfloat16", "int8"])
def test_trained_and_unseen_words(export_dtype, consumer, tmp_path):
    words = [b"word %d" % number for number in range(500)]
    with fresh_graph({"tables": {"table": TableOptions(export_dtype=export_dtype)}}):
        keys = tf.placeholder(tf.string, [None])
        ids = tf.strings.to_hash_bucket_fast(keys, 10**9)
        rows = tf.nn.embedding_lookup(make_table(shape=[10**9, DIM]), ids)
        step = minimize(loss_of(rows))
        with initialized_session() as session:
            session.run(step, {keys: words[:300]})
            assert_decisions(collision_free=["table"])
            expected = session.run(rows, {keys: words})
            simple_save(session, tmp_path, {"keys": keys}, {"rows": rows})
    if export_dtype:
        expected = consumer.v1_loader(tmp_path, [{"keys": words}])[0]["rows"]
    np.testing.assert_array_equal(serve_from_c(tmp_path, words), expected)


def example(number):
    proto = tf.train.Example()
    city = [b"Oslo", b"Lima", b"Pune"][number % 3]
    for key, value in (("user", b"user %d" % number), ("city", city)):
        proto.features.feature[key].bytes_list.value.append(value)
    return proto.SerializeToString()


def test_a_canned_estimator_with_an_asset(tmp_path):
    (tmp_path / "cities.txt").write_text("Oslo\nLima\n")
    columns = tf.feature_column
    wide = [
        columns.categorical_column_with_hash_bucket("user", 100_003),
        columns.categorical_column_with_vocabulary_file("city", f"{tmp_path}/cities.txt", 2, 1),
    ]
    spec = columns.make_parse_example_spec(wide)
    examples = [example(number) for number in range(60)]

    def inputs(count):
        return lambda: (tf.parse_example(examples[:count], spec), tf.range(count) % 2)

    class Check(tf.train.SessionRunHook):
        def begin(self):
            names = [f"linear/linear_model/{name}/weights" for name in ("city", "user")]
            assert_decisions(collision_free=names)

    with fresh_graph({}):
        estimator = tf.estimator.LinearClassifier(wide, str(tmp_path / "model"))
        estimator.train(inputs(40), [Check()], steps=3)
        expected = next(estimator.predict(inputs(60), yield_single_examples=False))["logits"]
        receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
        folder = estimator.export_saved_model(str(tmp_path / "export"), receiver)
    assert_close(serve_from_c(folder, examples, "predict", "logits"), expected)
