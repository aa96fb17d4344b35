"""A GraphDef indexed both ways, which passes read and edit.

The bodies of called functions join the same graph (see functions.py), under names of the form
`<call>|<branch>|<node>`. A node that a pass adds is named after the one that it serves. Lowering a
grown graph again therefore gives the same names, and a Session imports only those that are new.

Edits to a fork keep the order of execution. A node that takes the name of another, and an op on a
table that serves another, run after all that the other ran after, and cause it to run (order.py).
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Union

import tensorflow.compat.v1 as tf

from tfra_compat.graph.nodes import Node, Port, Tensor, encode_attrs, ports
from tfra_compat.graph.order import CONTROL, Order, edges_of, is_barrier, takes_a_handle
from tfra_compat.graph.walk import walk
from tfra_compat.internals import FunctionDef, OpDef, op_def_registry

Inputs = Sequence[Union[Tensor, Sequence[Tensor]]]


class Hints(Protocol):
    """What the user's Python graph knows and its GraphDef does not."""

    def shape(self, tensor: Tensor) -> tf.TensorShape: ...

    def source_line(self, node: str) -> str | None: ...

    def global_step(self) -> str | None: ...


class RunFeed(NamedTuple):
    """What a Session feeds to the runs of `node` that have any of `ops`, and to the others."""

    node: str
    ops: frozenset[str]
    with_ops: dict[Tensor, Any]
    without_ops: dict[Tensor, Any]


def derived_name(name: str, role: str) -> str:
    return f"{name}/TfraCompat/{role}"


def is_in_body(name: str) -> bool:
    return "|" in name


def enclosing_calls(name: str) -> list[str]:
    """The calls whose bodies hold the node, innermost first."""
    calls = []
    while is_in_body(name):
        name = name.rsplit("|", 2)[0]
        calls.append(name)
    return calls


