"""Nodes and tensors as immutable values, and what an op's definition says about them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.internals import AttrValue, OpDef, op_def_registry

BOOL: int = tf.bool.as_datatype_enum
INT32: int = tf.int32.as_datatype_enum
INT64: int = tf.int64.as_datatype_enum
FLOAT: int = tf.float32.as_datatype_enum
RESOURCE: int = tf.resource.as_datatype_enum
STRING: int = tf.string.as_datatype_enum
TABLE_DTYPES = frozenset(
    dtype.as_datatype_enum for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16)
)

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type"}


class Tensor(NamedTuple):
    node: str
    port: int = 0

    @classmethod
    def parse(cls, name: str) -> Tensor:
        node, _, port = name.partition(":")
        return cls(node, int(port or 0))

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


class Node(NamedTuple):
    name: str
    op: str
    inputs: tuple[Tensor, ...]
    controls: tuple[str, ...]
    device: str
    attrs: Mapping[str, AttrValue]

    @classmethod
    def parse(cls, proto: tf.NodeDef) -> Node:
        inputs, controls = [], []
        for name in proto.input:
            if name[0] == "^":
                controls.append(name[1:])
            else:
                inputs.append(Tensor.parse(name))
        return cls(proto.name, proto.op, tuple(inputs), tuple(controls), proto.device, proto.attr)

    def to_proto(self) -> tf.NodeDef:
        inputs = [*map(str, self.inputs), *(f"^{name}" for name in self.controls)]
        return tf.NodeDef(
            name=self.name, op=self.op, input=inputs, device=self.device, attr=dict(self.attrs)
        )

    def attr(self, name: str) -> AttrValue:
        """The attribute, its default, or an empty value."""
        if name in self.attrs:
            return self.attrs[name]
        definition = op_def_registry.get(self.op)
        declared = definition.attr if definition else ()
        return next((each.default_value for each in declared if each.name == name), AttrValue())

    def renamed(self, name: str) -> Node:
        """A clone that is free to give another shape."""
        return self.without_attr("_output_shapes")._replace(name=name)

    def twin(self, name: str) -> Node:
        """A clone with no marks, colocation or known shapes, for other inputs or another device."""
        attrs = {key: value for key, value in self.attrs.items() if key[0] != "_"}
        return self._replace(name=name, attrs=attrs)

    def without_attr(self, name: str) -> Node:
        return self._replace(attrs={key: value for key, value in self.attrs.items() if key != name})

    def with_attrs(self, **values: Any) -> Node:
        return self._replace(attrs={**self.attrs, **encode_attrs(self.op, values)})

    def with_input(self, index: int, tensor: Tensor) -> Node:
        return self._replace(inputs=(*self.inputs[:index], tensor, *self.inputs[index + 1 :]))

    def with_controls(self, names: Iterable[str]) -> Node:
        return self._replace(controls=tuple(dict.fromkeys([*self.controls, *names])))

    def colocation(self) -> list[str]:
        if "_class" not in self.attrs:
            return []
        return [group.decode().removeprefix("loc:@") for group in self.attrs["_class"].list.s]


def encode_attrs(op: str, values: Mapping[str, Any]) -> dict[str, AttrValue]:
    kinds = {attr.name: attr.type for attr in op_def_registry.get(op).attr}
    return {name: _encode(kinds[name], value) for name, value in values.items()}


def _encode(kind: str, value: Any) -> AttrValue:
    if kind == "shape":
        return AttrValue(shape=tf.TensorShape(value).as_proto())
    if kind == "tensor":
        return AttrValue(tensor=value)
    if kind.startswith("list("):
        items = [each.encode() if isinstance(each, str) else each for each in value]
        return AttrValue(list=AttrValue.ListValue(**{_FIELDS[kind[5:-1]]: items}))
    return AttrValue(**{_FIELDS[kind]: value.encode() if isinstance(value, str) else value})


class Port(NamedTuple):
    """One input or output of a node: element `offset` of the op's argument `arg`."""

    arg: OpDef.ArgDef
    offset: int
    dtype: int


def ports(node: Node, args: Sequence[OpDef.ArgDef]) -> list[Port]:
    found = []
    for arg in args:
        if arg.type_list_attr:
            dtypes = list(node.attr(arg.type_list_attr).list.type)
        else:
            count = node.attr(arg.number_attr).i if arg.number_attr else 1
            dtypes = [node.attr(arg.type_attr).type if arg.type_attr else arg.type] * count
        found += [Port(arg, offset, dtype) for offset, dtype in enumerate(dtypes)]
    return found


def dims_of(shape: Any) -> tuple[int, ...] | None:
    """The sizes in a shape proto, if all are known."""
    dims = tuple(dim.size for dim in shape.dim)
    return None if shape.unknown_rank or -1 in dims else dims
