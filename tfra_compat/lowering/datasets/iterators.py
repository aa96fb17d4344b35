"""Finds the iterators that must agree on their components, with all that fills and reads them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph import functions
from tfra_compat.graph.graph import Graph, enclosing_calls, is_in_body
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.internals import AttrValue
from tfra_compat.lowering.datasets import ops
from tfra_compat.lowering.datasets.ops import Extra

# Their outputs are the components.
READERS = ("DatasetToSingleElement", "IteratorGetNext", "IteratorGetNextSync", "OptionalGetValue")
_FROM_HANDLES = ("IteratorFromStringHandle", "IteratorFromStringHandleV2")
_ITERATORS = (
    *("AnonymousIterator", "AnonymousIteratorV2", "AnonymousIteratorV3", "Iterator", "IteratorV2"),
    *("MultiDeviceIterator", "OneShotIterator", *_FROM_HANDLES),
)
_HANDING_ON = ("Enter", "Identity", "IteratorGetNextAsOptional", "Switch", "_Arg")
_INITIALIZERS = ("MakeIterator", "MultiDeviceIteratorInit")
_INDIFFERENT = (
    *("DeleteIterator", "DestroyResourceOp", "IteratorGetDevice", "OptionalHasValue"),
    "MultiDeviceIteratorToStringHandle",
)
GENERATOR_FUNCTIONS = ("init_func", "next_func", "finalize_func")
_RECORD = "_tfra_compat_extras"


@dataclasses.dataclass
class Iterator:
    """An iterator as the user's graph has it. `get_single_element` counts as one."""

    node: Node
    # The ops that give it a dataset, which may be `node` itself.
    initializers: list[Node] = dataclasses.field(default_factory=list)
    # The other ops that list its components.
    readers: list[Node] = dataclasses.field(default_factory=list)
    string_handles: list[Node] = dataclasses.field(default_factory=list)
    # The ops that take it for anything else, such as saving its state.
    others: list[Node] = dataclasses.field(default_factory=list)

    @property
    def is_fed(self) -> bool:
        """Whether it stands for any iterator whose string handle it is given."""
        return self.node.op in _FROM_HANDLES


class Record(NamedTuple):
    """A family as a Session first got it, which later lowerings must keep to."""

    extras: tuple[Extra, ...]
    initializers: tuple[str, ...]


@dataclasses.dataclass
class Family:
    """Iterators that a string handle or a MultiDeviceIterator ties together."""

    members: list[Iterator]
    extras: list[Extra]
    # If a Session already runs them with extras.
    record: Record | None

    @property
    def initializers(self) -> list[Node]:
        return [each for member in self.members for each in member.initializers]


class Iterators:
    def __init__(self, graph: Graph, running: Mapping[str, Node]) -> None:
        self._graph, self._running = graph, running
        self._iterators: dict[str, Iterator] = {}
        self._families: dict[str, Family] = {}
        self._top_level: list[Node] | None = None

    def read_by(self, reader: Node) -> Iterator | None:
        node = reader
        if reader.op != "DatasetToSingleElement":
            node = self._graph[reader.inputs[0]]
            while node.op in _HANDING_ON:
                node = self._graph[node.inputs[0]]
            if node.op not in _ITERATORS:
                return None
        return self.named(node.name)

    def named(self, name: str) -> Iterator:
        if name not in self._iterators:
            self._iterators[name] = _uses(self._graph, self._graph[name])
        return self._iterators[name]

    def family_of(self, iterator: Iterator) -> Family:
        name = iterator.node.name
        if name not in self._families:
            family = self._find_family(name)
            self._families.update((each.node.name, family) for each in family.members)
        return self._families[name]

    def _find_family(self, name: str) -> Family:
        names = sorted(walk([name], self._relatives))
        running = {each: self._record_of(each) for each in names if each in self._running}
        records = set(filter(None, running.values()))
        if not records:
            return Family(list(map(self.named, names)), [], None)
        # Those that a Session runs with other components can no longer join. If a handle mixes
        # them up, TensorFlow says so.
        for_new_ones = next(iter(records)) if len(records) == 1 else None
        record = running.get(name, for_new_ones)
        members = [self.named(each) for each in names if running.get(each, for_new_ones) == record]
        return Family(members, list(record.extras), record) if record else Family(members, [], None)

    def with_extras(self) -> list[Family]:
        """The families that have extras, or had them when the graph was last lowered."""
        for name, node in self._running.items():
            if _RECORD in node.attrs and self._record_of(name):
                self.family_of(self.named(name))
        return list({id(each): each for each in self._families.values() if each.extras}.values())

    def _record_of(self, name: str) -> Record | None:
        running, own = self._running[name], self._graph.nodes.get(name)
        # In an export that was loaded, the extras are stock components.
        if _RECORD not in running.attrs or not own or _RECORD in own.attrs:
            return None
        extras, initializers = json.loads(running.attrs[_RECORD].s)
        return Record(tuple(Extra(*each) for each in extras), tuple(initializers))

    def is_running(self, node: Node) -> bool:
        return node.name in self._running

    def _relatives(self, name: str) -> Iterable[str]:
        if self._top_level is None:
            found = self._graph.of_type(*_ITERATORS)
            self._top_level = [node for node in found if not is_in_body(node.name)]
        one = self.named(name)
        for other in (self.named(node.name) for node in self._top_level):
            if self._may_get_elements(one, other) or self._may_get_elements(other, one):
                yield other.node.name

    def _may_get_elements(self, taker: Iterator, giver: Iterator) -> bool:
        if taker.is_fed:
            return bool(giver.string_handles) and _are_alike(taker.node, giver.node)
        if giver.node.op != "MultiDeviceIterator":
            return False
        graph = self._graph

        def passed(dataset: Tensor) -> list[Tensor]:
            return [graph[dataset].inputs[at] for at in ops.passed_inputs(graph, graph[dataset])]

        datasets = [each.inputs[0] for each in taker.initializers if each.op == "MakeIterator"]
        return any(
            relayed(graph, graph[each]) == giver.node.name for each in walk(datasets, passed)
        )

    def why_fixed(self, family: Family) -> str:
        """Why the family's components cannot change. Empty if they can."""
        graph = self._graph
        for name in sorted(walk([family.members[0].node.name], self._relatives)):
            if name in self._running:
                return f"a Session was already running {graph.describe(name)}"
        for member in family.members:
            where = graph.describe(member.node.name)
            if member.node.attr("shared_name").s:
                return f"{where} has a shared_name, by which other graphs may read it"
            for other in member.others:
                return why_not_served(graph, other)
            if member.string_handles and _is_read_in_a_function(graph, member.node):
                return f"a function may read {where} by its string handle"
        return ""


