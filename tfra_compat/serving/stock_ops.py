"""Replaces the table ops that a pruned graph still has with stock ops."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints import Geometry
from tfra_compat.graph import functions
from tfra_compat.graph.accesses import column_of, table_of
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, Node, Tensor
from tfra_compat.graph.partitioned import Stitch
from tfra_compat.lowering.keys.id_bounds import IdBounds
from tfra_compat.serving import live_rows, lookup, stitching
from tfra_compat.serving.handles import Handles
from tfra_compat.serving.layout import Array, Layout, Variable
from tfra_compat.serving.splicing import HOST, Splicer


def geometry_of(node: Node) -> Geometry:
    return Geometry(
        node.attr("declared_rows").i, node.attr("shards").i, node.attr("strategy").s.decode()
    )


def can_replace(node: Node) -> bool:
    return node.op in _REPLACERS or node.op == "TfraCompatColumn"


class Column(NamedTuple):
    """What the export has in place of one.

    Attributes:
      variable: Its partition as an ordinary variable, if the layout has no rows.
      declared: Otherwise the same as an array, if the graph reads it whole.
    """

    layout: Layout
    variable: Variable | None = None
    declared: Array | None = None


def replace_all(
    graph: Graph, columns: Mapping[str, Column], others: Iterable[Variable], fed: Container[Tensor]
) -> list[Variable]:
    """Takes the columns by their names. Returns the variables that it declares, with `others`."""
    replacer = _Replacer(graph, columns, fed)
    for route, stitch in list(stitching.stitches(graph)):
        replacer.stitch(route, stitch)
    for node in graph.of_type(*_REPLACERS):
        _REPLACERS[node.op](replacer, node)
    for column in graph.of_type("TfraCompatColumn"):
        replacer.column(column)
    for variable in others:
        replacer.handles.declare(variable)
    functions.collapse(graph, set())
    return list(replacer.handles.variables)


def _out_of_range(column: Node, layout: Layout) -> str:
    """As the kernels decide it after a restore. Whole hashes are never out of range."""
    chosen = column.attr("out_of_range").s.decode()
    return chosen or ("zeros" if layout.zeros_out_of_range else "key")


class _Replacer:
    def __init__(self, graph: Graph, columns: Mapping[str, Column], fed: Container[Tensor]) -> None:
        self._graph, self._columns, self._splicer = graph, columns, Splicer(graph)
        self.handles = Handles(graph)
        # Before any edit, while the graph still shows how its ids are made.
        bounds = IdBounds(graph, fed)
        ids = [node.inputs[1] for node in graph.of_type("TfraCompatFind")]
        ids += [node.inputs[0] for node in graph.of_type(*stitching.ROUTES)]
        self._bounds = {each: bounds.of(each) for each in ids}
        self._stand_ins = {
            table_of(graph[name]): each.variable or each.layout.variables()[0]
            for name, each in columns.items()
        }

    def stitch(self, route: Node, stitch: Stitch) -> None:
        graph, handles = self._graph, [find.inputs[0] for find in stitch.finds]
        first, *others = (self._columns[column_of(graph, each).name].layout for each in handles)
        if any(each is not first for each in others):
            return
        replaced = [node.name for node in stitch.rows]
        graph.retire(replaced, "an export reads all partitions at once")
        node = graph[stitch.node.name]
        if route.op == "TfraCompatRouteConcatenated":
            node = node.with_controls([route.name])  # It checks the range of the ids.
        self._read(node, handles, route.inputs[0], are_keys=True)
        graph.remove(replaced)

    def find(self, node: Node) -> None:
        self._read(node, node.inputs[:1], node.inputs[1], are_keys=False)

    def _read(self, node: Node, shards: Sequence[Tensor], ids: Tensor, are_keys: bool) -> None:
        """The ids are either global keys, to be read as one list, or indices within a shard."""
        column = column_of(self._graph, shards[0])
        layout, is_live = self._columns[column.name].layout, live_rows.is_live(column)
        geometry, shard = geometry_of(column), column.attr("shard").i
        size = geometry.declared_rows if are_keys else geometry.rows_in(shard)
        mode, (least, most) = _out_of_range(column, layout), self._bounds[ids]
        # A request costs by the op, so it checks only for what its ids can be.
        checks_large = most >= size and mode != "key"
        checks_negative = least < 0 and not column.attr("negative_ids").b
        if (checks_large or most < size) and (checks_negative or least >= 0):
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
            by_array, rest = dict(zip(arrays, handles)), handles[len(arrays) :]
            if is_live:
                reader: lookup.Reader = live_rows.Reader(layout, column)
            elif layout.rows:
                reader = lookup.Reader(layout, by_array)
            else:
                reader = lookup.OrdinaryReader(layout, by_array, geometry, rest)
            rows = reader.find_nd(tf.concat([keys, ids[..., 1:]], -1)) if nd else reader.find(keys)
            if layout.tripwire:
                rows = lookup.with_tripwire(rows, rest[0], table_of(column))
            if not limits:
                return rows
            fits = functools.reduce(tf.logical_and, limits)
            if mode == "zeros":
                return lookup.filled_unless(fits[..., 0] if nd else fits, rows, 0)
            message = f"table {table_of(column)}: an id is {fault}"
            with tf.control_dependencies([lookup.require(fits, message)]):
                return tf.identity(rows)

        variables = [*(each.variable for each in arrays), *filter(None, [layout.tripwire])]
        handles = [self.handles.beside(shards[0], each) for each in variables]
        self._splicer.replace(node, [ids, *handles, *(() if layout.rows else shards)], build)

    def declared_rows(self, node: Node) -> None:
        column = column_of(self._graph, node.inputs[0])
        layout, _, array = self._columns[column.name]
        if not array:
            dtype = node.attr("dtype").type
            self._graph.replace(node, "ReadVariableOp", node.inputs[0], dtype=dtype)
            return

        def build(handle: tf.Tensor, *tripwire: tf.Tensor) -> tf.Tensor:
            words = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32)
            words.set_shape(array.stored_shape)
            rows = lookup.decode(array, words)
            return lookup.with_tripwire(rows, tripwire[0], table_of(column)) if tripwire else rows

        variables = filter(None, [array.variable, layout.tripwire])
        self._splicer.replace(
            node, [self.handles.beside(node.inputs[0], e) for e in variables], build
        )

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
        """Calls and loops may still pass its handle along, so another takes its place."""
        graph, known = self._graph, self._columns.get(column.name)
        own = known.variable if known else None
        if own or graph.users(column.name):
            stand_in = self.handles.declare(own or self._stand_ins[table_of(column)])
            if stand_in.node == column.name:
                return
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
