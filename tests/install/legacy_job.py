"""An Estimator program whose 100 items share 4 buckets. Only a swapped table tells them apart."""

import sys

import tensorflow.compat.v1 as tf


def input_fn():
    items = list(range(100))
    return {"item": tf.as_string(items)}, tf.constant(items) % 2


item = tf.feature_column.categorical_column_with_hash_bucket("item", 4)
estimator = tf.estimator.DNNClassifier(
    hidden_units=[16],
    feature_columns=[tf.feature_column.embedding_column(item, 8)],
    input_layer_partitioner=tf.min_max_variable_partitioner(2, min_slice_size=1),
    config=tf.estimator.RunConfig(sys.argv[1], tf_random_seed=1),
)
print(estimator.train(input_fn, steps=100).evaluate(input_fn, steps=1)["accuracy"])
