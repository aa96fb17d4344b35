"""Tells from the user's graph what one `Session.run` does, and what it takes to repeat it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator

import tensorflow.compat.v1 as tf

from tfra_compat.graph import families, gradients
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.walk import walk
from tfra_compat.internals import op_def_registry
from tfra_compat.options import Options
from tfra_compat.patches.user_graph import UserGraph

# They bring values from outside the graph, or from its other runs.
_INPUT = re.compile(
    r"(MultiDevice)?IteratorGetNext|DatasetToSingleElement|QueueDequeue|ReaderRead|"
    r"(Eager)?PyFunc|(OrderedMap|Map)?Unstage|Timestamp|.*Accumulator(Apply|Take)"
)
_BACKGROUND = re.compile(r"QueueEnqueue|.*AccumulatorTake")
_ASSIGNMENT = re.compile(r"(Resource)?(StridedSlice)?(Assign|CountUpTo)")
_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
# They prepare state that is in no variable.
_SET_UP = re.compile(r"MakeIterator|InitializeTable|LookupTableImport")


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A kind of run that trains, by the names in it.

    Attributes:
      executed: Its ops.
      inputs: The tensors that hold its batch. With those fed, it needs no input pipeline.
      updates: Of what the program asks for, the ops that change variables.
      outputs: And the floats that depend on none of them, such as the loss.
      draws: The outputs of its random ops. None if one is in a branch, loop or function.
      obstacle: Why it cannot be repeated, if it cannot.
    """

    executed: frozenset[str]
    inputs: list[str]
    updates: list[str]
    outputs: list[str]
    draws: list[str] | None
    obstacle: str


@dataclasses.dataclass(frozen=True)
class Run:
    """`evaluates` is true if it gives the model a batch from an input pipeline."""

    step: Step | None
    evaluates: bool
    set_up: list[str]


def is_random(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is not None and any(attr.name == "seed2" for attr in definition.attr)


def is_nested(graph: tf.Graph, name: str) -> bool:
    """Whether the op is in a branch, a loop or a function, where no run can fetch or feed it."""
    return "|" in name or graph.get_operation_by_name(name)._control_flow_context is not None


class Runs:
    def __init__(self, graph: tf.Graph) -> None:
        self._user = UserGraph(graph, Options())
        self._graph = self._user.lowering.source
        self.of = functools.cache(self._examine)

    def _examine(self, feeds: tuple[str, ...], wanted: tuple[str, ...]) -> Run:
        """`wanted` names the fetched tensors and the targets."""
        self._user.read_new_ops()
        executed = self._executed(feeds, wanted)
        inner = [each for name in executed for each in self._with_bodies(name)]
        ops = {each.op for each in inner}
        set_up = sorted(name for name in executed if _SET_UP.match(self._graph[name].op))
        if any(map(_BACKGROUND.match, ops)):
            return Run(None, False, set_up)
        if self._trains(inner):
            return Run(self._step(feeds, wanted, executed), False, set_up)
        return Run(None, any(map(_INPUT.match, ops)) and not ops.isdisjoint(_VARIABLES), set_up)

    def _executed(self, feeds: Collection[str], wanted: Collection[str]) -> set[str]:
        return self._user.lowering.executed(feeds, [each for each in wanted if each not in feeds])

    def _with_bodies(self, name: str) -> Iterator[Node]:
        """The node, and all in the functions that it calls. A dataset's are another matter."""

        def called(node: Node) -> Iterator[str]:
            for attr in (
                () if "Dataset" in node.op or "Iterator" in node.op else node.attrs.values()
            ):
                yield from (each.name for each in (attr.func, *attr.list.func) if each.name)
            if node.op in self._graph.functions:
                yield node.op

        def body(function: str) -> Iterator[Node]:
            for proto in self._graph.functions[function].node_def:
                yield Node(f"{name}||{proto.name}", proto.op, (), (), "", proto.attr)

        yield self._graph[name]
        for each in walk(
            called(self._graph[name]), lambda f: (g for n in body(f) for g in called(n))
        ):
            yield from body(each)

    def _trains(self, nodes: list[Node]) -> bool:
        updates = {node.op for node in nodes if families.is_training_op(node)}
        # A scatter with no lookup only loads rows.
        looks_up = any(node.op in families.LOOKUP_OPS for node in nodes)
        if any("Apply" in op or looks_up for op in updates):
            return True
        has_gradients = any(gradients.is_gradient(self._graph, node.name) for node in nodes)
        return has_gradients and any(map(_writes, nodes))

    def _step(self, feeds: tuple[str, ...], wanted: tuple[str, ...], executed: set[str]) -> Step:
        graph, user = self._graph, self._user.graph
        later: dict[str, list[str]] = collections.defaultdict(list)
        for name in executed:
            for edge in edges_of(graph[name]):
                later[edge.node].append(name)
        writers = (name for name in executed if any(map(_writes, self._with_bodies(name))))
        after_writes = set(walk(writers, later.__getitem__))
        updates = sorted({Tensor.parse(each).node for each in wanted} & after_writes)
        outputs = [
            each
            for each in wanted
            if ":" in each
            and Tensor.parse(each).node not in after_writes
            and user.get_tensor_by_name(each).dtype.is_floating
        ]
        inputs = sorted({*self._inputs(executed - after_writes)}.difference(feeds))
        repeated = self._executed([*feeds, *inputs], [*updates, *outputs])
        nodes = [each for name in sorted(repeated) for each in self._with_bodies(name)]
        random = [each for each in nodes if is_random(each.op)]
        draws = None
        if not any(is_nested(user, each.name) for each in random):
            draws = [str(tensor) for each in random for tensor in graph.outputs(each)]
        hidden = next((each for each in nodes if _INPUT.match(each.op)), None)
        obstacle = ""
        if hidden:
            where = graph.describe(hidden.name.partition("|")[0])
            obstacle = f"a step cannot be repeated, because what {where} does cannot be recorded"
        return Step(frozenset(executed), inputs, updates, outputs, draws, obstacle)

    def _inputs(self, names: set[str]) -> Iterator[str]:
        """No run can fetch a variant, such as a sparse batch, so what it unpacks to stands in."""
        graph, user = self._graph, self._user.graph

        def is_opaque(tensor: Tensor) -> bool:
            return graph.dtype(tensor) in (tf.variant, tf.resource)

        def unpacked(tensor: Tensor) -> list[Tensor]:
            readers = graph.consumers(tensor) if is_opaque(tensor) else ()
            return [out for node, _ in readers if node.name in names for out in graph.outputs(node)]

        sources = (graph[name] for name in names if _INPUT.match(graph[name].op))
        for tensor in walk((each for node in sources for each in graph.outputs(node)), unpacked):
            if not is_opaque(tensor) and not is_nested(user, tensor.node):
                yield str(tensor)


def _writes(node: Node) -> bool:
    return families.is_training_op(node) or bool(_ASSIGNMENT.match(node.op))
