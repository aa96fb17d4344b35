"""The ways in which models turn values into rows. Each takes a vector of decimal strings.

A form is given its hash and the number of buckets, so that the same code also builds the oracle:
`one_to_one` with a bucket for every value, which has no collisions.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow.compat.v1 as tf


def number(words):
    return tf.strings.to_number(words, tf.int64)


def string_hash(words, n):
    return tf.strings.to_hash_bucket_fast(words, n)


def modulo(words, n):
    # Spread out, so that values differ in more than their lowest bits.
    return (number(words) * 1_000_003 - 7) % n


def one_to_one(words, n):
    return number(words)


def _is_real(words):
    return tf.not_equal(number(words) % 5, 2)


def _hour(words):
    """Plain ids, below 2, of which the graph shows no bound."""
    return number(tf.as_string(number(words) // 3 % 2))


def padding_offset(words, bucket, n):
    return bucket(words, n) + 1


def times_a_mask(words, bucket, n):
    return (bucket(words, n) + 1) * tf.cast(_is_real(words), tf.int64)


def times_a_given_mask(words, bucket, n):
    return _hour(words) * (1 + bucket(words, n))


def under_where(words, bucket, n):
    """As Keras's Hashing layer does it."""
    ids = bucket(words, n)
    ids += tf.ones_like(ids)
    return tf.where(_is_real(words), ids, tf.zeros_like(ids))


def clamped_padding(words, bucket, n):
    padded = tf.where_v2(_is_real(words), bucket(words, n) + 1, tf.constant(-1, tf.int64))
    return tf.maximum(padded, 0)


def spare_rows(words, bucket, n):
    return bucket(words, n)


def int32_arithmetic(words, bucket, n):
    return (tf.cast(bucket(words, n), tf.int32) + 1) * tf.cast(_is_real(words), tf.int32)


def from_the_last_row(words, bucket, n):
    return 2 * n - bucket(words, n) * 2


def stacked_fields(words, bucket, n):
    return tf.stack([bucket(words, n), n + bucket(words[::-1], n), n + n + _hour(words)], 1)


def offsets_by_column(words, bucket, n):
    fields = tf.stack([_hour(words), bucket(words, n), bucket(words[::-1], n)], 1)
    return fields + tf.cumsum(tf.constant([2, n, n], tf.int64), exclusive=True)


def concatenated_fields(words, bucket, n):
    both = bucket(tf.reshape(tf.stack([words, words[::-1]], 1), [-1, 2]), n)
    fields = tf.concat([both, tf.reshape(_hour(words), [-1, 1])], 1)
    return fields + tf.constant([[0, n, 2 * n]], tf.int64)


def offset_by_example(words, bucket, n):
    return bucket(words, n) + tf.gather(tf.constant([0, n], tf.int64), _hour(words))


def after_a_vocabulary(words, bucket, n):
    """As TensorFlow's lookup tables do it."""
    with tf.init_scope():
        known = tf.lookup.KeyValueTensorInitializer(["3", "8"], tf.range(2, dtype=tf.int64))
        table = tf.lookup.StaticHashTable(known, -1)
    ids = table.lookup(words)
    return tf.where_v2(tf.not_equal(ids, -1), ids, bucket(words, n) + table.size())


def from_a_function(words, bucket, n):
    return tf.function(lambda each: times_a_mask(each, bucket, n), autograph=False)(words)


def through_a_function(words, bucket, n):
    return tf.function(lambda ids: tf.cast(ids, tf.int32) + 1, autograph=False)(bucket(words, n))


def from_a_branch(words, bucket, n):
    ids = bucket(words, n)
    return tf.cond(tf.size(words) > 8, lambda: ids + 1, lambda: bucket(words, n) + 1)


def around_a_loop(words, bucket, n):
    def roll(count, ids):
        return count + 1, tf.roll(ids, 1, 0)

    return tf.while_loop(lambda count, _: count < 3, roll, (0, bucket(words, n) + 1))[1]


class Form(NamedTuple):
    ids: Callable
    # The table has `hashes * n + other_rows` rows.
    hashes: int = 1
    other_rows: int = 1

    def rows(self, n):
        return self.hashes * n + self.other_rows


FORMS = {
    form.ids.__name__: form
    for form in [
        Form(padding_offset),
        Form(times_a_mask),
        Form(times_a_given_mask),
        Form(under_where),
        Form(clamped_padding),
        Form(spare_rows, other_rows=3),
        Form(int32_arithmetic),
        Form(from_the_last_row, 2),
        Form(stacked_fields, 2, 2),
        Form(offsets_by_column, 2, 2),
        Form(concatenated_fields, 2, 2),
        Form(offset_by_example, 2, 0),
        Form(after_a_vocabulary, 1, 2),
        Form(from_a_function),
        Form(through_a_function),
        Form(from_a_branch),
        Form(around_a_loop),
    ]
}
