"""How gradients reach a table.

TensorFlow differentiates with respect to variables, and a table is none. So a lookup names an
*anchor*: a variable of no rows that is never read or written. Its gradient is an IndexedSlices
whose indices are the keys. Keys and gradients therefore stay together through clipping, through
sums over lookups and over replicas, and the optimizer applies them to the table in place.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tfra_compat import internals
from tfra_compat.dynamic_embedding import strategies
from tfra_compat.dynamic_embedding.base_variable import BaseVariable
from tfra_compat.native import ops


class ModelMode:
    """Lookups made in inference mode have no gradient."""

    TRAIN = "train"
    INFERENCE = "inference"
    CURRENT_SETTING = TRAIN


def get_model_mode() -> str:
    return ModelMode.CURRENT_SETTING


def enable_train_mode() -> None:
    ModelMode.CURRENT_SETTING = ModelMode.TRAIN


def enable_inference_mode() -> None:
    ModelMode.CURRENT_SETTING = ModelMode.INFERENCE


@tf.RegisterGradient("TfraCompatAnchorRows")
def _keyed_gradient(op: tf.Operation, gradient: Any, _: Any) -> tuple[None, None, Any]:
    # Taking the keys from the output orders the update after the lookup.
    dim, keys, values = op.get_attr("dim"), op.outputs[1], tf.convert_to_tensor(gradient)
    if keys.shape.rank != 1:
        keys, values = tf.reshape(keys, [-1]), tf.reshape(values, [-1, dim])
    elif internals.is_symbolic_tensor(keys) and keys.graph is not tf.get_default_graph():
        # The backward pass of a tf.function can only return tensors of its own.
        keys = tf.identity(keys)
    gradient = tf.IndexedSlices(values, keys, tf.constant([0, dim]))
    return None, None, summed(gradient) if op.get_attr("sum_duplicates") else gradient


def summed(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    keys, positions = tf.unique(gradient.indices)
    values = tf.unsorted_segment_sum(gradient.values, positions, tf.size(keys))
    return tf.IndexedSlices(values, keys, gradient.dense_shape)


def joined(gradients: Sequence[tf.IndexedSlices]) -> tf.IndexedSlices:
    if len(gradients) == 1:
        return gradients[0]
    values = tf.concat([each.values for each in gradients], 0)
    keys = tf.concat([each.indices for each in gradients], 0)
    return tf.IndexedSlices(values, keys, gradients[0].dense_shape)


def before_summing(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Goes back past ops that only sum duplicates, which a table does faster by itself.

    They then run only if something else needs them, as clipping does.
    """
    values, keys = gradient.values, gradient.indices
    while internals.is_symbolic_tensor(values) and internals.is_symbolic_tensor(keys):
        summing, unique = values.op, keys.op
        if (summing.type, unique.type) != ("UnsortedSegmentSum", "Unique") or not (
            keys is unique.outputs[0] and summing.inputs[1] is unique.outputs[1]
        ):
            break
        if summing.control_inputs or unique.control_inputs:
            break
        values, keys = summing.inputs[0], unique.inputs[0]
    return tf.IndexedSlices(values, keys)


