"""Predicts whether a user will give a movie four stars or more.

An ordinary Estimator program: ids are hashed into a fixed number of buckets, and the embeddings
are partitioned variables. The CSV files have a header, then `user,movie,rating` rows.
"""

import json

import tensorflow.compat.v1 as tf
from absl import app, flags

flags.DEFINE_string("train_data", None, "CSV file to train on.", required=True)
flags.DEFINE_string("eval_data", None, "CSV file to evaluate on.", required=True)
flags.DEFINE_string("model_dir", None, "Training resumes from here.", required=True)
flags.DEFINE_integer("train_steps", 10000, "Steps to add to the checkpoint's.", lower_bound=1)
flags.DEFINE_integer("batch_size", 128, "Ratings per step.", lower_bound=1)
flags.DEFINE_integer("buckets", 500, "Hash buckets for users, and for movies.", lower_bound=1)
flags.DEFINE_integer("dimension", 16, "Width of an embedding.", lower_bound=1)
flags.DEFINE_integer("max_partitions", 2, "Most partitions of a variable.", lower_bound=1)
flags.DEFINE_float("learning_rate", 0.5, "Adagrad's learning rate.")
flags.DEFINE_float("l2", 0.05, "Penalty on the embeddings in a batch.")
FLAGS = flags.FLAGS


def input_fn(path, training):
    def parse(lines):
        user, movie, rating = tf.io.decode_csv(lines, [[""], [""], [0.0]])
        return {"user": user, "movie": movie}, tf.cast(rating >= 4, tf.float32)

    lines = tf.data.TextLineDataset(path).skip(1)
    if training:
        lines = lines.cache().shuffle(100000).repeat()
    return lines.batch(FLAGS.batch_size).map(parse).prefetch(2)


def embed(name, strings):
    ids = tf.strings.to_hash_bucket_fast(strings, FLAGS.buckets)
    table = tf.get_variable(
        f"{name}_embeddings",
        [FLAGS.buckets, FLAGS.dimension],
        initializer=tf.truncated_normal_initializer(stddev=0.05),
        partitioner=tf.min_max_variable_partitioner(FLAGS.max_partitions, min_slice_size=8 << 10),
    )
    return tf.nn.embedding_lookup(table, ids)


def model_fn(features, labels, mode):
    user = embed("user", features["user"])
    movie = embed("movie", features["movie"])
    both = tf.concat([user, movie], axis=1)
    weights = tf.get_variable("weights", [2 * FLAGS.dimension])
    bias = tf.get_variable("bias", [], initializer=tf.zeros_initializer())
    logits = tf.reduce_sum(user * movie, axis=1) + tf.reduce_sum(both * weights, axis=1) + bias
    probabilities = tf.sigmoid(logits)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions=probabilities)

    loss = tf.losses.sigmoid_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"auc": tf.metrics.auc(labels, probabilities)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    loss += FLAGS.l2 * (tf.nn.l2_loss(both) / FLAGS.batch_size + 0.1 * tf.nn.l2_loss(weights))
    optimizer = tf.train.AdagradOptimizer(FLAGS.learning_rate)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def main(_):
    config = tf.estimator.RunConfig(tf_random_seed=1, log_step_count_steps=1000)
    estimator = tf.estimator.Estimator(model_fn, FLAGS.model_dir, config)
    estimator.train(lambda: input_fn(FLAGS.train_data, training=True), steps=FLAGS.train_steps)
    metrics = estimator.evaluate(lambda: input_fn(FLAGS.eval_data, training=False))
    print(json.dumps({name: value.item() for name, value in metrics.items()}))


if __name__ == "__main__":
    app.run(main)
