"""Follows one component of a dataset back to the tensors that its values were taken from.

Values enter tf.data at an *inlet*: a result of a map function, an input of `from_tensor_slices`, a
padding value. They leave it at an *outlet*: an output of `get_next`, an argument of a function.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfra_compat.graph import constants
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import INT32, INT64, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.datasets import iterators, ops
from tfra_compat.lowering.datasets.bodies import Body
from tfra_compat.lowering.datasets.iterators import Iterator, Iterators

_VARIANT: int = tf.variant.as_datatype_enum


class Component(NamedTuple):
    dataset: Tensor
    position: int


@dataclasses.dataclass
class Supply:
    """Where the values of a component come from.

    Attributes:
      inlets: For a sparse or ragged component, the tensors of its values.
      sources: The ops that give values for which there is no tensor, such as a reader of files.
      obstacle: Why no other component can travel beside it. Empty if one can.
    """

    inlets: list[Tensor] = dataclasses.field(default_factory=list)
    paddings: list[Tensor] = dataclasses.field(default_factory=list)
    sources: list[str] = dataclasses.field(default_factory=list)
    obstacle: str = ""


class Pipelines:
    """Reads the datasets of a graph. It adds the bodies of their functions, and edits nothing."""

    def __init__(self, graph: Graph, running: Mapping[str, Node]) -> None:
        self.graph, self.iterators = graph, Iterators(graph, running)
        self.bodies: dict[tuple[str, str], Body] = {}
        self._arguments: dict[Tensor, Body] = {}
        self._supplies: dict[Component, Supply] = {}

    def body(self, node: Node, attr: str) -> Body:
        if (node.name, attr) not in self.bodies:
            body = self.bodies[node.name, attr] = Body(self.graph, node, attr)
            self._arguments.update(dict.fromkeys(body.elements, body))
        return self.bodies[node.name, attr]

    def body_taking(self, argument: Tensor) -> Body | None:
        return self._arguments.get(argument)

    def encoded(self, tensor: Tensor) -> Tensor:
        """For the values of a sparse or ragged outlet, the variant that they travel in."""
        node = self.graph[tensor]
        if node.op not in ops.DECODERS:
            return tensor
        is_values = self.graph.output_ports(node)[tensor.port].arg.name == ops.DECODERS[node.op]
        return self.graph.skip_identities(node.inputs[0]) if is_values else tensor

    def iterator_of(self, outlet: Tensor) -> Iterator | None:
        node = self.graph[outlet]
        if node.op not in iterators.READERS or node.name.startswith(self.prefixes):
            return None
        return self.iterators.read_by(node)

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Of the nodes in the datasets' functions."""
        return tuple(each.prefix for each in self.bodies.values())

    def infer_shapes(self, tensors: Iterable[Tensor]) -> None:
        """Lets the graph know the shapes in the functions that these tensors are in."""
        for owner, attr, _ in (each.node.rsplit("|", 2) for each in tensors if "|" in each.node):
            if body := self.bodies.get((owner, attr)):
                body.infer_shapes(self.spec(body.owner.inputs[0]) if attr == "f" else None)

    def passed_as(self, argument: Tensor) -> Component | None:
        """The component that a dataset's function gets as this argument."""
        body = self.body_taking(argument)
        if not body or body.attr != "f":
            return None
        return Component(body.owner.inputs[0], body.elements.index(argument))

    def dataset_of(self, initializer: Node) -> Tensor:
        if initializer.op == "OneShotIterator":
            return self.body(initializer, "dataset_factory").results[0]
        return initializer.inputs[0]

    def supplies(self, tensor: Tensor, of_relatives: bool = False) -> dict[str, Supply]:
        """For an outlet, by initializer, what it may give. Empty for any other tensor."""
        outlet, found = self.encoded(tensor), {}
        if self.graph.dtype(tensor) not in (INT32, INT64):
            return {}
        if component := self.passed_as(outlet):
            found[""] = component
        elif iterator := self.iterator_of(outlet):
            is_any = of_relatives or iterator.is_fed
            for each in (self.iterators.family_of(iterator) if is_any else iterator).initializers:
                found[each.name] = Component(self.dataset_of(each), outlet.port)
        for new in set(found.values()) - self._supplies.keys():
            self._supplies[new] = self._supply(new)
        return {name: self._supplies[each] for name, each in found.items()}

    def _supply(self, start: Component) -> Supply:
        graph, found = self.graph, Supply()

        def onward(component: Component) -> list[Component]:
            node = graph[component.dataset]
            earlier, inlet = self.earlier(component), self.inlet(component)
            if inlet and (values := self.values_of(inlet)):
                is_padding = ops.kind(node) == "PaddedBatch"
                (found.paddings if is_padding else found.inlets).append(values)
            elif inlet or not earlier:
                if guessed := self._guess_earlier(component):
                    where = graph.describe(node.name)
                    found.obstacle = f"they pass through {where}, where no key can follow them"
                    return guessed
                found.sources.append(node.name)
            found.obstacle = _why_not_cloned(graph, node) or found.obstacle
            return earlier

        list(walk([start], onward))
        return found

    def earlier(self, component: Component) -> list[Component]:
        """The components of other datasets that it takes its values from."""
        (dataset, position), graph = component, self.graph
        node = graph[dataset]
        if passed := ops.passed_inputs(graph, node):
            return [Component(node.inputs[at], position) for at in passed]
        if ops.kind(node) in ops.FLAT_MAPS:
            return [Component(self.body(node, "f").results[0], position)]
        if ops.kind(node) == "GroupByWindow":
            return [Component(self.body(node, "reduce_func").results[0], position)]
        if ops.kind(node) == "Zip":
            return self.zipped(node)[position : position + 1]
        if relayed := iterators.relayed(graph, node):
            initializers = self.iterators.named(relayed).initializers
            return [Component(each.inputs[0], position) for each in initializers]
        if (body := self.body_taking(dataset)) and self.spec(dataset):
            return [self.passed_as(dataset) or Component(body.owner.inputs[0], position)]
        return []

    def inlet(self, component: Component) -> Tensor | None:
        node, position = self.graph[component.dataset], component.position
        if ops.kind(node) in ops.MAPS:
            return self.body(node, "f").results[position]
        if ops.kind(node) == "PaddedBatch":
            return ops.inputs_of(self.graph, node, "padding_values")[position]
        return node.inputs[position] if ops.kind(node) in ops.TENSORS else None

    def values_of(self, inlet: Tensor) -> Tensor | None:
        if self.graph.dtype(inlet) in (INT32, INT64):
            return inlet
        node = self.graph[self.graph.skip_identities(inlet)]
        if node.op not in ops.ENCODERS:
            return None
        return ops.inputs_of(self.graph, node, ops.ENCODERS[node.op])[0]

    def _guess_earlier(self, component: Component) -> list[Component]:
        """Only to explain an obstacle: an unknown op that keeps the types may keep the values."""
        node = self.graph[component.dataset]
        if not node.inputs or self.graph.dtype(node.inputs[0]) != _VARIANT:
            return []
        before, after = self.spec(node.inputs[0]), self.spec(component.dataset)
        is_alike = before and after and before.types == after.types
        return [Component(node.inputs[0], component.position)] if is_alike else []

    def zipped(self, node: Node) -> list[Component]:
        """The components of a zip's inputs. Empty if the graph does not tell their number."""
        # A reader of files does not list its one component.
        counts = [len(spec.types) if spec else 1 for spec in map(self.spec, node.inputs)]
        if sum(counts) != len(node.attr("output_types").list.type):
            return []
        return [Component(each, at) for each, n in zip(node.inputs, counts) for at in range(n)]

    def spec(self, dataset: Tensor) -> ops.Spec | None:
        graph, node = self.graph, self.graph[dataset]
        if node.op in ("Identity", "WrapDatasetVariant"):
            return self.spec(node.inputs[0])
        body = self.body_taking(dataset)
        if not body:
            # The attributes of a call or a reader describe other things.
            is_dataset = "Dataset" in node.op and node.op not in iterators.READERS
            return ops.spec_of(node) if is_dataset else None
        window = self.passed_as(dataset)
        if not window:
            # The window of `group_by_window`.
            return self.spec(body.owner.inputs[0])
        maker = graph[window.dataset]
        while ops.kind(maker) != "Window" and ops.passed_inputs(graph, maker) == [0]:
            maker = graph[maker.inputs[0]]
        whole = self.spec(maker.inputs[0]) if ops.kind(maker) == "Window" else None
        return whole.pick([window.position]) if whole else None


def _why_not_cloned(graph: Graph, node: Node) -> str:
    if ops.kind(node) == "Cache" and constants.value_of(graph, node.inputs[1]) != b"":
        where = graph.describe(node.name)
        return f"{where} may keep them in a file, which holds only bucket ids. Hash after the cache"
    if ops.kind(node).startswith("Shuffle") and not node.attr("reshuffle_each_iteration").b:
        has_seed = any(constants.integer(graph, each) != 0 for each in node.inputs[2:4])
        if not has_seed and _is_read_twice(graph, node):
            where = graph.describe(node.name)
            return f"a copy of {where} would have another order than its other reader. Seed it"
    return ""


def _is_read_twice(graph: Graph, dataset: Node) -> bool:
    def readers(name: str) -> list[str]:
        is_dataset = [port.dtype for port in graph.output_ports(graph[name])] == [_VARIANT]
        return [user.name for user, _ in graph.consumers(name)] if is_dataset else []

    return any(len(readers(name)) > 1 for name in walk([dataset.name], readers))
