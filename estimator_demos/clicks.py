"""Predicts clicks on made-up items, alone or as one task of the cluster that TF_CONFIG describes.

An ordinary feature-column program. Its 2,000 items share 100 hash buckets.
"""

import json

import tensorflow.compat.v1 as tf
from absl import app, flags

flags.DEFINE_string("model_dir", None, "Shared by all tasks.", required=True)
flags.DEFINE_integer("train_steps", 10000, "Steps of all trainers together.", lower_bound=1)
FLAGS = flags.FLAGS

ITEMS, BUCKETS, BATCH_SIZE = 2000, 100, 256


def input_fn():
    def with_clicks(items):
        chance = tf.cast(items % 10, tf.float32) / 9
        return {"item": tf.as_string(items)}, tf.random_uniform([BATCH_SIZE]) < chance

    items = tf.data.Dataset.range(ITEMS).shuffle(ITEMS).repeat()
    return items.batch(BATCH_SIZE, drop_remainder=True).map(with_clicks).prefetch(2)


def main(_):
    config = tf.estimator.RunConfig(FLAGS.model_dir, save_checkpoints_secs=10)
    item = tf.feature_column.categorical_column_with_hash_bucket("item", BUCKETS)
    estimator = tf.estimator.DNNClassifier(
        hidden_units=[16],
        feature_columns=[tf.feature_column.embedding_column(item, 8)],
        input_layer_partitioner=tf.min_max_variable_partitioner(
            config.num_ps_replicas, min_slice_size=1
        ),
        config=config,
    )
    tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_fn, FLAGS.train_steps),
        tf.estimator.EvalSpec(input_fn, start_delay_secs=0, throttle_secs=2),
    )
    if config.task_type == "evaluator" or not config.cluster_spec:
        metrics = estimator.evaluate(input_fn, steps=100)
        print(json.dumps({name: value.item() for name, value in metrics.items()}))


if __name__ == "__main__":
    app.run(main)
