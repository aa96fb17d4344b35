"""Small programs to plan."""

import collections

import tensorflow.compat.v1 as tf

WORDS = [f"word {number}" for number in range(60)]


def hashed(words, buckets):
    return tf.strings.to_hash_bucket_fast(words, buckets)


def colliding_share(rows):
    """Of values that have these rows."""
    counts = collections.Counter(rows).values()
    return sum(count for count in counts if count > 1) / sum(counts)


def rows_of(words, buckets):
    with tf.Graph().as_default(), tf.Session() as session:
        return session.run(hashed(words, buckets)).tolist()


def session_program(model, optimizer=None, steps=1000, config=None):
    """`model` makes a loss of a batch of words. Ten batches have all the words."""

    def program():
        words = tf.placeholder(tf.string, [None])
        loss = model(words)
        step = (optimizer or tf.train.AdagradOptimizer(0.1)).minimize(loss)
        with tf.Session(config=config) as session:
            session.run([tf.global_variables_initializer(), tf.tables_initializer()])
            for number in range(steps):
                session.run([step, loss], {words: WORDS[number % 10 :: 10] + WORDS[:2]})

    return program


def lookup(name, ids, rows=40, **arguments):
    initializer = tf.random_normal_initializer(seed=1)
    table = tf.get_variable(name, [rows, 4], initializer=initializer, **arguments)
    return tf.nn.embedding_lookup(table, ids)


def one_table(words):
    return tf.nn.l2_loss(lookup("users", hashed(words, 40)) - 1)


def estimator(model_dir, rows_of_features, config=None):
    def model_fn(features, mode):
        rows = rows_of_features(features, mode)
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {"rows": rows})
        loss = tf.nn.l2_loss(rows - 1)
        step = tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    return tf.estimator.Estimator(model_fn, str(model_dir), config)


def endless_words():
    return tf.data.Dataset.from_tensor_slices({"word": WORDS}).shuffle(60).repeat().batch(10)


def receiver(name="word", dtype=tf.string):
    return tf.estimator.export.build_raw_serving_input_receiver_fn(
        {name: tf.placeholder(dtype, [None], name)}
    )