class TrainableWrapper(internals.BaseResourceVariable):
    """What stands for a table in `var_list`, `trainable_variables` and `GradientTape.gradient`.

    Attributes:
      params: The table.
      ids: The keys, if it belongs to one lookup of a v1 graph. It then reads as their rows.
    """

    _collection = tf.GraphKeys.LOCAL_VARIABLES

    def __init__(self, params: BaseVariable, name: str, trainable: bool = True) -> None:
        self.params = params
        self.ids = None
        self.max_norm = None
        self._rows = None
        self._slot_wrappers: dict[str, TrainableWrapper] = {}
        self._has_optimizer = False
        # A tape has recorded a lookup, and no optimizer has been given this variable since.
        self._awaits_update = False
        # The layer or module whose lookup made this variable, until the program gets hold of it.
        self._hidden_in: Callable[[], Any] | None = None
        # A device setter would put the anchor on a server, and every lookup's rows with it.
        here = tf.DeviceSpec.from_string(tf.constant(0).device)
        here = here.replace(device_type="CPU", device_index=0).to_string()
        if strategies.has_parameter_servers():
            # Here is the coordinator, through which no rows should pass.
            here = params.devices[0]
        trainable = bool(trainable and params.trainable and params.value_dtype.is_floating)
        with tf.init_scope(), internals.colocate_with(None, ignore_existing=True), tf.device(here):
            # Eager ops read a ResourceVariable without asking it, so this is none, but borrows one.
            empty = internals.ResourceVariable(
                lambda: tf.zeros([0, params.dim], params.value_dtype), False, [], name=name
            )
            super().__init__(
                trainable=trainable,
                shape=empty.shape,
                dtype=empty.dtype,
                handle=empty.handle,
                name=name,
                unique_id=empty._unique_id,
                handle_name=empty._shared_name,
                initializer_op=empty.initializer,
                distribute_strategy=strategies.current(),
            )
            if not tf.executing_eagerly():
                # A Saver that is given this variable fails, and shows this name.
                with tf.name_scope(empty.op.name + "/"):
                    self._graph_element = tf.identity(empty, "save_the_table_not_its_wrapper")
                tf.add_to_collection(self._collection, self)
                if trainable:
                    tf.add_to_collection(tf.GraphKeys.TRAINABLE_VARIABLES, self)
        params._wrappers[id(self)] = self

    @classmethod
    def _variable_call(cls, *_: Any, **__: Any) -> None:
        """TensorFlow first binds a constructor's arguments to those of `tf.Variable`."""

    def _look_up(self, ids: tf.Tensor, once_each: bool = False) -> tf.Tensor:
        """The rows of `ids`, with a gradient for this variable.

        With `once_each`, `ids` is a vector, and no key is sent over the network twice.
        """
        # Close by, to find a key again costs less than to find out that it is a duplicate.
        if once_each and not self.params._is_in_this_process:
            distinct, positions = tf.unique(ids)
            rows = tf.gather(self.params.lookup(distinct), positions)
        else:
            rows = self.params.lookup(ids)
        if not self.trainable or get_model_mode() != ModelMode.TRAIN:
            return rows
        self._awaits_update |= internals.is_taping()
        # Clipping sees whether duplicates are summed. TFRA sums them in v1 graphs only.
        return self._with_gradient(rows, ids, once_each and self._in_graph_mode)

    def _with_gradient(self, rows: tf.Tensor, ids: tf.Tensor, sum_duplicates: bool) -> tf.Tensor:
        internals.variable_accessed(self)
        with internals.colocate_with(None, ignore_existing=True), tf.device(self._handle_device):
            attrs = {"dim": self.params.dim, "sum_duplicates": sum_duplicates}
            return ops.tfra_compat_anchor_rows(rows, ids, self.handle, **attrs).same_rows

    def _stand_for(self, ids: tf.Tensor, rows: tf.Tensor, once_each: bool) -> None:
        """Makes this variable read as the rows of one lookup."""
        if once_each:
            ids, positions = tf.unique(ids)
            first = tf.unsorted_segment_min(tf.range(tf.size(positions)), positions, tf.size(ids))
            rows = tf.gather(rows, first)
        self.ids, self._rows = ids, rows

    def _for_slot(self, slot: str) -> TrainableWrapper:
        """What stands for a slot of the table. It shares the anchor, so it needs no initializer."""
        if slot not in self._slot_wrappers:
            made: Any = object.__new__(type(self))
            vars(made).update(vars(self), _trainable=False, _slot_wrappers={}, max_norm=None)
            made.params = self.params._view_of(slot)
            made._handle_name = f"{made.params.name}:0"
            if self.ids is not None:
                with self.graph.as_default(), tf.control_dependencies(None):
                    made._rows = made.params.lookup(self.ids)
            self._slot_wrappers[slot] = made
        return self._slot_wrappers[slot]

    def size(self) -> tf.Tensor:
        return self.params.size()

    def update_op(self, v0: Any = None) -> Any:
        """Stores the rows of `ids` that the table lacks, and counts as a step for its policy.

        `v0` is not needed, because optimizers change the table itself.
        """
        if self.ids is None:
            raise TypeError(
                f"'{self.name}' keeps no ids: only the wrapper of a lookup in a v1 graph does. Use "
                f"upsert on the table '{self.params.name}'"
            )
        return self.params._store_rows(self.ids)

    def _expect_updates(self) -> None:
        """Says that an optimizer which knows about tables has taken this variable."""
        self._has_optimizer = True

    @property
    def _handle_device(self) -> str:
        return super().device

    @property
    def device(self) -> str:
        # SyncReplicasOptimizer keeps its accumulators here, and all workers must share them.
        return self.params.devices[0] if self._in_graph_mode else self._handle_device

    @property
    def constraint(self) -> None:
        # Every optimizer asks for this, and a stock one would go on to update the anchor.
        if not self._has_optimizer:
            self._refuse_update()

    @property
    def _unique_id(self) -> str:
        # Keras's newer optimizers ask for `constraint` only after they have scattered into a slot
        # of no rows. This is all that they ask for before, and a wrapped one never gets there.
        if sys._getframe(1).f_code.co_name == "_update_step":
            self._refuse_update()
        return self._anchor_id

    @_unique_id.setter
    def _unique_id(self, value: str) -> None:
        self._anchor_id = value

    def value(self) -> tf.Tensor:
        if self._rows is None:
            self._read_variable_op()
        if self.trainable and internals.is_taping() and get_model_mode() == ModelMode.TRAIN:
            # The tape may have begun after the lookup.
            return self._with_gradient(tf.stop_gradient(self._rows), self.ids, False)
        return self._rows

    def _as_graph_element(self) -> tf.Tensor:
        return self._graph_element if self._rows is None else self._rows

    def _read_variable_op(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"'{self.name}' stands for the dynamic table '{self.params.name}', which is no array "
            "to read or assign whole. Use the table's lookup, upsert and export. Save it with the "
            "default Saver or in TensorFlow's formats, not in HDF5 or .keras. "
            "trainable_wrapper_filter(variables) sets such variables apart"
        )

    def read_value(self) -> tf.Tensor:
        return self.value()

    assign = sparse_read = gather_nd = _read_variable_op

    def _refuse_update(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"the dynamic table '{self.params.name}' can only be trained by "
            "DynamicEmbeddingOptimizer(optimizer)"
        )

    assign_add = assign_sub = scatter_add = scatter_sub = scatter_update = _refuse_update

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": tf.zeros(self.shape, self.dtype)}

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        return tf.no_op()

    def __repr__(self) -> str:
        return f"<TrainableWrapper '{self.name}' of the table '{self.params.name}'>"


def trainable_wrapper_filter(
    iterable_object_in: Any, test_unaggregated_function: Any = None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits variables into the ordinary ones and those that stand for tables."""
    is_table = test_unaggregated_function or (lambda item: isinstance(item, TrainableWrapper))
    ordinary: list[Any] = []
    tables: list[Any] = []
    for item in iterable_object_in:
        (tables if is_table(item) else ordinary).append(item)
    return tuple(ordinary), tuple(tables)
