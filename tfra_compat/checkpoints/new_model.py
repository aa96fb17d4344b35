"""Writes the model directory that a conversion gives, whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import files, partitions
from tfra_compat.checkpoints.saved_table import BASES_FOLDER, Checkpoint
from tfra_compat.checkpoints.state_file import STATE_FILE, write_state


@contextlib.contextmanager
def writing(source: Checkpoint, folder: str) -> Iterator[partitions.Writer]:
    """Yields a checkpoint of the source's name in the empty `folder`. A failure leaves it empty."""
    name = os.path.basename(source.prefix)
    try:
        with partitions.Writer(os.path.join(folder, name)) as output:
            yield output
        if files.exists(source.prefix + ".meta"):
            files.copy(source.prefix + ".meta", output.prefix + ".meta")
        # Last, so that an interrupted conversion is not taken for a model.
        write_state(folder, name)
    except BaseException:
        with contextlib.suppress(tf.errors.OpError):
            _remove_own_files(folder, name)
        raise


def _remove_own_files(folder: str, name: str) -> None:
    for entry in files.entries(folder):
        if entry.startswith(name) or entry in (STATE_FILE, BASES_FOLDER):
            files.clean_up(os.path.join(folder, entry))
