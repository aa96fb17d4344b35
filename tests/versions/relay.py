"""One leg of a job that changes its TensorFlow as it goes: `relay.py FOLDER LEG`.

It writes down what it reads from the leg before, and what it leaves for the next.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfra_compat
from tfra_compat import dynamic_embedding as de

STEPS, LEGS, BUCKETS = 3, 3, 5
# More than there are buckets, and the last are never trained.
WORDS = [f"word {number}" for number in range(24)]
v1 = tf.compat.v1


def classifier(folder):
    word = tf.feature_column.categorical_column_with_hash_bucket("word", BUCKETS)
    return tf.estimator.DNNLinearCombinedClassifier(
        str(folder),
        linear_feature_columns=[word],
        dnn_feature_columns=[tf.feature_column.embedding_column(word, 4)],
        dnn_hidden_units=[3],
        dnn_activation_fn=tf.tanh,
        dnn_optimizer=lambda: tf.keras.optimizers.legacy.Adagrad(0.5),
    )


def train(estimator, legs):
    """Each leg meets some words of the one before, and some new ones."""
    numbers = np.repeat([np.arange(8) + 4 * leg for leg in legs], STEPS, axis=0)
    batches = {"word": np.take(WORDS, numbers)}, numbers % 2
    return estimator.train(lambda: tf.data.Dataset.from_tensor_slices(batches))


def predict(estimator):
    results = estimator.predict(lambda: tf.data.Dataset.from_tensors({"word": WORDS}))
    return [each["logits"].item() for each in results]


def export(estimator, folder):
    def receiver():
        features = {"word": v1.placeholder(tf.string, [None])}
        return tf.estimator.export.ServingInputReceiver(features, features)

    Path(estimator.export_saved_model(str(folder), receiver).decode()).rename(folder / "model")


def serve(folder):
    model = tf.saved_model.load(str(folder / "model"))
    signature = model.signatures["predict"]
    assert not [op for op in signature.graph.get_operations() if "TfraCompat" in op.type]
    return signature(word=tf.constant(WORDS))["logits"].numpy().ravel().tolist()


def add_to_explicit_table(folder, leg):
    """Adds a row under a string key, and returns all rows."""
    with tf.Graph().as_default(), v1.Session() as session:
        table = de.get_variable("explicit", tf.string, dim=2)
        saver = v1.train.Saver()
        if leg:
            saver.restore(session, str(folder / f"explicit-{leg - 1}"))
        session.run(table.upsert([f"leg {leg}"], [[leg, leg + 0.5]]))
        saver.save(session, str(folder / f"explicit-{leg}"))
        keys, rows = session.run(table.export())
    return {key.decode(): row.tolist() for key, row in zip(keys, rows)}


def main(folder, leg):
    tfra_compat.install(strict=True)
    estimator = classifier(folder / "job")
    results = {"version": tf.__version__, "explicit": add_to_explicit_table(folder, leg)}
    if leg:
        results["restored"] = predict(estimator)
    results["trained"] = predict(train(estimator, [leg]))
    export(estimator, folder / f"export-{leg}")
    if not leg:
        shutil.copytree(folder / "job", folder / "alone")
        v1.train.update_checkpoint_state(str(folder / "alone"), f"model.ckpt-{STEPS}")
        results["alone"] = predict(train(classifier(folder / "alone"), range(1, LEGS)))
    tfra_compat.uninstall()
    if leg:
        results["served"] = serve(folder / f"export-{leg - 1}")
    (folder / f"{leg}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
