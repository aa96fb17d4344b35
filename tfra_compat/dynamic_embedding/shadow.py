"""The variables that stand for tables outside v1 graphs, and in layers."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding.trainable import TrainableWrapper
from tfra_compat.dynamic_embedding.variable import Variable


class ShadowVariable(TrainableWrapper):
    """A `TrainableWrapper` for any number of lookups. It keeps neither their ids nor their rows.

    Args:
      params: The table.
      name: Its name in `params.trainable_store`.
      max_norm: Its lookups scale down the returned rows whose L2 norm is larger.
      trainable: Whether its lookups have a gradient, if the table's do.
      distribute_strategy: The strategy in whose scope it is made.
    """

    def __init__(
        self,
        params: Variable,
        name: str = "ShadowVariable",
        max_norm: Any = None,
        trainable: bool = True,
        distribute_strategy: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(params, Variable):
            raise TypeError(f"params must be a dynamic_embedding.Variable, not {params!r}")
        if kwargs:
            raise TypeError(f"ShadowVariable does not take {', '.join(sorted(kwargs))}")
        if distribute_strategy not in (None, tf.distribute.get_strategy()):
            raise ValueError("distribute_strategy: make the variable in that strategy's scope")
        super().__init__(params, name, trainable)
        self.max_norm = max_norm
        params._by_name[name] = self


class DEResourceVariable(internals.ResourceVariable):
    """The class of a shadow's buffers in TFRA. There are none here, but programs filter by it."""
