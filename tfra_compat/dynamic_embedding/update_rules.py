"""What each optimizer does to a row, as a rule of kernels/table/rules.h.

Slots have the names that TFRA gives them, by which its checkpoints are read. Every rule is lazy:
rows that are not in the batch keep their values and their slots.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v2 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding.steps import Step, arithmetic_type
from tfra_compat.versions import keras_2

_v1, _keras = tf.compat.v1.train, keras_2.module().optimizers
_legacy = _keras.legacy


def innermost(optimizer: Any) -> Any:
    """The optimizer that does the arithmetic for SyncReplicasOptimizer, loss scaling and so on."""
    inner = vars(optimizer).get("_opt") or vars(optimizer).get("_optimizer")
    return innermost(inner) if inner else optimizer


def kind_of(optimizer: Any) -> str | None:
    """Which of three base classes it has. The Keras inside TensorFlow has a copy of `legacy`."""
    if isinstance(optimizer, _v1.Optimizer):
        return "v1"
    if isinstance(optimizer, _legacy.Optimizer) or _old_keras_classes(optimizer):
        return "legacy"
    return "keras" if isinstance(optimizer, _keras.Optimizer) else None


def _old_keras_classes(optimizer: Any) -> list[type]:
    # By name, since not every TensorFlow has them.
    bases = type(optimizer).__mro__
    return [each for each in bases if each.__module__.startswith(internals.OLD_KERAS_OPTIMIZERS)]


def check(optimizer: Any) -> type:
    """The stock class whose arithmetic the optimizer has. Raises unless a table can do that."""
    kind = _KINDS[kind_of(optimizer) or "keras"]
    old = [each for each in _old_keras_classes(optimizer) if each.__name__ in kind.names]
    for known in old or [getattr(kind.module, name) for name in kind.names]:
        if _inherits(type(optimizer), known, [*kind.methods, *_SPARSE_METHODS]):
            return known
    raise NotImplementedError(
        f"{type(optimizer).__name__} cannot train a dynamic table. These can, and their subclasses "
        f"that keep the arithmetic: {', '.join(kind.names)}"
    )


def step_of(optimizer: Any, dtype: tf.DType) -> Step:
    """Call it while the optimizer applies gradients, before it counts the step."""
    describe = _KINDS[kind_of(optimizer) or "keras"].describe
    return describe(check(optimizer), optimizer, arithmetic_type(dtype))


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


def _adamax(o: Any, dtype: tf.DType, settings: Sequence[Any], peak_name: str) -> Step:
    rate, beta1, beta2, epsilon = (_cast(each, dtype) for each in (*settings, o.epsilon))
    rate /= 1 - tf.pow(beta1, tf.cast(o.iterations + 1, dtype))

    def descent(_: tf.Tensor, mean: tf.Tensor, peak: tf.Tensor) -> tf.Tensor:
        return rate * mean / (peak + epsilon)

    # At a rate of 0, Adam's rule only updates the slots.
    scalars, slots = [0, beta1, beta2, 1 - beta1, 0, 1], {"m": 0.0, peak_name: 0.0}
    return Step("lazy_adam", scalars, slots, descent=descent, tracks_peak=True)


def _nadam(
    o: Any, dtype: tf.DType, settings: Sequence[Any], decay: float, product_to: Callable[..., Any]
) -> Step:
    """`product_to` is given this step's momentum, and returns the product of all so far."""
    rate, beta1, beta2, epsilon = (_cast(each, dtype) for each in (*settings, o.epsilon))
    steps = tf.cast(o.iterations + 1, dtype)
    momentum, following = (beta1 * _warm_up(decay * each) for each in (steps, steps + 1))
    product = product_to(momentum)

    def descent(gradient: tf.Tensor, mean: tf.Tensor, square: tf.Tensor) -> tf.Tensor:
        # The slot is less than that only if it has underflowed, or its row was just evicted.
        square = tf.maximum(square, (1 - beta2) * tf.square(gradient))
        ahead = following * mean / (1 - product * following)
        ahead += (1 - momentum) * gradient / (1 - product)
        return rate * ahead / (tf.sqrt(square / (1 - tf.pow(beta2, steps))) + epsilon)

    scalars = [0, beta1, beta2, 1 - beta1, 1 - beta2, 1]
    return Step("lazy_adam", scalars, {"m": 0, "v": 0}, descent=descent)


