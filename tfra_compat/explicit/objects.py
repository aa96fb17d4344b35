"""A table's shards as one object of `tf.train.Checkpoint` and of SavedModels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from tfra_compat import internals
from tfra_compat.explicit.shard import WEIGHTS, Listing, Shard, restore_shards, save_shards


@internals.registration.register_serializable("tfra_compat", "Table")
class TrackedShards(internals.Trackable):
    """It is saved as a whole, so that any number of shards can restore it.

    All its slots go with it, because an optimizer usually declares them after the restore.

    Attributes:
      check_save: Is given the prefix before anything is written, and may raise. Tables that have
        the same check share one call.
      save_instead: Is given a prefix and the table's name in checkpoints, and writes a bundle there
        that takes the table's place.
      restore_from: Is given the same, and yields the prefix from which the table is restored.
    """

    check_save: Callable[[bytes], None] | None = None
    save_instead: Callable[[str, str], None] | None = None
    restore_from: Callable[[str, str], AbstractContextManager[str]] | None = None

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = tuple(shards)
        for shard in self.shards:
            self._track_trackable(shard, f"shard_{shard.spec.number}")

    def _deserialization_dependencies(self, children: Mapping[str, Any]) -> dict[str, Any]:
        return {name: child for name, child in children.items() if name.startswith("shard_")}

    @classmethod
    def _deserialize_from_proto(cls, dependencies: Mapping[str, Shard], **_: Any) -> TrackedShards:
        return cls(sorted(dependencies.values(), key=lambda shard: shard.spec.number))


def _name(path: str) -> str:
    return f"{path}/.ATTRIBUTES/TABLE"


def _listing(tables: Mapping[str, TrackedShards]) -> Listing:
    return [
        (shard, {WEIGHTS: _name(path)}) for path, table in tables.items() for shard in table.shards
    ]


def _refuse_v1_graph() -> None:
    # TensorFlow would build the restore op there, and never run it.
    if not tf.executing_eagerly() and not tf.inside_function():
        raise NotImplementedError(
            "In a v1 graph, tfra_compat's tables need a tf.train.Saver, not a tf.train.Checkpoint."
        )


def _checked(check: Callable[[bytes], None], prefix: tf.Tensor) -> tf.Tensor:
    def checked(value: bytes) -> bytes:
        check(value)
        return value

    return tf.reshape(tf.numpy_function(checked, [prefix], tf.string), [])


def _known(prefix: Any) -> str | None:
    """None in the functions of a SavedModel, where the prefix is an argument."""
    value = tf.get_static_value(prefix)
    return None if value is None else tf.compat.as_str(np.asarray(value).item())


def _save(trackables: Mapping[str, TrackedShards], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    _refuse_v1_graph()
    trackables = dict(trackables)
    written: list[tf.Tensor] = []
    for path, table in list(trackables.items()):
        if table.save_instead and (stem := _known(file_prefix)):
            prefix = f"{stem}-whole-{len(written):05}"
            with tf.init_scope():
                table.save_instead(prefix, _name(path))
            written.append(tf.constant(prefix))
            del trackables[path]
    for check in dict.fromkeys(table.check_save for table in trackables.values()):
        if check and tf.executing_eagerly():
            check(file_prefix.numpy())
        # A SavedModel cannot hold Python. Its own variables are saved by an eager call.
        elif check and not internals.is_exporting():
            file_prefix = _checked(check, file_prefix)
    return [*written, *save_shards(file_prefix, _listing(trackables), all_slots=True)]


def _restore(trackables: Mapping[str, TrackedShards], merged_prefix: tf.Tensor) -> None:
    _refuse_v1_graph()
    trackables = dict(trackables)
    for path, table in list(trackables.items()):
        if table.restore_from and (saved := _known(merged_prefix)):
            # At once, also while TensorFlow traces a restore: the prefix may not last.
            with tf.init_scope(), table.restore_from(saved, _name(path)) as prefix:
                restore_shards(prefix, _listing({path: table}), all_slots=True, resuming=True)
            del trackables[path]
    restore_shards(merged_prefix, _listing(trackables), all_slots=True, resuming=True)


internals.registration.register_checkpoint_saver(
    "tfra_compat",
    "Table",
    lambda table: isinstance(table, TrackedShards) and table.shards[0].spec.checkpoint,
    _save,
    _restore,
)
