"""The file that makes a folder with a checkpoint a model directory."""

from __future__ import annotations

import os

import tensorflow.compat.v1 as tf

STATE_FILE = "checkpoint"


def write_state(folder: str, name: str) -> None:
    # Given an absolute folder, TensorFlow leaves the name relative, so the model can be moved.
    state = tf.train.generate_checkpoint_state_proto(os.sep, name)
    with tf.io.gfile.GFile(os.path.join(folder, STATE_FILE), "w") as file:
        file.write(str(state))
