"""What each optimizer does to a row, as a rule of kernels/table/rules.h.

Slots have the names that TFRA gives them, by which its checkpoints are read. Every rule is lazy:
rows that are not in the batch keep their values and their slots.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v2 as tf

from tfra_compat.versions import keras_2

_v1, _keras = tf.compat.v1.train, keras_2.module().optimizers
_legacy = _keras.legacy


class Step(NamedTuple):
    rule: str
    scalars: Sequence[Any]
    slots: dict[str, float]  # Initial values, in the rule's order.
    flag: bool = False


def innermost(optimizer: Any) -> Any:
    """The optimizer that does the arithmetic for SyncReplicasOptimizer, loss scaling and so on."""
    inner = vars(optimizer).get("_opt") or vars(optimizer).get("_optimizer")
    return innermost(inner) if inner else optimizer


def step_of(optimizer: Any, dtype: tf.DType) -> Step:
    """Call it while the optimizer applies gradients, before it counts the step."""
    # The table's arithmetic on 16-bit rows is in float32, where 0.999 is not 1.
    dtype = tf.float64 if dtype == tf.float64 else tf.float32
    for classes, methods, describe in _FAMILIES:
        for known in classes:
            if _inherits(type(optimizer), known, [*methods, *_SPARSE_METHODS]):
                return describe(known, optimizer, dtype)
    names = sorted({known.__name__ for classes, _, _ in _FAMILIES for known in classes})
    raise NotImplementedError(
        f"{type(optimizer).__name__} cannot train a dynamic table. These can, and their subclasses "
        f"that keep the arithmetic: {', '.join(names)}"
    )


def _inherits(subclass: type, known: type, methods: Sequence[str]) -> bool:
    """The LazyAdams of tf.contrib and of Addons have methods that do what the table's rule does."""
    return all(
        (own := getattr(subclass, name, None)) is getattr(known, name, None)
        or (name in _SPARSE_METHODS and getattr(own, "__qualname__", "").startswith("LazyAdam"))
        for name in methods
    )


def _sgd(rate: Any) -> Step:
    return Step("proximal_sgd", [rate, 0, 0], {})


def _adam(
    dtype: tf.DType, settings: Sequence[Any], powers: Sequence[Any], amsgrad: bool = False
) -> Step:
    rate, beta1, beta2, epsilon = (_cast(each, dtype) for each in settings)
    power1, power2 = (_cast(each, dtype) for each in powers)
    rate *= tf.sqrt(1 - power2) / (1 - power1)
    scalars = [rate, beta1, beta2, 1 - beta1, 1 - beta2, epsilon]
    if amsgrad:
        return Step("lazy_amsgrad", scalars, {"m": 0, "v": 0, "vhat": 0})
    return Step("lazy_adam", scalars, {"m": 0, "v": 0})


def _keras_adam(o: Any, dtype: tf.DType, rate: Any, beta1: Any, beta2: Any) -> Step:
    steps = tf.cast(o.iterations + 1, dtype)
    powers = [tf.pow(_cast(beta, dtype), steps) for beta in (beta1, beta2)]
    return _adam(dtype, [rate, beta1, beta2, o.epsilon], powers, o.amsgrad)


