"""Writes the model directory that a conversion gives, whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import partitions
from tfra_compat.checkpoints.saved_table import BASES_FOLDER, Checkpoint
from tfra_compat.checkpoints.state_file import STATE_FILE, write_state

_BYTES_PER_FILE = 64 << 20


@contextlib.contextmanager
def writing(source: Checkpoint, folder: str) -> Iterator[partitions.Writer]:
    """Yields a checkpoint of the source's name in the empty `folder`. A failure leaves it empty."""
    name = os.path.basename(source.prefix)
    output = partitions.Writer(os.path.join(folder, name), _BYTES_PER_FILE)
    try:
        yield output
        output.finish()
        if tf.io.gfile.exists(source.prefix + ".meta"):
            tf.io.gfile.copy(source.prefix + ".meta", output.prefix + ".meta")
        # Last, so that an interrupted conversion is not taken for a model.
        write_state(folder, name)
    except BaseException:
        _remove_own_files(folder, name)
        raise


def _remove_own_files(folder: str, name: str) -> None:
    for entry in tf.io.gfile.listdir(folder):
        path = os.path.join(folder, entry)
        if entry.startswith(name) or entry.rstrip("/") in (STATE_FILE, BASES_FOLDER):
            (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)
