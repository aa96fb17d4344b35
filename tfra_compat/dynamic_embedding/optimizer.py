"""Teaches one optimizer object to train tables. TensorFlow's classes stay as they are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow.compat.v2 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding import (
    horovod,
    missing_gradients,
    slots,
    strategies,
    update_rules,
)
from tfra_compat.dynamic_embedding.trainable import (
    TrainableWrapper,
    before_summing,
    joined,
    summed,
    trainable_wrapper_filter,
)
from tfra_compat.versions import keras_2

Pairs = list[tuple[Any, Any]]
_v1, _keras = tf.compat.v1, keras_2.module()


def DynamicEmbeddingOptimizer(
    self: Any, bp_v2: bool = False, synchronous: bool = False, **kwargs: Any
) -> Any:
    """Makes an optimizer able to train tables too, and returns that same optimizer.

    Args:
      self: An optimizer of `tf.compat.v1.train`, of `tf.keras.optimizers` or its `legacy` module,
        or of the copy of Keras inside TensorFlow.
      bp_v2: Makes no difference. Rows are always updated in place, so workers lose no update.
      synchronous: Sum the other variables' gradients over Horovod's ranks.
      **kwargs: Refused.
    """
    if kwargs:
        raise TypeError(f"DynamicEmbeddingOptimizer does not take {', '.join(sorted(kwargs))}")
    if not hasattr(self, "apply_gradients") or isinstance(self, type):
        raise TypeError(f"DynamicEmbeddingOptimizer takes an optimizer object, not {self!r}")
    if hasattr(self, "register_local_var"):
        raise NotImplementedError(
            "Horovod's DistributedOptimizer would mix the gradients of the ranks' tables. Use "
            "DynamicEmbeddingOptimizer(optimizer, synchronous=True) on the plain optimizer"
        )
    keras_2.refuse_keras_3("This optimizer", self)
    inner = update_rules.innermost(self)
    if not hasattr(inner, "_tables_are_synchronous"):
        _adapt(inner, synchronous)
    elif inner._tables_are_synchronous != synchronous:
        raise ValueError(f"this optimizer is already wrapped with synchronous={not synchronous}")
    missing_gradients.guard(inner)
    missing_gradients.guard(self)
    return self


def _adapt(optimizer: Any, synchronous: bool) -> None:
    if not (kind := update_rules.kind_of(optimizer)):
        raise TypeError(
            f"{type(optimizer).__name__} is no optimizer of tf.compat.v1.train or Keras"
        )
    if synchronous:
        horovod.module("synchronous=True")
    optimizer._tables_are_synchronous = synchronous
    optimizer._table_slot_names = frozenset()
    for name, wrapper in {"apply_gradients": _apply_gradients, **_METHODS[kind]}.items():
        # Not a subclass: wrappers that call super(self.__class__, self) would never return.
        setattr(optimizer, name, functools.partial(wrapper, optimizer, getattr(optimizer, name)))


@tf.autograph.experimental.do_not_convert
def _apply_gradients(
    optimizer: Any, apply: Callable[..., Any], grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    pairs = []
    for gradient, variable in grads_and_vars:
        if isinstance(variable, TrainableWrapper):
            _check_gradient(optimizer, gradient, variable)
            variable._expect_updates()
        elif optimizer._tables_are_synchronous and gradient is not None:
            gradient = horovod.sum_over_ranks(gradient)
        pairs.append((gradient, variable))
    if isinstance(optimizer, _v1.train.Optimizer):
        others, tables = _split(pairs)
        pairs = [*others, *_one_per_table(tables)] or pairs
    return apply(pairs, *args, **kwargs)


def _check_gradient(optimizer: Any, gradient: Any, variable: TrainableWrapper) -> None:
    table = f"the dynamic table '{variable.params.name}'"
    if gradient is not None and not isinstance(gradient, tf.IndexedSlices):
        raise TypeError(
            f"the gradient of {table} was made dense, and so lost its keys. Keep it an "
            "IndexedSlices and change only its values, and look up outside tf.while_loop"
        )
    if gradient is not None:
        update_rules.check(optimizer)
    if getattr(optimizer, "use_ema", False):
        raise NotImplementedError(f"use_ema=True cannot average {table}")
    if isinstance(optimizer, _v1.train.Optimizer) and tf.distribute.has_strategy():
        raise NotImplementedError(f"under a tf.distribute strategy {table} needs a Keras optimizer")


def _split(pairs: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    return trainable_wrapper_filter(pairs, lambda pair: isinstance(pair[1], TrainableWrapper))


def _one_per_table(pairs: Iterable[tuple[Any, Any]]) -> Pairs:
    """Joins the gradients of all lookups in a table, so that its rule is applied once."""
    by_table: dict[Any, Pairs] = {}
    for gradient, variable in pairs:
        if gradient is not None:
            by_table.setdefault(variable.params, []).append((before_summing(gradient), variable))
    result = []
    for table, own in by_table.items():
        gradient = joined([part for part, _ in own])
        result.append((gradient if table._is_in_this_process else summed(gradient), own[0][1]))
    return result


def _update(optimizer: Any, variable: TrainableWrapper, keys: Any, values: Any) -> Any:
    with internals.colocate_with(None, ignore_existing=True):
        step = update_rules.step_of(optimizer, variable.dtype)
        optimizer._table_slot_names |= frozenset(step.slots)
        scope = slots.scope_of(optimizer, variable)
        return variable.params._apply_step(optimizer, step, scope, keys, values)


def _only_for_others(optimizer: Any, method: Callable[..., Any], variables: Any) -> None:
    method(list(trainable_wrapper_filter(variables)[0]))


def _create_v1_slots(optimizer: Any, create: Callable[..., Any], variables: Any) -> None:
    others, tables = trainable_wrapper_filter(variables)
    if others:
        create(list(others))
    elif isinstance(optimizer, _v1.train.AdamOptimizer) and not _has_powers(optimizer):
        # The powers go beside a variable, and an anchor is not shared between workers.
        with tf.device(tables[0].device):
            beside = _v1.Variable(0, trainable=False, collections=[], use_resource=True)
        optimizer._create_non_slot_variable(optimizer._beta1, "beta1_power", beside)
        optimizer._create_non_slot_variable(optimizer._beta2, "beta2_power", beside)


def _has_powers(adam: Any) -> bool:
    return adam._get_beta_accumulators()[0] is not None


def _apply_v1(
    optimizer: Any, apply: Callable[..., Any], values: Any, variable: Any, keys: Any
) -> Any:
    if not isinstance(variable, TrainableWrapper):
        return apply(values, variable, keys)
    return _update(optimizer, variable, keys, values)


def _apply_keras(
    optimizer: Any, apply: Callable[..., Any], strategy: Any, pairs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Runs once for all replicas, on gradients that are already gathered and clipped."""
    others, tables = _split(pairs)
    tables = [(strategy.experimental_local_results(each)[0], variable) for each, variable in tables]
    updates = []
    for gradient, variable in _one_per_table(tables):
        with tf.control_dependencies(_decay(optimizer, variable, gradient.indices)):
            updates.append(_update(optimizer, variable, gradient.indices, gradient.values))
    with tf.control_dependencies(updates):
        return apply(strategy, others, *args, **kwargs)


