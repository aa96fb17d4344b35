"""Follows a component through tf.data, and carries another one beside it."""
