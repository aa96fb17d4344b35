"""Reads a MetaGraphDef into a graph that passes can edit, and writes the result back."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.graph.graph import Graph, derived_name, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.internals import (
    VariableDef,
    get_collection_proto_type,
    strip_graph_default_valued_attrs,
    stripped_op_list_for_graph,
)
from tfra_compat.lowering.keys.buckets import narrow_name
from tfra_compat.serving import handles, initializers
from tfra_compat.serving.layout import Variable

TRAIN_OP_KEYS = ("saved_model_train_op", "__saved_model_train_op")
_OP_KEYS = (tf.saved_model.MAIN_OP_KEY, tf.saved_model.LEGACY_INIT_OP_KEY, *TRAIN_OP_KEYS)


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


def named_ops(meta: tf.MetaGraphDef) -> list[str]:
    """What a loader runs after it has restored the variables, and the train op."""
    keys = [key for key in _OP_KEYS if key in meta.collection_def]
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


def trainable_variables(meta: tf.MetaGraphDef) -> set[str]:
    key = tf.GraphKeys.TRAINABLE_VARIABLES
    entries = meta.collection_def[key].bytes_list.value if key in meta.collection_def else ()
    return {Tensor.parse(VariableDef.FromString(each).variable_name).node for each in entries}


def write(
    meta: tf.MetaGraphDef, graph: Graph, declared: Sequence[Variable], hidden: Collection[str]
) -> tf.MetaGraphDef:
    """A copy of `meta` that holds `graph`. The `hidden` nodes lose their names."""
    result = tf.MetaGraphDef()
    result.CopyFrom(meta)
    _list_variables(result, graph, declared)
    graph_def = result.graph_def
    graph_def.ClearField("node")
    if "debug_info" in graph_def.DESCRIPTOR.fields_by_name:  # TensorFlow 2.12's has none.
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
    if meta.meta_info_def.stripped_default_attrs:
        strip_graph_default_valued_attrs(result)
    result.meta_info_def.stripped_op_list.CopyFrom(stripped_op_list_for_graph(graph_def))
    return result


def _list_variables(meta: tf.MetaGraphDef, graph: Graph, declared: Sequence[Variable]) -> None:
    """A variable that takes the place of one of the user's stays in that one's collections."""
    by_name = {each.name.partition("/TfraCompat/")[0]: each for each in declared}
    unlisted = dict(by_name)
    for key, collection in meta.collection_def.items():
        if collection.HasField("bytes_list") and get_collection_proto_type(key) is VariableDef:
            entries = [VariableDef.FromString(each) for each in collection.bytes_list.value]
            for entry in entries:
                name = Tensor.parse(entry.variable_name).node
                unlisted.pop(name, None)
                if name in by_name:
                    _describe(entry, by_name[name])
                initializers.mend(graph, entry)
            collection.bytes_list.value[:] = [each.SerializeToString() for each in entries]
    for variable in unlisted.values():
        entry = VariableDef(trainable=variable.is_trainable)
        _describe(entry, variable)
        initializers.mend(graph, entry)
        keys = tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.TRAINABLE_VARIABLES
        for key in keys if variable.is_trainable else keys[:1]:
            meta.collection_def[key].bytes_list.value.append(entry.SerializeToString())


def _describe(entry: VariableDef, variable: Variable) -> None:
    entry.variable_name = f"{variable.name}:0"
    entry.initializer_name = derived_name(variable.name, "initializer")
    entry.snapshot_name = f"{handles.read_name(variable)}:0"
    entry.is_resource = True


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
