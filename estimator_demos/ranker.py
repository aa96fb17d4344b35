"""Ranks made-up items with a hand-written DeepFM that attends to each user's history.

It builds its ids as production rankers do. Several fields share one table, each at its own offset.
The history shares the item's table, whose row 0 is for padding. All tables are under an L2 penalty.
Its 1,000 users and 2,000 items share a tenth as many hash buckets.
"""

import json

import tensorflow.compat.v1 as tf
from absl import app, flags

flags.DEFINE_string("model_dir", None, "Training resumes from here.", required=True)
flags.DEFINE_integer("train_steps", 2000, "Steps to add to the checkpoint's.", lower_bound=1)
flags.DEFINE_string("export_dir", None, "Where to write a SavedModel, if anywhere.")
FLAGS = flags.FLAGS

USERS, ITEMS, SHOPS, HOURS, MAX_HISTORY = 1000, 2000, 200, 24, 8
USER_BUCKETS, ITEM_BUCKETS, SHOP_BUCKETS = 100, 200, 20
BATCH_SIZE, DIM, L2 = 256, 8, 1e-5


def input_fn(first_batch):
    def batch(number):
        def draw(stream, limit, *shape):
            seed = tf.stack([number, stream])
            return tf.random.stateless_uniform([BATCH_SIZE, *shape], seed, 0, limit, tf.int64)

        user, item, hour = draw(0, USERS), draw(1, ITEMS), draw(2, HOURS)
        is_seen = tf.sequence_mask(draw(3, MAX_HISTORY + 1), MAX_HISTORY)
        features = {
            "user": tf.as_string(user),
            "item": tf.as_string(item),
            "shop": tf.as_string(item % SHOPS),
            "hour": hour,
            "history": tf.where_v2(is_seen, tf.as_string(draw(4, ITEMS, MAX_HISTORY)), ""),
        }
        percent = 5 + user % 5 * 10 + item % 7 * 7 + hour // 3
        return features, tf.cast(draw(5, 100) < percent, tf.float32)

    return tf.data.Dataset.range(first_batch, 2**62).map(batch).prefetch(2)


def table(name, *shape):
    return tf.get_variable(
        name,
        shape,
        initializer=tf.truncated_normal_initializer(stddev=0.01),
        regularizer=lambda weights: L2 * tf.nn.l2_loss(weights),
    )


def logits_of(features):
    hashed = tf.strings.to_hash_bucket_fast
    fields = tf.stack(
        [
            hashed(features["user"], USER_BUCKETS),
            USER_BUCKETS + hashed(features["shop"], SHOP_BUCKETS),
            USER_BUCKETS + SHOP_BUCKETS + features["hour"],
        ],
        axis=1,
    )
    item = hashed(features["item"], ITEM_BUCKETS) + 1
    is_seen = tf.not_equal(features["history"], "")
    history = (hashed(features["history"], ITEM_BUCKETS) + 1) * tf.cast(is_seen, tf.int64)

    field_rows, item_rows = USER_BUCKETS + SHOP_BUCKETS + HOURS, ITEM_BUCKETS + 1
    linear = tf.reduce_sum(tf.gather(table("field_weights", field_rows), fields), 1)
    linear += tf.gather(table("item_weights", item_rows), item)

    items = table("item_embeddings", item_rows, DIM)
    target = tf.nn.embedding_lookup(items, item)[:, None]
    seen = tf.nn.embedding_lookup(items, history)
    attention = tf.sigmoid(tf.reduce_sum(seen * target, 2)) * tf.cast(is_seen, tf.float32)
    interest = tf.reduce_mean(seen * attention[..., None], 1, keepdims=True)
    context = tf.nn.embedding_lookup(table("field_embeddings", field_rows, DIM), fields)
    vectors = tf.concat([context, target, interest], 1)

    pairs = tf.reduce_sum(tf.reduce_sum(vectors, 1) ** 2 - tf.reduce_sum(vectors**2, 1), 1) / 2
    flat = tf.reshape(vectors, [-1, 5 * DIM])
    hidden = tf.nn.relu(tf.matmul(flat, tf.get_variable("hidden", [5 * DIM, 16])))
    deep = tf.linalg.matvec(hidden, tf.get_variable("output", [16]))
    return linear + pairs + deep + tf.get_variable("bias", [], initializer=tf.zeros_initializer())


def model_fn(features, labels, mode):
    logits = logits_of(features)
    chance = tf.sigmoid(logits)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"chance": chance})
    loss = tf.losses.sigmoid_cross_entropy(labels, logits) + tf.losses.get_regularization_loss()
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"auc": tf.metrics.auc(labels, chance)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    step = tf.train.AdamOptimizer(0.005).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


def serving_input_fn():
    features = {name: tf.placeholder(tf.string, [None], name) for name in ("user", "item", "shop")}
    features["hour"] = tf.placeholder(tf.int64, [None], "hour")
    features["history"] = tf.placeholder(tf.string, [None, None], "history")
    return tf.estimator.export.ServingInputReceiver(features, features)


def main(_):
    config = tf.estimator.RunConfig(FLAGS.model_dir, tf_random_seed=1)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    estimator.train(lambda: input_fn(first_batch=100), steps=FLAGS.train_steps)
    metrics = estimator.evaluate(lambda: input_fn(first_batch=0), steps=100)
    if FLAGS.export_dir:
        estimator.export_saved_model(FLAGS.export_dir, serving_input_fn)
    print(json.dumps({name: value.item() for name, value in metrics.items()}))


if __name__ == "__main__":
    app.run(main)
