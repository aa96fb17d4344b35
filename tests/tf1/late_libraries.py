"""TF1 source whose first import is from contrib, and which loads TF2 libraries afterwards."""

import json
import sys

import numpy as np
from tensorflow.contrib.layers import embedding_column, sparse_column_with_hash_bucket


def keras_prediction():
    from tensorflow.keras import Sequential
    from tensorflow.keras.layers import Dense

    return Sequential([Dense(1, kernel_initializer="ones")]).predict(np.array([[2.0]])).tolist()


def estimator_steps(model_dir):
    import tensorflow as tf

    def input_fn():
        return tf.data.Dataset.from_tensors(({"word": ["a", "b"]}, [0, 1])).repeat(3)

    estimator = tf.estimator.DNNEstimator(
        tf.contrib.estimator.binary_classification_head(),
        hidden_units=[2],
        feature_columns=[embedding_column(sparse_column_with_hash_bucket("word", 10), 2)],
        model_dir=model_dir,
    )
    return int(estimator.train(input_fn).evaluate(input_fn)["global_step"])


def tensorboard_tags(model_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(model_dir).Reload().Tags()["scalars"]


def main(model_dir):
    from tensorflow import __version__

    results = {
        "version": __version__,
        "keras": keras_prediction(),
        "estimator_steps": estimator_steps(model_dir),
        "tensorboard_has_loss": "loss" in tensorboard_tags(model_dir),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