def _warm_up(time: tf.Tensor) -> tf.Tensor:
    """The share of `beta_1` that is Nadam's momentum."""
    return 1 - 0.5 * tf.pow(tf.constant(0.96, time.dtype), time)


def _cached_product(o: Any, momentum: tf.Tensor) -> tf.Tensor:
    product = tf.cast(o._m_cache_read, momentum.dtype) * momentum
    if tf.compat.v1.executing_eagerly_outside_functions():
        return product
    # The optimizer assigns the same, but a v1 graph runs that only for other variables.
    with tf.control_dependencies([o._m_cache.assign(tf.cast(product, o._m_cache.dtype))]):
        return tf.identity(product)


def _product(o: Any, momentum: tf.Tensor) -> tf.Tensor:
    """From the number of steps, since Keras keeps its own only while it updates other variables."""
    steps = tf.cast(o.iterations + 1, momentum.dtype)
    # Later shares are 1 even in float64.
    shares = _warm_up(tf.range(1, tf.minimum(steps, 1000) + 1, dtype=steps.dtype))
    return tf.pow(_cast(o.beta_1, steps.dtype), steps) * tf.reduce_prod(shares)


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

    name = known.__name__
    if name == "Nadam":
        # Its `decay` is that of the momentum, and leaves the rate alone.
        settings = [hyper("learning_rate"), hyper("beta_1"), hyper("beta_2")]
        return _nadam(o, dtype, settings, o._initial_decay, functools.partial(_cached_product, o))
    rate = o._decayed_lr(dtype)
    if name == "Adamax":
        return _adamax(o, dtype, [rate, hyper("beta_1"), hyper("beta_2")], "v")
    if name == "SGD":
        if not o._momentum:
            return _sgd(rate)
        return Step("keras_momentum", [rate, hyper("momentum")], {"momentum": 0}, o.nesterov)
    if name == "Adam":
        return _keras_adam(o, dtype, rate, hyper("beta_1"), hyper("beta_2"))
    if name == "Adagrad":
        slots = {"accumulator": o._initial_accumulator_value}
        return Step("adagrad_v2", [rate, o.epsilon], slots, True)
    if name == "Adadelta":
        return Step("adadelta", [rate, hyper("rho"), o.epsilon], {"accum_grad": 0, "accum_var": 0})
    if name == "Ftrl":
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
    if known is _keras.Adamax:
        return _adamax(o, dtype, [rate, o.beta_1, o.beta_2], "u")
    if known is _keras.Nadam:
        return _nadam(o, dtype, [rate, o.beta_1, o.beta_2], 1, functools.partial(_product, o))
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


class _Kind(NamedTuple):
    module: Any
    names: list[str]
    methods: list[str]  # A subclass qualifies as long as it inherits these.
    describe: Callable[[type, Any, tf.DType], Step]


_V1_NAMES = """Adadelta Adagrad AdagradDA Adam Ftrl GradientDescent Momentum ProximalAdagrad
    ProximalGradientDescent RMSProp""".split()
_KERAS_NAMES = "Adadelta Adagrad Adam Adamax Ftrl Nadam RMSprop SGD".split()
_SPARSE_METHODS = """_apply_sparse_shared _resource_apply_sparse
    _resource_apply_sparse_duplicate_indices""".split()
_KINDS = {
    "v1": _Kind(_v1, [f"{each}Optimizer" for each in _V1_NAMES], ["_resource_apply_dense"], _of_v1),
    "legacy": _Kind(_legacy, _KERAS_NAMES, ["_resource_apply_dense", "_prepare_local"], _of_legacy),
    "keras": _Kind(_keras, [*_KERAS_NAMES, "AdamW"], ["update_step"], _of_keras),
}