def why_not_served(graph: Graph, other: Node) -> str:
    if other.op in ("DeserializeIterator", "SerializeIterator"):
        return (
            f"{graph.describe(other.name)} keeps an iterator's state in checkpoints, and the "
            "elements in that state hold only bucket ids"
        )
    return f"{graph.describe(other.name)} takes their iterator"


def _uses(graph: Graph, node: Node) -> Iterator:
    found = Iterator(node)
    if node.op in ("DatasetToSingleElement", "OneShotIterator"):
        found.initializers.append(node)

    def onward(handle: Tensor) -> Iterable[Tensor]:
        for user, _ in graph.consumers(handle):
            if functions.is_call(graph, user):
                functions.expand(graph, user)
        for user, position in graph.consumers(handle):
            if user.op in (*READERS, "IteratorGetNextAsOptional"):
                found.readers.append(user)
            if user.op in _HANDING_ON:
                yield from graph.outputs(user)
            elif functions.is_loop(user) and functions.loop_invariant_result(graph, user, position):
                yield Tensor(user.name, position)
            elif user.op in _INITIALIZERS:
                found.initializers.append(user)
            elif user.op == "IteratorToStringHandle":
                found.string_handles.append(user)
            elif functions.is_call(graph, user) and not functions.is_loop(user):
                continue
            elif user.op not in (*READERS, *_INDIFFERENT) and not _is_handed_round(graph, user):
                found.others.append(user)

    if node.op != "DatasetToSingleElement":
        list(walk([Tensor(node.name)], onward))
    return found


def _is_handed_round(graph: Graph, node: Node) -> bool:
    """Whether it is the result by which a loop's body keeps an input for its next round."""
    if node.op != "_Retval" or not functions.is_loop(call := graph[enclosing_calls(node.name)[0]]):
        return False
    return functions.loop_invariant_result(graph, call, functions.result_of(node).port) == node.name


def _are_alike(one: Node, other: Node) -> bool:
    """As TensorFlow checks a string handle."""
    first, second = ops.spec_of(one), ops.spec_of(other)
    if not first or not second or first.types != second.types:
        return False
    return all(
        tf.TensorShape(left).is_compatible_with(tf.TensorShape(right))
        for left, right in zip(first.shapes, second.shapes)
    )


def _is_read_in_a_function(graph: Graph, iterator: Node) -> bool:
    """The functions of `copy_to_device` do not count: they read an iterator of their own."""
    nodes = [each for function in graph.functions.values() for each in function.node_def]
    generators = [Node.parse(each) for each in nodes if each.op == "GeneratorDataset"]
    generators += graph.of_type("GeneratorDataset")

    def callees(name: str) -> list[str]:
        calls = (each for each in graph.functions[name].node_def if each.op == "RemoteCall")
        return [each.attr["f"].func.name for each in calls]

    names = (each.attrs[attr].func.name for each in generators for attr in GENERATOR_FUNCTIONS)
    exempt = set(walk(names, callees))
    return any(
        each.op in _FROM_HANDLES and _are_alike(Node.parse(each), iterator)
        for name, function in graph.functions.items()
        if name not in exempt
        for each in function.node_def
    )


def relayed(graph: Graph, dataset: Node) -> str | None:
    """The MultiDeviceIterator whose elements a generator brings to one device."""
    for each in dataset.inputs if dataset.op == "GeneratorDataset" else ():
        if graph[each].op == "MultiDeviceIteratorToStringHandle":
            return graph.skip_identities(graph[each].inputs[0]).node
    return None


def with_record(iterator: Node, family: Family) -> Node:
    initializers = tuple(each.name for each in family.initializers)
    text = json.dumps(family.record or Record(tuple(family.extras), initializers))
    return iterator._replace(attrs={**iterator.attrs, _RECORD: AttrValue(s=text.encode())})
