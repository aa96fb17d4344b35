"""Counts the rows of the model's tables in a dynamic checkpoint."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

import tfra_compat
from estimator_demos.movielens_demo.training import TABLES


def count(model_flags: list[str]) -> dict[str, int]:
    """Restores the latest checkpoint of the run that `model_flags` describe."""
    # TensorFlow is imported late: a child's peak memory starts from its parent's.
    with _stderr_shown_only_on_failure():
        import tensorflow.compat.v1 as tf

        from estimator_demos import movielens

        tfra_compat.install()
        movielens.FLAGS(["movielens.py", *model_flags])
        with tf.Graph().as_default():
            features = {name: tf.placeholder(tf.string, [None]) for name in ("user", "movie")}
            movielens.model_fn(features, None, tf.estimator.ModeKeys.PREDICT)
            with tf.variable_scope(tf.get_variable_scope(), reuse=True):
                sizes = {name: tfra_compat.table(tf.get_variable(name)).size() for name in TABLES}
            saver = tf.train.Saver()
            with tf.Session() as session:
                saver.restore(session, tf.train.latest_checkpoint(movielens.FLAGS.model_dir))
                return {name: int(size) for name, size in session.run(sizes).items()}


@contextlib.contextmanager
def _stderr_shown_only_on_failure() -> Iterator[None]:
    """Hides TensorFlow's start-up notices, some of which ignore its log level."""
    stderr = sys.stderr.fileno()
    original = os.dup(stderr)
    with tempfile.TemporaryFile() as hidden:
        os.dup2(hidden.fileno(), stderr)
        try:
            yield
        except Exception:
            hidden.seek(0)
            os.write(original, hidden.read())
            raise
        finally:
            os.dup2(original, stderr)
            os.close(original)