def _cast(value: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def _of_v1(known: type, o: Any, dtype: tf.DType) -> Step:
    if known is _v1.AdamOptimizer:
        settings = [o._lr_t, o._beta1_t, o._beta2_t, o._epsilon_t]
        return _adam(dtype, settings, o._get_beta_accumulators())
    if known is _v1.AdadeltaOptimizer:
        return Step("adadelta", [o._lr_t, o._rho_t, o._epsilon_t], {"accum": 0, "accum_update": 0})
    rate = o._learning_rate_tensor
    if known is _v1.GradientDescentOptimizer:
        return _sgd(rate)
    if known is _v1.AdagradOptimizer:
        return Step("adagrad", [rate], {"accumulator": o._initial_accumulator_value}, True)
    if known is _v1.MomentumOptimizer:
        return Step("momentum", [rate, o._momentum_tensor], {"momentum": 0}, o._use_nesterov)
    if known is _v1.RMSPropOptimizer:
        scalars = [rate, o._decay_tensor, o._momentum_tensor, o._epsilon_tensor]
        if o._centered:
            return Step("centered_rms_prop", scalars, {"mg": 0, "rms": 1, "momentum": 0})
        return Step("rms_prop", scalars, {"rms": 1, "momentum": 0})
    l1, l2 = o._l1_regularization_strength, o._l2_regularization_strength
    if known is _v1.ProximalGradientDescentOptimizer:
        return Step("proximal_sgd", [rate, l1, l2], {})
    if known is _v1.ProximalAdagradOptimizer:
        slots = {"accumulator": o._initial_accumulator_value}
        return Step("proximal_adagrad", [rate, l1, l2], slots)
    if known is _v1.AdagradDAOptimizer:
        squares = o._initial_gradient_squared_accumulator_value
        slots = {"gradient_accumulator": 0, "gradient_squared_accumulator": squares}
        return Step("adagrad_da", [rate, l1, l2, o._global_step_on_worker], slots)
    l2 = o._adjusted_l2_regularization_strength_tensor
    scalars = [rate, l1, l2, o._l2_shrinkage_regularization_strength, o._learning_rate_power]
    return Step("ftrl", scalars, {"accum": o._initial_accumulator_value, "linear": 0})


def _of_legacy(known: type, o: Any, dtype: tf.DType) -> Step:
    def hyper(name: str) -> Any:
        return o._get_hyper(name, dtype)

    rate = o._decayed_lr(dtype)
    if known is _legacy.SGD:
        if not o._momentum:
            return _sgd(rate)
        return Step("keras_momentum", [rate, hyper("momentum")], {"momentum": 0}, o.nesterov)
    if known is _legacy.Adam:
        return _keras_adam(o, dtype, rate, hyper("beta_1"), hyper("beta_2"))
    if known is _legacy.Adagrad:
        slots = {"accumulator": o._initial_accumulator_value}
        return Step("adagrad_v2", [rate, o.epsilon], slots, True)
    if known is _legacy.Adadelta:
        return Step("adadelta", [rate, hyper("rho"), o.epsilon], {"accum_grad": 0, "accum_var": 0})
    if known is _legacy.Ftrl:
        l1 = hyper("l1_regularization_strength")
        l2 = hyper("l2_regularization_strength") + hyper("beta") / (2 * rate)
        shrinkage, power = o._l2_shrinkage_regularization_strength, hyper("learning_rate_power")
        slots = {"accumulator": o._initial_accumulator_value, "linear": 0}
        return Step("ftrl", [rate, l1, l2, shrinkage, power], slots)
    rho = hyper("rho")
    if o._momentum:
        scalars = [rate, rho, hyper("momentum"), o.epsilon]
        if o.centered:
            return Step("centered_rms_prop", scalars, {"mg": 0, "rms": 0, "momentum": 0})
        return Step("rms_prop", scalars, {"rms": 0, "momentum": 0})
    if o.centered:
        raise NotImplementedError(
            "legacy.RMSprop(centered=True) needs a momentum to train a dynamic table. "
            "keras.optimizers.RMSprop does not"
        )
    # With epsilon outside the root, this is Adam without a memory of the gradient.
    return Step("lazy_adam", [rate, 0, rho, 1, 1 - rho, o.epsilon], {"gradient": 0, "rms": 0})


def _of_keras(known: type, o: Any, dtype: tf.DType) -> Step:
    rate = _cast(o.learning_rate, dtype)
    if known is _keras.SGD:
        if not tf.is_tensor(o.momentum) and o.momentum == 0:
            return _sgd(rate)
        return Step("keras_momentum", [rate, o.momentum], {"m": 0}, o.nesterov)
    if known in (_keras.Adam, _keras.AdamW):
        return _keras_adam(o, dtype, rate, o.beta_1, o.beta_2)
    if known is _keras.Adagrad:
        # Keras adds epsilon under the root, which is to start the sum that much higher.
        slots = {"accumulator": o.initial_accumulator_value + o.epsilon}
        return Step("adagrad", [rate], slots, True)
    if known is _keras.Adadelta:
        slots = {"accumulated_grad": 0, "accumulated_delta_var": 0}
        return Step("adadelta", [rate, o.rho, o.epsilon], slots)
    if known is _keras.Ftrl:
        l1, l2 = o.l1_regularization_strength, o.l2_regularization_strength + o.beta / (2 * rate)
        scalars = [rate, l1, l2, o.l2_shrinkage_regularization_strength, o.learning_rate_power]
        return Step("ftrl", scalars, {"accumulator": o.initial_accumulator_value, "linear": 0})
    scalars, slots = [rate, o.rho, o.momentum, o.epsilon], {"velocity": 0, "momentum": 0}
    if o.centered:
        return Step("centered_rms_prop", scalars, {"average_gradient": 0, **slots})
    return Step("rms_prop", scalars, slots)


def _classes(module: Any, names: str, suffix: str = "") -> list[type]:
    return [getattr(module, name + suffix) for name in names.split()]


_V1_NAMES = """Adadelta Adagrad AdagradDA Adam Ftrl GradientDescent Momentum ProximalAdagrad
    ProximalGradientDescent RMSProp"""
_SPARSE_METHODS = """_apply_sparse_shared _resource_apply_sparse
    _resource_apply_sparse_duplicate_indices""".split()
_KERAS_NAMES = "Adadelta Adagrad Adam Ftrl RMSprop SGD"
# A subclass qualifies as long as it inherits the arithmetic.
_FAMILIES: list[tuple[list[type], list[str], Callable[[type, Any, tf.DType], Step]]] = [
    (_classes(_v1, _V1_NAMES, "Optimizer"), ["_resource_apply_dense"], _of_v1),
    (_classes(_legacy, _KERAS_NAMES), ["_resource_apply_dense", "_prepare_local"], _of_legacy),
    (_classes(_keras, _KERAS_NAMES + " AdamW"), ["update_step"], _of_keras),
]
