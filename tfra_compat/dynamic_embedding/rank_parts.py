"""Keeps the checkpoint of one rank from passing for a table whose rows are divided between ranks.

A rank cannot fetch the others' rows when it saves: they would have to take part, and they may be
in a training step that waits for it. So the ranks meet at each save, and one that stays alone
raises. Horovod has no time limit for that, so a thread waits in the saving one's place.
"""

from __future__ import annotations

import contextvars
import os
import secrets
import threading
from concurrent import futures
from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding import horovod

# How long Horovod lets ranks wait for each other before it warns, and its default.
_PATIENCE, _DEFAULT_SECONDS = "HOROVOD_STALL_CHECK_TIME_SECONDS", 60
_REMEDY = (
    "Each rank holds other rows of an HvdAllToAllEmbedding, so all ranks must save at the same "
    "step, each to a path of its own, or with dynamic_embedding's DECheckpoint, save_model or "
    "ModelCheckpoint. Nothing was saved"
)

_WHOLE = [0, 1]

# An exchange cannot be called off, and Horovod refuses a second one of its name.
_exchanges: dict[int, futures.Future[Any]] = {}


class PartOfRank(internals.Trackable):
    """Keeps a rank from restoring the rows of another.

    Attributes:
      takes_whole: The rank can take its own rows out of a whole table.
      is_joined: The save in progress is of the whole table.
    """

    takes_whole = is_joined = False

    def __init__(self, table: str, rank: int, ranks: int) -> None:
        self._table, self.rank, self.ranks = table, rank, ranks

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"rank_and_size": tf.constant(_WHOLE if self.is_joined else [self.rank, self.ranks])}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        saved = restored_tensors["rank_and_size"]
        is_whole = tf.reduce_all(tf.equal(saved, _WHOLE)) & self.takes_whole
        return tf.debugging.assert_equal(
            saved,
            tf.where(is_whole, saved, [self.rank, self.ranks]),
            f"the checkpoint has another rank's part of the table '{self._table}'. Each rank "
            "saves and restores its own, and the number of ranks stays the same. To join the "
            "parts, save with dynamic_embedding.train.DECheckpoint, or with save_to_file_system",
        )


def check_that_all_ranks_save(prefix: bytes) -> None:
    """Raises unless all ranks call this, with prefixes that are different files."""
    stem, own = f"{tf.compat.as_str(prefix)}-rank-", secrets.randbits(62)
    # Equal paths may be on different disks, and different paths may be one file.
    tf.io.gfile.makedirs(os.path.dirname(stem))
    with tf.io.gfile.GFile(f"{stem}{own}", "w") as marker:
        marker.write("")
    try:
        # One round shows the markers, and the next what each rank found. A round that a failed save
        # left open has an old marker, so all go on until two rounds have the same.
        before: list[int] | None = None
        markers: list[int] = []
        while markers != before:
            is_shared = any(tf.io.gfile.exists(f"{stem}{each}") for each in markers if each != own)
            before = markers
            markers, shared = from_all_ranks([own, int(is_shared)], "saving", _REMEDY)
        if any(shared):
            raise RuntimeError(f"several ranks are saving to the same path. {_REMEDY}")
    finally:
        tf.io.gfile.remove(f"{stem}{own}")


def from_all_ranks(values: list[int], doing: str, remedy: str) -> list[list[int]]:
    """For each of two values, that of every rank."""
    hvd = horovod.module("HvdAllToAllEmbedding")
    rank, seconds = hvd.rank(), float(os.environ.get(_PATIENCE) or 0) or _DEFAULT_SECONDS
    if rank not in _exchanges or _exchanges[rank].done():
        _exchanges[rank] = _start_exchange(hvd, values)
    try:
        return _exchanges[rank].result(seconds)
    except futures.TimeoutError:
        raise RuntimeError(
            f"rank {rank} is {doing}, but not all of the {hvd.size()} ranks began to within "
            f"{seconds:g} s. {remedy}. If they only need longer, raise {_PATIENCE}"
        ) from None
    except Exception as error:
        raise RuntimeError(
            f"rank {rank} is {doing}, but other ranks have ended or failed. {remedy}"
        ) from error


def _start_exchange(hvd: Any, values: list[int]) -> futures.Future[Any]:
    outcome: futures.Future[Any] = futures.Future()

    # Eager ops have no names, and this one would be paired with any allgather of the program.
    @tf.function(autograph=False)
    def gather() -> tf.Tensor:
        with tf.device("/CPU:0"):
            own = tf.constant([values], tf.int64)
            return hvd.allgather(own, name="tfra_compat_saving", ignore_name_scope=True)

    def wait() -> None:
        try:
            outcome.set_result(gather.get_concrete_function()().numpy().T.tolist())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[wait], daemon=True).start()
    return outcome
