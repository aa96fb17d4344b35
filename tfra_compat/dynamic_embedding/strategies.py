"""The strategies of `tf.distribute` under which tables are trained."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf

_SUPPORTED = ("MirroredStrategy", "OneDeviceStrategy", "ParameterServerStrategyV2")


def has_parameter_servers() -> bool:
    return isinstance(
        tf.distribute.get_strategy(), tf.distribute.experimental.ParameterServerStrategy
    )


def current() -> Any:
    if not tf.distribute.has_strategy():
        return None
    strategy = tf.distribute.get_strategy()
    name = type(strategy).__name__
    if name not in _SUPPORTED:
        raise NotImplementedError(
            f"dynamic_embedding does not run under {name}. It runs under tf.distribute's "
            "MirroredStrategy, OneDeviceStrategy and ParameterServerStrategy, and on an "
            "Estimator's parameter servers"
        )
    return strategy
