"""TensorFlow's ops, under the names of TFRA's GPU kernels for them."""

import tensorflow.compat.v1 as tf

__all__ = ["sparse_fill_empty_rows", "sparse_reshape", "sparse_segment_sum"]

sparse_fill_empty_rows = tf.sparse.fill_empty_rows
sparse_reshape = tf.sparse.reshape
sparse_segment_sum = tf.sparse.segment_sum
