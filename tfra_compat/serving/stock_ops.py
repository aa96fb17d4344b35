"""Replaces the table ops that a pruned graph still has with stock ops."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Geometry
from tfra_compat.graph import constants, functions, key_flow
from tfra_compat.graph.accesses import column_of, table_of
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, Node, Tensor
from tfra_compat.graph.partitioned import Stitch
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.keys import buckets
from tfra_compat.serving import live_rows, lookup, stitching
from tfra_compat.serving.handles import Handles
from tfra_compat.serving.layout import Array, Layout
from tfra_compat.serving.splicing import HOST, Splicer


def geometry_of(node: Node) -> Geometry:
    return Geometry(
        node.attr("declared_rows").i, node.attr("shards").i, node.attr("strategy").s.decode()
    )


def can_replace(node: Node) -> bool:
    return node.op in _REPLACERS or node.op == "TfraCompatColumn"


def replace_all(
    graph: Graph,
    layouts: Mapping[str, Layout],
    partitions: Mapping[str, Sequence[Array]],
    fed: Container[Tensor],
) -> list[Array]:
    """Takes what was written, by the name of each column. Returns the arrays that are now read."""
    replacer = _Replacer(graph, layouts, partitions, fed)
    for route, stitch in list(stitching.stitches(graph)):
        replacer.stitch(route, stitch)
    for node in graph.of_type(*_REPLACERS):
        _REPLACERS[node.op](replacer, node)
    for column in graph.of_type("TfraCompatColumn"):
        replacer.column(column)
    functions.collapse(graph, set())
    return list(replacer.handles.arrays)


def _hash_bound(graph: Graph, ids: Tensor, fed: Container[Tensor]) -> int | None:
    """If the ids are buckets, or the zeros that pad them: a number that all are below."""
    bound = 1
    for each in walk([ids], lambda tensor: key_flow.source_tensors(graph, tensor)):
        if each in fed:
            return None
        node = graph[each]
        is_zero = node.op == "ZerosLike" or constants.uniform_value(node) == 0
        if not is_zero and not key_flow.sources(graph, each):
            counts = buckets.counts(graph, each)
            if counts is None:
                return None
            bound = max(bound, int(counts.max()))
    return bound


def _out_of_range(column: Node, layout: Layout) -> str:
    """As the kernels decide it after a restore. Whole hashes are never out of range."""
    chosen = column.attr("out_of_range").s.decode()
    return chosen or ("zeros" if layout.zeros_out_of_range else "key")


class _Replacer:
    def __init__(
        self,
        graph: Graph,
        layouts: Mapping[str, Layout],
        partitions: Mapping[str, Sequence[Array]],
        fed: Container[Tensor],
    ) -> None:
        self._graph, self._layouts, self._partitions = graph, layouts, partitions
        self._fed, self._splicer = fed, Splicer(graph)
        self.handles = Handles(graph)
        arrays = {name: each[0] for name, each in partitions.items()}
        arrays.update((name, layout.rows) for name, layout in layouts.items())
        self._some_array = {table_of(graph[name]): array for name, array in arrays.items()}

    def stitch(self, route: Node, stitch: Stitch) -> None:
        graph = self._graph
        first, *others = (column_of(graph, find.inputs[0]).name for find in stitch.finds)
        if any(self._layouts[each] is not self._layouts[first] for each in others):
            return
        replaced = [node.name for node in stitch.rows]
        graph.retire(replaced, "an export holds all partitions as one")
        node = graph[stitch.node.name]
        if route.op == "TfraCompatRouteConcatenated":
            node = node.with_controls([route.name])  # It checks the range of the ids.
        self._read(node, stitch.finds[0].inputs[0], route.inputs[0], are_keys=True)
        graph.remove(replaced)

    def find(self, node: Node) -> None:
        self._read(node, node.inputs[0], node.inputs[1], are_keys=False)

    def _read(self, node: Node, handle: Tensor, ids: Tensor, are_keys: bool) -> None:
        """The ids are either global keys, to be read as one list, or indices within a shard."""
        column = column_of(self._graph, handle)
        layout, is_live = self._layouts[column.name], live_rows.is_live(column)
        geometry, shard = geometry_of(column), column.attr("shard").i
        size = geometry.declared_rows if are_keys else geometry.rows_in(shard)
        mode, bound = _out_of_range(column, layout), _hash_bound(self._graph, ids, self._fed)
        # A request costs by the op, so it checks only for what its ids can be.
        may_be_large = bound is None or bound > size
        checks_large = may_be_large and mode != "key"
        checks_negative = bound is None and not column.attr("negative_ids").b
        if (checks_large or not may_be_large) and (checks_negative or bound is not None):
            layout = layout.for_declared_ids()
        arrays, nd = [] if is_live else layout.arrays(), node.attr("nd").b
        fault = f"not in [0, {geometry.declared_rows})" if checks_large else "negative"
        if column.attr("wide").b:
            fault += ", or outside the rows of its field"

        def build(ids: tf.Tensor, *handles: tf.Tensor) -> tf.Tensor:
            ids = tf.cast(ids, tf.int64)
            keys = ids[..., :1] if nd else ids
            if are_keys and keys.shape.rank != 1:
                keys = tf.reshape(keys, [-1])
            limits = [keys >= 0] if checks_negative else []
            limits += [keys < size] if checks_large else []
            if not are_keys:
                keys = lookup.keys_at(geometry, shard, keys)
            reader = (
                live_rows.Reader(layout, column)
                if is_live
                else lookup.Reader(layout, dict(zip(arrays, handles)))
            )
            rows = reader.find_nd(tf.concat([keys, ids[..., 1:]], -1)) if nd else reader.find(keys)
            if not limits:
                return rows
            fits = functools.reduce(tf.logical_and, limits)
            if mode == "zeros":
                return lookup.zeros_unless(fits[..., 0] if nd else fits, rows)
            message = f"table {table_of(column)}: an id is {fault}"
            with tf.control_dependencies([lookup.require(fits, message)]):
                return tf.identity(rows)

        handles = [self.handles.beside(handle, array) for array in arrays]
        self._splicer.replace(node, [ids, *handles], build)

    def declared_rows(self, node: Node) -> None:
        column = column_of(self._graph, node.inputs[0])
        array = self._partitions[column.name][column.attr("shard").i]

        def build(handle: tf.Tensor) -> tf.Tensor:
            words = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32)
            words.set_shape(array.stored_shape)
            return lookup.decode(array, words)

        self._splicer.replace(node, [self.handles.beside(node.inputs[0], array)], build)

    def route(self, node: Node) -> None:
        def build(ids: tf.Tensor) -> list[tf.Tensor]:
            shards, indices = lookup.route(geometry_of(node), tf.cast(ids, tf.int64))
            return [tf.cast(shards, tf.int32), tf.cast(indices, ids.dtype)]

        self._splicer.replace(node, node.inputs, build)

    def route_concatenated(self, node: Node) -> None:
        sizes = list(node.attr("part_rows").list.i)
        message = f"table {table_of(node)}: an id is not in [0, {sum(sizes)})"

        def build(ids: tf.Tensor) -> list[tf.Tensor]:
            wide = tf.cast(ids, tf.int64)
            checks = []
            # Otherwise such an id stays out of range in the first or the last part.
            if node.attr("checks_range").b:
                checks.append(lookup.require((wide >= 0) & (wide < sum(sizes)), message))
            with tf.control_dependencies(checks):
                parts, indices = lookup.route_concatenated(sizes, wide)
            return [parts, tf.cast(indices, ids.dtype)]

        self._splicer.replace(node, node.inputs, build)

    def sorted_unique(self, node: Node) -> None:
        # The order matters only to an update.
        self._graph.replace(node, "Unique", *node.inputs, out_idx=INT32)

    def is_initialized(self, node: Node) -> None:
        self._graph.replace(node._replace(device=HOST), "VarIsInitializedOp", *node.inputs)

    def restore_tensors(self, node: Node) -> None:
        self._graph.replace(node, "RestoreV2", *node.inputs, dtypes=node.attr("dtypes").list.type)

    def column(self, column: Node) -> None:
        """Calls and loops still pass its handle along, so another takes its place."""
        graph = self._graph
        if graph.users(column.name):
            stand_in = self.handles.declare(self._some_array[table_of(column)])
            for user, position in graph.consumers(column.name):
                graph.rewire(user.name, position, stand_in)
            graph.move_control_edges(column.name, [stand_in.node])
        graph.remove([column.name])


_REPLACERS = {
    "TfraCompatFind": _Replacer.find,
    "TfraCompatIsInitialized": _Replacer.is_initialized,
    "TfraCompatReadDeclaredRows": _Replacer.declared_rows,
    "TfraCompatRestoreTensors": _Replacer.restore_tensors,
    "TfraCompatRoute": _Replacer.route,
    "TfraCompatRouteConcatenated": _Replacer.route_concatenated,
    "TfraCompatSortedUnique": _Replacer.sorted_unique,
}
