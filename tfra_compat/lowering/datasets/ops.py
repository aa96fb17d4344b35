"""The kinds of tf.data's ops, and the attributes by which they describe their elements."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor, ports
from tfra_compat.internals import AttrValue

# Kinds, as `kind` gives them. An op that is in no list may do anything to its elements.
FILTERS = ("Filter", "ParallelFilter", "TakeWhile")
MAPS = ("Map", "MapAndBatch", "ParallelMap")
# Their function gives a dataset.
FLAT_MAPS = ("FlatMap", "Interleave", "LegacyParallelInterleave", "ParallelInterleave")
# Their inputs are the components.
TENSORS = ("Tensor", "TensorSlice")
# They do the same to each component of their first input, and make up no values.
_PASSING = frozenset(
    [
        *FILTERS,
        *("AssertCardinality", "AutoShard", "Batch", "Cache", "Finalize", "Identity"),
        *("IgnoreErrors", "MaxIntraOpParallelism", "Model", "NonSerializable", "Optimize"),
        *("Options", "ParallelBatch", "Prefetch", "PrivateThreadPool", "Rebatch", "Repeat"),
        *("Sampling", "Shard", "Skip", "Sleep", "SlidingWindow", "Take", "ThreadPool"),
        *("Shuffle", "ShuffleAndRepeat", "Unbatch", "Window", "WrapDatasetVariant"),
    ]
)
# A sparse or ragged tensor travels as one variant. By op, the argument that has its values.
ENCODERS = {
    "RaggedTensorToVariant": "rt_dense_values",
    "SerializeManySparse": "sparse_values",
    "SerializeSparse": "sparse_values",
}
DECODERS = {"DeserializeSparse": "sparse_values", "RaggedTensorFromVariant": "output_dense_values"}


class Extra(NamedTuple):
    """A component that travels beside the stock component `index`. `label` tells two apart."""

    component: int
    label: str


class Spec(NamedTuple):
    """The type and the shape of each component."""

    types: tuple[int, ...]
    shapes: tuple[Any, ...]

    def pick(self, components: Sequence[int]) -> Spec:
        return Spec(*(tuple(each[at] for at in components) for each in self))

    def of_extras(self, extras: Iterable[Extra]) -> Spec:
        types, shapes = self.pick([each.component for each in extras])
        return Spec(tuple(map(extra_type, types)), shapes)

    def extended(self, extras: Iterable[Extra]) -> Spec:
        more = self.of_extras(extras)
        return Spec(self.types + more.types, self.shapes + more.shapes)


def extra_type(dtype: int) -> int:
    """Beside integers travel int64s, and beside a variant travels a variant that holds them."""
    return INT64 if dtype == INT32 else dtype


def kind(node: Node) -> str:
    """One name for all versions of an op."""
    return re.sub(r"^Experimental|(Dataset)?(V\d)?$", "", node.op)


def passed_inputs(graph: Graph, node: Node) -> list[int]:
    """The input datasets whose components keep their places in the op's own elements."""
    if kind(node) in _PASSING or kind(node) == "PaddedBatch":
        return [0]
    if kind(node) == "Concatenate":
        return [0, 1]
    if kind(node) == "DirectedInterleave":
        return list(range(1, len(node.inputs)))
    # `copy_to_device` is a generator that iterates over another dataset.
    inputs = node.inputs if kind(node) == "Generator" else ()
    return [at for at, each in enumerate(inputs) if graph[each].op == "WrapDatasetVariant"]


def _types_attr(node: Node) -> str:
    return "Toutput_types" if "Toutput_types" in node.attrs else "output_types"


def spec_of(node: Node) -> Spec | None:
    if "output_shapes" not in node.attrs or _types_attr(node) not in node.attrs:
        return None
    types, shapes = node.attrs[_types_attr(node)].list.type, node.attrs["output_shapes"].list.shape
    return Spec(tuple(types), tuple(shapes)) if types and len(types) == len(shapes) else None


def with_spec(node: Node, spec: Spec) -> Node:
    attrs = {
        _types_attr(node): AttrValue(list=AttrValue.ListValue(type=spec.types)),
        "output_shapes": AttrValue(list=AttrValue.ListValue(shape=spec.shapes)),
    }
    return node._replace(attrs={**node.attrs, **attrs}).without_attr("_output_shapes")


def with_function(node: Node, attr: str, name: str) -> Node:
    value = AttrValue(func=node.attr(attr).func)
    value.func.name = name
    return node._replace(attrs={**node.attrs, attr: value})


def inputs_of(graph: Graph, node: Node, argument: str) -> list[Tensor]:
    found = zip(graph.input_ports(node), node.inputs)
    return [tensor for port, tensor in found if port.arg.name == argument]


def with_more_inputs(graph: Graph, node: Node, argument: str, more: Sequence[Tensor]) -> Node:
    """Appends to an argument that is a list."""
    arguments = list(graph.definition(node.op).input_arg)
    index = [each.name for each in arguments].index(argument)
    end, listed = len(ports(node, arguments[: index + 1])), arguments[index]
    if listed.number_attr:
        attrs: dict[str, Any] = {listed.number_attr: node.attr(listed.number_attr).i + len(more)}
    else:
        types = node.attr(listed.type_list_attr).list.type
        attrs = {listed.type_list_attr: [*types, *map(graph.dtype, more)]}
    inputs = (*node.inputs[:end], *more, *node.inputs[end:])
    return node._replace(inputs=inputs).with_attrs(**attrs)


def digest(*parts: object) -> str:
    """For names that must change with what they name, since a Session keeps its old nodes."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