class Graph:
    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.nodes: dict[str, Node] = {}
        self.functions: dict[str, FunctionDef] = {}
        self._users: dict[str, dict[str, None]] = {}
        self._output_ports: dict[str, tuple[Node, list[Port]]] = {}
        self._start_edits(None)

    def _start_edits(self, base: Graph | None) -> None:
        # What this graph is a fork of.
        self.base = base
        self.order = Order(self, base or self)
        self._own_users: set[str] = set()
        self.changed: dict[str, None] = {}
        # Nodes whose work others have taken over. They run only if they are fetched.
        self.retired: set[str] = set()
        # By tensor, the reason.
        self.unfeedable: dict[Tensor, str] = {}
        self.unfetchable: dict[Tensor, str] = {}
        # By tensor, the updates that cannot be in a run that fetches it, and their tables.
        self.unfetchable_with: dict[Tensor, dict[str, str]] = {}
        # Ops that a run must have all or none of, and pairs that it cannot have, with their table.
        self.only_together: dict[tuple[str, ...], str] = {}
        self.never_together: dict[tuple[str, ...], str] = {}
        # Each under a name of its own.
        self.run_feeds: dict[str, RunFeed] = {}
        # A value fed to the key must also be fed to these.
        self.feed_aliases: dict[Tensor, list[Tensor]] = {}
        # A run that feeds one of the first takes, for each key of the second, its value instead.
        self.inside_fusions: set[Tensor] = set()
        self.detours: dict[Tensor, Tensor] = {}
        # Of tensors that `hints` does not know.
        self.shapes: dict[Tensor, tf.TensorShape] = {}

    def fork(self) -> Graph:
        """A copy with no edits yet. This graph must not change while the copy is in use."""
        forked = copy.copy(self)
        forked.nodes, forked.functions = dict(self.nodes), dict(self.functions)
        forked._users = dict(self._users)
        forked._start_edits(self)
        return forked

    # Reading

    def __getitem__(self, name: str | Tensor) -> Node:
        return self.nodes[name if isinstance(name, str) else name.node]

    def of_type(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.op in ops]

    def users(self, name: str) -> list[Node]:
        """The nodes with a data or control edge from this one."""
        return [self.nodes[user] for user in self._users.get(name, ())]

    def consumers(self, source: str | Tensor) -> list[tuple[Node, int]]:
        """The inputs that read one tensor, or any output of a node."""
        whole_node = isinstance(source, str)
        return [
            (user, index)
            for user in self.users(self[source].name)
            for index, tensor in enumerate(user.inputs)
            if (tensor.node if whole_node else tensor) == source
        ]

    def descendants(
        self,
        names: Iterable[str],
        controls: bool = False,
        stop: Callable[[Node], bool] = lambda node: False,
    ) -> set[str]:
        """`names` and all that they feed. Nodes that `stop` accepts are included, not passed."""

        def onward(name: str) -> Iterable[str]:
            node = self.nodes[name]
            return () if stop(node) else self._successors(node, controls)

        return set(walk(names, onward))

    def _successors(self, node: Node, controls: bool) -> Iterator[str]:
        if node.op == "_Retval":
            yield enclosing_calls(node.name)[0]
        for user in self.users(node.name):
            if controls or any(tensor.node == node.name for tensor in user.inputs):
                yield user.name

    def definition(self, op: str) -> OpDef:
        return self.functions[op].signature if op in self.functions else op_def_registry.get(op)

    def input_ports(self, node: Node) -> list[Port]:
        return ports(node, self.definition(node.op).input_arg)

    def output_ports(self, node: Node) -> list[Port]:
        # RestoreV2 has thousands of outputs, and is asked about each.
        known = self._output_ports.get(node.name)
        if known is None or known[0] is not node:
            known = self._output_ports[node.name] = (
                node,
                ports(node, self.definition(node.op).output_arg),
            )
        return known[1]

    def outputs(self, node: Node) -> list[Tensor]:
        return [Tensor(node.name, port) for port in range(len(self.output_ports(node)))]

    def named_inputs(self, node: Node) -> dict[str, Tensor]:
        return {port.arg.name: each for port, each in zip(self.input_ports(node), node.inputs)}

    def dtype(self, tensor: Tensor) -> int:
        return self.output_ports(self[tensor])[tensor.port].dtype

    def shape(self, tensor: Tensor) -> tf.TensorShape:
        node = self[tensor]
        if node.op == "Const":
            return tf.TensorShape(node.attr("value").tensor.tensor_shape)
        return self.shapes[tensor] if tensor in self.shapes else self.hints.shape(tensor)

    def has_one_element(self, tensor: Tensor) -> bool:
        return bool(self.shape(tensor).num_elements() == 1)

    def may_be_scalar(self, tensor: Tensor) -> bool:
        return not self.shape(tensor).rank

    def skip_identities(self, tensor: Tensor) -> Tensor:
        while self[tensor].op == "Identity":
            tensor = self[tensor].inputs[0]
        return tensor

    def cloned_barrier(self, node: Node) -> Node | None:
        """The stateful or control flow op that `node` is a clone of, and so does the work of."""
        original = self.nodes.get(node.name.rpartition("/TfraCompat/")[0])
        return original if original and original.op == node.op and is_barrier(node.op) else None

    def describe(self, name: str) -> str:
        """The op, its name, and the user's line that made it."""
        served = name.partition("/TfraCompat/")[0]
        # In an export that was loaded, such a name is all that a node has.
        original = served if served in self.nodes else name
        line = self.hints.source_line(original.partition("|")[0])
        where = f" at {line}" if line else ""
        return f"{self.nodes[original].op} '{original.rpartition('|')[2]}'{where}"

    # Editing

    def load(self, node: Node) -> None:
        """Adds or replaces a node, without counting it as an edit."""
        if node.name in self.nodes:
            for source in self._sources(self.nodes[node.name]):
                self._users_of(source).pop(node.name)
        self.nodes[node.name] = node
        for source in self._sources(node):
            self._users_of(source)[node.name] = None

    @staticmethod
    def _sources(node: Node) -> set[str]:
        return {*(tensor.node for tensor in node.inputs), *node.controls}

    def _users_of(self, name: str) -> dict[str, None]:
        if name not in self._own_users:
            self._own_users.add(name)
            self._users[name] = dict(self._users.get(name, ()))
        return self._users[name]

    def put(self, node: Node, *served: Node, merged: Container[str] = ()) -> Tensor:
        """Adds or replaces a node.

        Args:
          node: It gets the control edges that it needs to keep the order of the node it replaces.
          *served: Nodes under other names whose order it must keep too.
          merged: The stateful ops behind those, whose work it does as well.
        """
        if self.base:
            original = self.nodes.get(node.name) or self.cloned_barrier(node)
            node = self._in_order(node, [*served, *filter(None, [original])], merged)
        return self._store(node)

    def _store(self, node: Node) -> Tensor:
        self.load(node)
        self.changed[node.name] = None
        return Tensor(node.name)

    def _in_order(self, node: Node, originals: list[Node], merged: Container[str]) -> Node:
        edges = [edge for each in originals for edge in edges_of(each)]
        if node.op in ("Merge", "_Arg", "_Retval"):
            # They only hand on one input, which must bring its own order.
            edges = [edge for edge in edges if edge.port == CONTROL]
        stand_ins = self.order.stand_ins
        if gone := [name for name in node.controls if name in stand_ins or name in merged]:
            edges += [Tensor(name, CONTROL) for name in gone]
            node = node._replace(controls=tuple(c for c in node.controls if c not in gone))
        lost = self.order.lost(node, edges, merged)
        return node.with_controls(map(self._as_control, lost)) if lost else node

    def _as_control(self, edge: Tensor) -> str:
        if edge.port == CONTROL:
            return edge.node
        # An edge from the op itself would run it though the tensor is fed, or its branch not taken.
        source = self[edge]
        name = derived_name(source.name, f"done_{edge.port}")
        return self._store(self.make(name, "Identity", [edge], source.device)).node

    def remove(self, names: Iterable[str]) -> None:
        """The caller sees to it that no other node still reads them."""
        for name in names:
            for source in self._sources(self.nodes.pop(name)):
                self._users_of(source).pop(name)
            self.changed.pop(name, None)

    def make(self, name: str, op: str, inputs: Inputs, device: str = "", **attrs: Any) -> Node:
        """A node with one item of `inputs` per argument. Their types and counts are inferred."""
        flat: list[Tensor] = []
        for arg, given in zip(self.definition(op).input_arg, inputs):
            tensors = [given] if isinstance(given, Tensor) else list(given)
            flat += tensors
            if arg.number_attr:
                attrs[arg.number_attr] = len(tensors)
            if arg.type_list_attr:
                attrs[arg.type_list_attr] = [self.dtype(tensor) for tensor in tensors]
            if arg.type_attr and arg.type_attr not in attrs:
                attrs[arg.type_attr] = self.dtype(tensors[0])
        return Node(name, op, tuple(flat), (), device, encode_attrs(op, attrs))

    def add(self, near: Node, role: str, op: str, *inputs: Any, **attrs: Any) -> Tensor:
        """Adds a node that serves `near`, on its device unless `device` says otherwise."""
        attrs.setdefault("device", near.device)
        node = self.make(derived_name(near.name, role), op, inputs, **attrs)
        return self.put(node, near) if takes_a_handle(op) else self.put(node)

    def add_constant(
        self, near: Node, role: str, value: Any, dtype: int, frame: Tensor | None = None
    ) -> Tensor:
        """In a loop, a constant needs an edge from a tensor of that loop: `frame`."""
        proto = tf.make_tensor_proto(value, tf.as_dtype(dtype))
        name = derived_name(near.name, role)
        node = self.make(name, "Const", [], near.device, dtype=dtype, value=proto)
        return self.put(node.with_controls([frame.node] if frame else []))

    def replace(
        self, node: Node, op: str, *inputs: Any, merged: Container[str] = (), **attrs: Any
    ) -> Tensor:
        """Puts another op under the name of `node`, with its placement and its order."""
        new = self.make(node.name, op, inputs, node.device, **attrs)
        kept = {"_class": node.attrs["_class"]} if "_class" in node.attrs else {}
        new = new._replace(attrs={**new.attrs, **kept}, controls=node.controls)
        return self.put(new, node, merged=merged)

    def rewire(self, name: str, index: int, tensor: Tensor) -> None:
        self.put(self.nodes[name].with_input(index, tensor))

    def relay(self, name: str, index: int, tensor: Tensor) -> None:
        """A quicker `rewire`, for a tensor that is computed from the input that it replaces."""
        self._store(self.nodes[name].with_input(index, tensor))

    def wait_for(self, name: str, others: Iterable[str]) -> None:
        self.put(self.nodes[name].with_controls(others))

    def skip(self, name: str, instead: Sequence[Tensor] | None = None) -> None:
        """Lets later edits drop a node. They keep what it waited for, or what `instead` does."""
        edges = edges_of(self.nodes[name]) if instead is None else instead
        self.order.stand_ins[name] = edges

    def move_control_edges(self, old: str, new: Sequence[str]) -> None:
        """Makes all that waits for `old`, now or after later edits, wait for `new` instead."""
        self.skip(old, [Tensor(name, CONTROL) for name in new])
        self._stop_waiting_for(old)

    def _stop_waiting_for(self, name: str) -> None:
        for user in self.users(name):
            if name in user.controls:
                self.put(self.nodes[user.name])

    def bypass(self, name: str, reason: str) -> None:
        """Records that a value fed to this node's outputs would no longer have its effect."""
        for tensor in self.outputs(self.nodes[name]):
            self.unfeedable.setdefault(tensor, reason)

    def retire(self, names: Iterable[str], reason: str) -> None:
        """Comes before the edits that drop these nodes, which would keep the stateful ones."""
        for name in names:
            self.retired.add(name)
            if name not in self.order.stand_ins:
                self.skip(name)
            self._stop_waiting_for(name)
            self.bypass(name, reason)

    def refuse(self, node: Node, message: str) -> None:
        """Makes the node fail when it is run."""
        dtypes = [port.dtype for port in self.output_ports(node)]
        refusal = self.make(node.name, "TfraCompatRefuse", [], T=dtypes, message=message)
        # Its inputs decide in which branch or loop it runs.
        self._store(refusal.with_controls(edge.node for edge in edges_of(node)))