def _decay(optimizer: Any, variable: TrainableWrapper, keys: Any) -> list[Any]:
    if not isinstance(optimizer, _keras.optimizers.Optimizer) or optimizer.weight_decay is None:
        return []
    if not optimizer._use_weight_decay(variable):
        return []
    share = tf.cast(optimizer.weight_decay, tf.float64) * tf.cast(optimizer.lr, tf.float64)
    return [variable.params._scale_rows(keys, 1 - share)]


def _add_keras_slot(
    optimizer: Any, add: Callable[..., Any], model_variable: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(model_variable, TrainableWrapper):
        return add(model_variable, *args, **kwargs)
    # The real slot is a column of the table. Keras finds the other slots by their positions.
    with contextlib.ExitStack() as scopes:
        if strategies.has_parameter_servers():
            # The strategy's partitioner would fail on a variable of no rows.
            extended = tf.distribute.get_strategy().extended
            scopes.enter_context(extended.colocate_vars_with(model_variable))
        return optimizer.add_variable(model_variable.shape, model_variable.dtype)


_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    "v1": {
        "_create_slots": _create_v1_slots,
        "_resource_apply_sparse_duplicate_indices": _apply_v1,
        "get_slot": slots.get_slot,
        "get_slot_names": slots.get_slot_names,
    },
    "legacy": {
        "add_slot": slots.add_slot,
        "get_slot": slots.get_slot,
        "_distributed_apply": _apply_keras,
    },
    "keras": {
        "add_variable_from_reference": _add_keras_slot,
        "_apply_weight_decay": _only_for_others,
        "_distributed_apply_gradients_fn": _apply_keras,
    },
}
