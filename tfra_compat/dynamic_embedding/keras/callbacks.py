"""Keras callbacks for Horovod jobs with tables. Every rank must have them."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat.dynamic_embedding import horovod, joint_saves
from tfra_compat.dynamic_embedding.trainable import trainable_wrapper_filter
from tfra_compat.versions import keras_2

__all__ = ["DEHvdBroadcastGlobalVariablesCallback", "DEHvdModelCheckpoint", "ModelCheckpoint"]

_callbacks = keras_2.module().callbacks


class DEHvdBroadcastGlobalVariablesCallback(_callbacks.Callback):  # type: ignore[name-defined]
    """After the first batch, gives all ranks the variables and optimizer state of `root_rank`.

    Tables and `local_variables` stay as they are.
    """

    def __init__(self, root_rank: int = 0, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self._hvd = horovod.module(type(self).__name__)
        self.root_rank, self.device, self.broadcast_done = root_rank, device, False
        self._local: set[Any] = set()
        for variable in tf.nest.flatten([] if local_variables is None else local_variables):
            self.register_local_var(variable)

    def register_local_var(self, var: tf.Variable) -> None:
        if not isinstance(var, tf.Variable):
            raise TypeError(f"a local variable must be a tf.Variable, not {var!r}")
        self._local.add(var.ref())

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.broadcast_done:
            return
        if not tf.executing_eagerly():
            raise NotImplementedError("in a v1 graph, use Horovod's own callback")
        state = self.model.optimizer.variables
        variables = [*self.model.variables, *(state() if callable(state) else state)]
        ordinary, _ = trainable_wrapper_filter(variables)
        # The newer optimizers have a variable of no rows in the place of a table's slot.
        shared = [v for v in ordinary if v.ref() not in self._local and v.shape.num_elements() != 0]
        with tf.device(self.device):
            self._hvd.broadcast_variables(shared, root_rank=self.root_rank)
        self.broadcast_done = True


class DEHvdModelCheckpoint(_callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    """Keras's `ModelCheckpoint`, with the rows of all ranks. It also takes `signatures`.

    Rank 0's metrics decide what is best, and fill in the file's name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._signatures = kwargs.pop("signatures", None)
        super().__init__(*args, **kwargs)

    def _save_model(self, epoch: int, batch: int | None, logs: Any) -> None:
        if horovod.with_several_ranks():
            own = tf.nest.map_structure(lambda x: x.numpy() if tf.is_tensor(x) else x, logs)
            logs = joint_saves.from_rank_0("saving", own)
        model: Any = self.model
        self.model: Any = _SavedJointly(model, self._signatures)
        try:
            super()._save_model(epoch, batch, logs)
        finally:
            self.model = model


ModelCheckpoint = DEHvdModelCheckpoint


class _SavedJointly:
    """The model, as Keras's callback sees it."""

    def __init__(self, model: Any, signatures: Any) -> None:
        self._model, self._signatures = model, signatures

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def save(self, filepath: str, **kwargs: Any) -> None:
        if self._signatures is not None:
            kwargs["signatures"] = self._signatures
        joint_saves.save(self._model, filepath, lambda path: self._model.save(path, **kwargs))

    def save_weights(self, filepath: str, **kwargs: Any) -> None:
        model, options = self._model, kwargs.get("options")
        joint_saves.save(model, filepath, lambda path: model.save_weights(path, **kwargs), options)
