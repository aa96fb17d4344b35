"""Policies by which `Variable.restrict` chooses the rows to drop."""

from __future__ import annotations

import numbers
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.dynamic_embedding.base_variable import BaseVariable


class RestrictPolicy:
    """The base of a policy. Pass the class as `restrict_policy=`, and it is given the table."""

    def __init__(self, var: BaseVariable) -> None:
        self.var = var
        # Stays empty: slots go with their row.
        self.params_in_slots: list[BaseVariable] = []

    def apply_update(self, ids: tf.Tensor) -> Any:
        """The op that notes the distinct keys of a training step."""
        raise NotImplementedError

    def apply_restriction(self, num_reserved: int, **kwargs: Any) -> Any:
        """The op that drops rows."""
        raise NotImplementedError

    @property
    def status(self) -> Any:
        """The table in which the policy keeps its notes, if any. It is saved with `var`."""
        return None


class _KeepsHighestScores(RestrictPolicy):
    def __init__(self, var: BaseVariable, score: str) -> None:
        super().__init__(var)
        name = f"{var.name}/{score}"
        if not tf.executing_eagerly_outside_functions():
            # The name that TFRA gives this table in its checkpoints.
            outer = tf.get_variable_scope().name
            outer += "/" if outer else ""
            with tf.name_scope(outer + "status") as scope:
                name = outer + scope + name
        self._scores = var._companion(name, tf.int32)

    @property
    def status(self) -> BaseVariable:
        return self._scores

    @tf.autograph.experimental.do_not_convert
    def apply_restriction(self, num_reserved: int, **kwargs: Any) -> Any:
        """Keeps `num_reserved` trained rows, if the table has more than `trigger` rows."""
        trigger = kwargs.pop("trigger", num_reserved)
        if kwargs:
            raise TypeError(f"restrict does not take {', '.join(sorted(kwargs))}")
        for name, count in (("num_reserved", num_reserved), ("trigger", trigger)):
            if isinstance(count, bool) or not isinstance(count, numbers.Integral):
                raise TypeError(f"{name} must be an integer, not {count!r}")
            if count < 0:
                raise ValueError(f"{name} must be at least 0, not {count}")

        def drop_lowest() -> Any:
            keys, scores = self._scores.export()
            # A key that the user has removed must not take the place of one that is there.
            _, present = self.var.lookup(keys, return_exists=True)
            scores = tf.where_v2(present, scores[:, 0], -1)
            kept = tf.minimum(tf.count_nonzero(present), min(num_reserved, tf.int64.max))
            dropped = tf.gather(keys, tf.argsort(scores, direction="DESCENDING")[kept:])
            return tf.group(self.var.remove(dropped), self._scores.remove(dropped))

        return tf.cond(self.var.size() > trigger, drop_lowest, tf.no_op)


class TimestampRestrictPolicy(_KeepsHighestScores):
    """Drops the rows that were trained longest ago, to the second."""

    def __init__(self, var: BaseVariable) -> None:
        super().__init__(var, "timestamp")
        self.tstp_var = self.status

    def apply_update(self, ids: tf.Tensor) -> Any:
        now = tf.cast(tf.timestamp(), tf.int32)
        return self._scores.upsert(tf.reshape(ids, [-1]), tf.fill([tf.size(ids), 1], now))


class FrequencyRestrictPolicy(_KeepsHighestScores):
    """Drops the rows that the fewest steps have trained."""

    def __init__(self, var: BaseVariable) -> None:
        super().__init__(var, "frequency")
        self.freq_var = self.status

    def apply_update(self, ids: tf.Tensor) -> Any:
        return self._scores._add(tf.reshape(ids, [-1]), tf.ones([tf.size(ids), 1], tf.int32))
