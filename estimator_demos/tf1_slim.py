"""A click model as people wrote it for TensorFlow 1.x, with tf.contrib.slim.

It makes up its own data: users and items have hidden tastes, and a click is a match of the two.
"""

from __future__ import annotations

import tempfile

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim

tf.app.flags.DEFINE_string("train_dir", None, "Where checkpoints go. Default: a temporary folder.")
tf.app.flags.DEFINE_integer("steps", 600, "The global step at which training stops.")
tf.app.flags.DEFINE_integer("hash_buckets", 20000, "Rows of the embedding table.")
FLAGS = tf.app.flags.FLAGS

USERS = 200
ITEMS = 100
EMBEDDING_SIZE = 8


def make_clicks(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of user and item names, and whether the user clicked."""
    tastes = np.random.RandomState(0).normal(size=(USERS + ITEMS, 2))
    random = np.random.RandomState(seed)
    users, items = random.randint(USERS, size=count), random.randint(ITEMS, size=count)
    match = np.sum(tastes[users] * tastes[USERS + items], axis=1)
    names = [(f"user_{user}", f"item_{item}") for user, item in zip(users, items)]
    return np.array(names), (match + random.normal(scale=0.2, size=count) > 0).astype(np.float32)


def click_logits(names: tf.Tensor, is_training: bool) -> tf.Tensor:
    partitioner = tf.min_max_variable_partitioner(max_partitions=4, min_slice_size=64 << 10)
    table = tf.get_variable(
        "embeddings",
        [FLAGS.hash_buckets, EMBEDDING_SIZE],
        initializer=tf.truncated_normal_initializer(stddev=0.05),
        partitioner=partitioner,
    )
    ids = tf.string_to_hash_bucket_fast(names, FLAGS.hash_buckets)
    user, item = tf.unstack(tf.nn.embedding_lookup(table, ids), num=2, axis=1)

    with slim.arg_scope([slim.fully_connected], weights_regularizer=slim.l2_regularizer(1e-4)):
        net = slim.stack(
            tf.concat([user, item, user * item], axis=1),
            slim.fully_connected,
            [32, 16],
            normalizer_fn=slim.batch_norm,
            normalizer_params={"is_training": is_training, "decay": 0.9},
            scope="hidden",
        )
        return tf.squeeze(slim.fully_connected(net, 1, activation_fn=None, scope="logits"), 1)


def train(train_dir: str) -> float:
    tf.set_random_seed(1)
    dataset = tf.data.Dataset.from_tensor_slices(make_clicks(30000, seed=1)).repeat().batch(256)
    names, clicks = dataset.make_one_shot_iterator().get_next()
    tf.losses.sigmoid_cross_entropy(clicks, click_logits(names, is_training=True))
    train_op = slim.learning.create_train_op(
        tf.losses.get_total_loss(), tf.train.AdamOptimizer(0.01), clip_gradient_norm=5.0
    )
    return slim.learning.train(
        train_op, train_dir, number_of_steps=FLAGS.steps, log_every_n_steps=100
    )


def evaluate(train_dir: str) -> float:
    names, clicks = make_clicks(5000, seed=2)
    scores = tf.sigmoid(click_logits(tf.constant(names), is_training=False))
    auc, update_auc = slim.metrics.streaming_auc(scores, tf.constant(clicks))
    checkpoint = tf.train.latest_checkpoint(train_dir)
    return slim.evaluation.evaluate_once(
        "", checkpoint, train_dir, eval_op=update_auc, final_op=auc
    )


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        train_dir = FLAGS.train_dir or scratch
        with tf.Graph().as_default():
            loss = train(train_dir)
        with tf.Graph().as_default():
            auc = evaluate(train_dir)
    print(f"loss {loss:.4f}")
    print(f"auc {auc:.4f}")


if __name__ == "__main__":
    tf.app.run()
