"""Saves a Keras model whose tables may be divided between Horovod's ranks."""

from __future__ import annotations

from typing import Any

from tfra_compat.dynamic_embedding import joint_saves

__all__ = ["de_hvd_save_model", "de_save_model", "save_model"]


def save_model(
    model: Any,
    filepath: Any,
    overwrite: bool = True,
    include_optimizer: bool = True,
    signatures: Any = None,
    options: Any = None,
    save_traces: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Writes a SavedModel with the rows of all ranks. Every rank must call it."""
    if args:
        raise TypeError("save_model takes at most 7 arguments by position")
    kwargs = {"save_format": "tf", **kwargs}
    kwargs.update(overwrite=overwrite, include_optimizer=include_optimizer, signatures=signatures)
    kwargs.update(options=options, save_traces=save_traces)
    joint_saves.save(model, filepath, lambda path: model.save(path, **kwargs))


de_save_model = de_hvd_save_model = save_model
