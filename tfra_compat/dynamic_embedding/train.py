"""Savers that all of Horovod's ranks call with one path. Without Horovod they are TensorFlow's."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat.dynamic_embedding import horovod, joint_saves

__all__ = ["Checkpoint", "DECheckpoint", "DEHvdSaver"]


class DECheckpoint(tf.train.Checkpoint):
    """Saves rank 0's variables, and the rows of all ranks. `CheckpointManager` takes it too."""

    def _write(self, file_prefix: Any, options: Any = None, *args: Any, **kwargs: Any) -> Any:
        write = super()._write
        return joint_saves.save(
            self, file_prefix, lambda prefix: write(prefix, options, *args, **kwargs), options
        )

    def restore(self, save_path: Any, options: Any = None) -> Any:
        return super().restore(joint_saves.path_to_restore(self, save_path), options)


Checkpoint = DECheckpoint


class DEHvdSaver(tf.compat.v1.train.Saver):
    """Saves on rank 0 only. In a v1 graph, no table is divided between ranks."""

    def save(self, *args: Any, **kwargs: Any) -> Any:
        hvd = horovod.with_several_ranks()
        return None if hvd and hvd.rank() else super().save(*args, **kwargs)
