"""Reads a MetaGraphDef into a graph that passes can edit, and writes the result back."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.internals import get_collection_proto_type, stripped_op_list_for_graph
from tfra_compat.lowering.keys.buckets import narrow_name
from tfra_compat.serving import handles
from tfra_compat.serving.layout import Array

_START_UP = (tf.saved_model.MAIN_OP_KEY, tf.saved_model.LEGACY_INIT_OP_KEY)


class _RecordedShapes:
    def __init__(self, graph_def: tf.GraphDef) -> None:
        self._shapes = {
            node.name: node.attr["_output_shapes"].list.shape
            for node in graph_def.node
            if "_output_shapes" in node.attr
        }

    def shape(self, tensor: Tensor) -> tf.TensorShape:
        # Wide keys have the shape of the buckets that they replace.
        shapes = self._shapes.get(narrow_name(tensor.node), ())
        # The twin of any output of a call or an iterator is the first output of its own op.
        if narrow_name(tensor.node) != tensor.node and tensor.port == 0 and len(shapes) > 1:
            return tf.TensorShape(None)
        return tf.TensorShape(shapes[tensor.port] if tensor.port < len(shapes) else None)

    def source_line(self, node: str) -> None:
        return None

    def global_step(self) -> None:
        return None


def read(meta: tf.MetaGraphDef) -> Graph:
    graph = Graph(_RecordedShapes(meta.graph_def))
    graph.functions.update((each.signature.name, each) for each in meta.graph_def.library.function)
    for node in meta.graph_def.node:
        graph.load(Node.parse(node))
    return graph


def tensors_in(infos: Iterable[Any]) -> Iterator[Tensor]:
    for info in infos:
        if info.HasField("composite_tensor"):
            yield from tensors_in(info.composite_tensor.components)
        elif info.HasField("coo_sparse"):
            yield from (Tensor.parse(name) for _, name in info.coo_sparse.ListFields())
        else:
            yield Tensor.parse(info.name)


def start_up_ops(meta: tf.MetaGraphDef) -> list[str]:
    """What a loader runs after it has restored the variables."""
    keys = [key for key in _START_UP if key in meta.collection_def]
    return [
        Tensor.parse(name).node for key in keys for name in meta.collection_def[key].node_list.value
    ]


def asset_nodes(meta: tf.MetaGraphDef) -> list[str]:
    assets = list(meta.asset_file_def)
    if tf.saved_model.ASSETS_KEY in meta.collection_def:
        packed = meta.collection_def[tf.saved_model.ASSETS_KEY].any_list.value
        kind = type(tf.MetaGraphDef().asset_file_def.add())
        assets += [kind.FromString(each.value) for each in packed]
    return [tensor.node for tensor in tensors_in(each.tensor_info for each in assets)]


def write(
    meta: tf.MetaGraphDef, graph: Graph, arrays: Sequence[Array], hidden: Collection[str]
) -> tf.MetaGraphDef:
    """A copy of `meta` that holds `graph`. The `hidden` nodes lose their names."""
    result = tf.MetaGraphDef()
    result.CopyFrom(meta)
    graph_def = result.graph_def
    graph_def.ClearField("node")
    graph_def.ClearField("debug_info")

    def rename(name: str) -> str:
        return f"{name}/TfraCompat/keys" if name in hidden else name

    names = {rename(name) for name in graph.nodes if not is_in_body(name)}
    for node in graph.nodes.values():
        if not is_in_body(node.name):
            inputs = tuple(Tensor(rename(each.node), each.port) for each in node.inputs)
            controls = tuple(map(rename, node.controls))
            proto = Node(rename(node.name), node.op, inputs, controls, node.device, node.attrs)
            graph_def.node.append(proto.to_proto())
    for node in graph_def.node:
        # Some readers of GraphDefs take no ":0".
        node.input[:] = [name.removesuffix(":0") for name in node.input]
    _free(graph_def.node, names)
    _keep_called_functions(graph_def, graph)
    for function in graph_def.library.function:
        inside = [each.name for each in (*function.node_def, *function.signature.input_arg)]
        _free(function.node_def, set(inside))

    gone = {node.name for node in meta.graph_def.node} - names
    for key in list(result.collection_def):
        _drop_stale_entries(result, key, gone)
    if arrays:
        variables = result.collection_def[tf.GraphKeys.GLOBAL_VARIABLES].bytes_list.value
        variables.extend(handles.describe(each).SerializeToString() for each in arrays)
    result.meta_info_def.stripped_op_list.CopyFrom(stripped_op_list_for_graph(graph_def))
    return result


def _free(nodes: Iterable[tf.NodeDef], names: Container[str]) -> None:
    """Unties the nodes from the training cluster, and from nodes that are gone."""
    for node in nodes:
        if node.device:
            spec = tf.DeviceSpec.from_string(node.device)
            node.device = spec.replace(job=None, replica=None, task=None).to_string()
        if "_class" in node.attr:
            groups = node.attr["_class"].list.s
            groups[:] = [each for each in groups if each.decode().removeprefix("loc:@") in names]
            if not groups:
                del node.attr["_class"]


def _keep_called_functions(graph_def: tf.GraphDef, graph: Graph) -> None:
    gradients = {each.function_name: each.gradient_func for each in graph_def.library.gradient}
    called: set[str] = set()

    def visit(name: str) -> None:
        if name in graph.functions and name not in called:
            called.add(name)
            visit(gradients.get(name, ""))
            visit_nodes(graph.functions[name].node_def)

    def visit_nodes(nodes: Iterable[tf.NodeDef]) -> None:
        for node in nodes:
            visit(node.op)
            for value in node.attr.values():
                for reference in (value.func, *value.list.func):
                    visit(reference.name)

    visit_nodes(graph_def.node)
    graph_def.ClearField("library")
    for name in sorted(called):
        graph_def.library.function.append(graph.functions[name])
        if name in gradients:
            graph_def.library.gradient.add(function_name=name, gradient_func=gradients[name])


def _drop_stale_entries(meta: tf.MetaGraphDef, key: str, gone: Container[str]) -> None:
    """A loader fails on any entry that names a missing node."""
    collection, kind = meta.collection_def[key], get_collection_proto_type(key)
    if collection.HasField("node_list"):
        values = collection.node_list.value
        values[:] = [name for name in values if Tensor.parse(name).node not in gone]
    elif collection.HasField("bytes_list") and kind:
        entries = [kind.FromString(each) for each in collection.bytes_list.value]
        for entry in entries:
            if getattr(entry, "initializer_name", "") in gone:
                # Its initial value came from a table, and now only the checkpoint has it.
                entry.initializer_name = meta.saver_def.restore_op_name
                entry.ClearField("initial_value_name")
        values = collection.bytes_list.value
        values[:] = [each.SerializeToString() for each in entries if not _mentions(each, gone)]
    else:
        return
    if not values:
        del meta.collection_def[key]


def _mentions(value: Any, names: Container[str]) -> bool:
    """Whether any string in a proto is one of the nodes, or a tensor of one."""
    if isinstance(value, str):
        return value.partition(":")[0] in names
    if hasattr(value, "ListFields"):
        # These are names in the checkpoint, and of a scope.
        fields = (f for f in value.ListFields() if f[0].name not in ("full_name", "context_name"))
        return any(_mentions(each, names) for _, each in fields)
    if hasattr(value, "items"):
        return any(_mentions(each, names) for pair in value.items() for each in pair)
    is_list = isinstance(value, Iterable) and not isinstance(value, bytes)
    return is_list and any(_mentions(each, names) for each in value)
