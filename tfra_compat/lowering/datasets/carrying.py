"""Carries an extra component beside a stock one, from its inlets to an outlet.

The datasets on the way are cloned, with the extras after their stock components. So whatever else
reads a dataset gets its stock elements, and a dataset that a Session already runs can still serve
a new initializer. Iterators cannot be cloned. They change in place, with all ops that read them.

`carry` only notes what each dataset needs. `close` then makes one clone of each.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import tensorflow.compat.v1 as tf

from tfra_compat.graph import functions, key_flow
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.internals import FunctionDef
from tfra_compat.lowering.datasets import bodies, iterators, ops, relays
from tfra_compat.lowering.datasets.iterators import Family, Iterator
from tfra_compat.lowering.datasets.ops import Extra
from tfra_compat.lowering.datasets.pipelines import Component, Pipelines

# Gives the int64 tensor that is to travel beside an inlet, in the inlet's shape.
Beside = Callable[[Tensor], Tensor]
# The label of a stock component.
_STOCK = ""
_NO_KEYS = (
    "This op was added after its iterator had begun to give whole hashes beside bucket ids. Build "
    "the whole graph before the first run, or use keep_buckets=True"
)


class Carrier:
    def __init__(self, pipelines: Pipelines) -> None:
        self.pipelines, self._graph = pipelines, pipelines.graph
        # By dataset, its extras. For one that has inlets, the tensor that gives each.
        self._extras: dict[Tensor, dict[Extra, Tensor | None]] = collections.defaultdict(dict)
        # By the op whose function takes them, the extras of its input and their arguments.
        self._taken: dict[str, dict[Extra, Tensor]] = collections.defaultdict(dict)
        # By dataset, its clone and the components of that.
        self._clones: dict[Tensor, tuple[Tensor, list[Extra]]] = {}
        self._left_out: dict[tuple[str, int], str] = {}

    def leave_out(self, initializer: str, component: int, message: str) -> None:
        """If the component gets an extra, that initializer is to fail with `message`."""
        self._left_out[initializer, component] = message

    def carry(self, tensor: Tensor, label: str, beside: Beside) -> Tensor:
        """The extra of an outlet. `label` is part of a node's name."""
        graph, pipelines = self._graph, self.pipelines
        outlet = pipelines.encoded(tensor)
        if iterator := pipelines.iterator_of(outlet):
            family, extra = pipelines.iterators.family_of(iterator), Extra(outlet.port, label)
            if extra not in family.extras:
                family.extras.append(extra)
            for each in family.initializers:
                if (each.name, outlet.port) not in self._left_out:
                    self._need(Component(pipelines.dataset_of(each), outlet.port), label, beside)
            spec = self._spec(iterator.node)
            graph.put(ops.with_spec(graph[outlet], spec.extended(family.extras)))
            found = Tensor(outlet.node, len(spec.types) + family.extras.index(extra))
            graph.shapes[found] = tf.TensorShape(spec.shapes[outlet.port])
        else:
            component = pipelines.passed_as(outlet)
            assert component
            self._need(component, label, beside)
            found = self._argument(outlet, label)
        if outlet == tensor:
            return found
        decoder = graph[tensor].renamed(derived_name(tensor.node, f"{label}/decoded"))
        dtype = graph.output_ports(decoder)[tensor.port].arg.type_attr
        graph.put(decoder.with_input(0, found).with_attrs(**{dtype: INT64}))
        return Tensor(decoder.name, tensor.port)

    def _need(self, component: Component, label: str, beside: Beside) -> None:
        pipelines, extra = self.pipelines, Extra(component.position, label)
        extras = self._extras[component.dataset]
        if extra in extras:
            return
        extras[extra] = None
        if inlet := pipelines.inlet(component):
            extras[extra] = self._beside(inlet, label, beside)
        for each in pipelines.earlier(component):
            self._need(each, label, beside)
        if pipelines.passed_as(component.dataset):
            extras[extra] = self._argument(component.dataset, label)

    def _beside(self, inlet: Tensor, label: str, beside: Beside) -> Tensor:
        graph, values = self._graph, self.pipelines.values_of(inlet)
        assert values
        if values == inlet:
            return beside(inlet)
        encoder = graph[graph.skip_identities(inlet)]
        at = [port.arg.name for port in graph.input_ports(encoder)].index(ops.ENCODERS[encoder.op])
        clone = encoder.renamed(derived_name(encoder.name, f"{label}/encoded"))
        return graph.put(key_flow.with_int64_input(graph, clone, at, beside(values)))

    def _argument(self, stock: Tensor, label: str) -> Tensor:
        body, component = self.pipelines.body_taking(stock), self.pipelines.passed_as(stock)
        assert body and component
        extra, dtype = Extra(component.position, label), ops.extra_type(self._graph.dtype(stock))
        argument = body.placeholder(f"tfra_compat_element_{ops.digest(extra)}", dtype)
        return self._taken[body.owner.name].setdefault(extra, argument)

    def close(self) -> None:
        """Connects the iterators to the clones, and takes the bodies out of the graph."""
        graph, pipelines = self._graph, self.pipelines
        if pipelines.bodies:
            functions.collapse(graph, set(), within=pipelines.prefixes)
        for family in pipelines.iterators.with_extras():
            for member in family.members:
                self._extend(member, family)
        prefixes = pipelines.prefixes
        graph.remove([name for name in graph.nodes if name.startswith(prefixes)])

    def _extend(self, member: Iterator, family: Family) -> None:
        graph, pipelines = self._graph, self.pipelines
        unable = {
            each.name: self._left_out.get((each.name, extra.component), _NO_KEYS)
            for each in member.initializers
            for extra in family.extras
            if extra not in self._extras[pipelines.dataset_of(each)]
        }
        is_read_for_extras = any(each.name in graph.changed for each in member.readers)
        if unable and not is_read_for_extras and not pipelines.iterators.is_running(member.node):
            # It may have nothing in common with the others but its types.
            for each in member.string_handles:
                graph.refuse(each, next(iter(unable.values())))
            return
        spec = self._spec(member.node).extended(family.extras)
        for each in (member.node, *member.readers):
            if graph[each.name].op == each.op:
                node = ops.with_spec(graph[each.name], spec)
                graph.put(iterators.with_record(node, family) if each is member.node else node)
        for each in member.others:
            graph.refuse(each, f"{iterators.why_not_served(graph, each)}. {_NO_KEYS}")
        for each in (graph[e.name] for e in member.initializers if graph[e.name].op == e.op):
            if each.name in unable:
                graph.refuse(each, unable[each.name])
                continue
            dataset = self._view(pipelines.dataset_of(each), family.extras)
            if each.op == "OneShotIterator":
                graph.put(pipelines.body(each, "dataset_factory").called_by(each, [], [dataset]))
            else:
                graph.rewire(each.name, 0, dataset)

    @staticmethod
    def _spec(node: Node) -> ops.Spec:
        spec = ops.spec_of(node)
        assert spec
        return spec

    def _stock_spec(self, dataset: Tensor) -> ops.Spec:
        spec = self.pipelines.spec(dataset)
        assert spec
        return spec

    def _stock(self, dataset: Tensor) -> list[Extra]:
        return [Extra(at, _STOCK) for at in range(len(self._stock_spec(dataset).types))]

    def _view(self, dataset: Tensor, extras: Sequence[Extra]) -> Tensor:
        """The dataset with just these extras."""
        if not extras:
            return dataset
        if dataset not in self._clones:
            self._clones[dataset] = self._clone(dataset)
        clone, components = self._clones[dataset]
        if components == [*self._stock(dataset), *extras]:
            return clone
        name = derived_name(dataset.node, f"view_{ops.digest(clone, extras)}")
        return self._graph.put(self._picking(name, dataset, extras))

    def _picking(self, name: str, dataset: Tensor, extras: Sequence[Extra]) -> Node:
        """A map that puts a clone's components in order, and drops the other extras."""
        graph, stock = self._graph, self._stock_spec(dataset)
        clone, components = self._clones[dataset]
        function = FunctionDef()
        function.signature.name = "pick"
        for at, (component, label) in enumerate(components):
            dtype = stock.types[component]
            dtype = dtype if label == _STOCK else ops.extra_type(dtype)
            function.signature.input_arg.add(name=f"component_{at}", type=dtype)
        for at, each in enumerate([*self._stock(dataset), *extras]):
            given = function.signature.input_arg[components.index(each)]
            function.signature.output_arg.add(name=f"result_{at}", type=given.type)
            function.ret[f"result_{at}"] = given.name
        node = graph.make(
            name, "MapDataset", [clone, []], graph[dataset].device, preserve_cardinality=True
        )
        node = ops.with_function(node, "f", bodies.register(graph, function))
        return ops.with_spec(node, stock.extended(extras))

    def _clone(self, dataset: Tensor) -> tuple[Tensor, list[Extra]]:
        graph, pipelines, node = self._graph, self.pipelines, self._graph[dataset]
        extras, stock = list(self._extras[dataset]), self._stock_spec(dataset)
        given = list(filter(None, self._extras[dataset].values()))
        components, kind = [*self._stock(dataset), *extras], ops.kind(node)
        if kind == "Zip":
            return self._clone_zip(node)
        if relayed := iterators.relayed(graph, node):
            extras = pipelines.iterators.family_of(pipelines.iterators.named(relayed)).extras
            components = [*self._stock(dataset), *extras]
        for at in ops.passed_inputs(graph, node):
            node = node.with_input(at, self._view(node.inputs[at], extras))
        if kind == "Generator":
            node = relays.extended(graph, node, stock.of_extras(extras))
        elif kind == "PaddedBatch":
            shapes = ops.inputs_of(graph, node, "padded_shapes")
            more = [shapes[each.component] for each in extras]
            node = ops.with_more_inputs(graph, node, "padded_shapes", more)
            node = ops.with_more_inputs(graph, node, "padding_values", given)
        elif kind in ops.TENSORS:
            node = ops.with_more_inputs(graph, node, "components", given)
        elif kind in ops.FILTERS:
            node = self._ignoring(node, "predicate", extras)
        elif kind in ops.MAPS:
            node = self._mapping(node, [*pipelines.body(node, "f").results, *given])
        elif kind in ops.FLAT_MAPS:
            node = self._mapping(node, [self._view(pipelines.body(node, "f").results[0], extras)])
        elif kind == "GroupByWindow":
            node = self._grouping(node, extras)
        elif node.op == "Placeholder":
            # Each component has a window of its own.
            node = graph.make(node.name, "ZipDataset", [[dataset, *given]])
        if node.op not in ("Identity", "WrapDatasetVariant"):
            node = ops.with_spec(node, stock.extended(extras))
        return self._put_clone(node), components

    def _put_clone(self, node: Node) -> Tensor:
        functions_called = sorted(each.func.name for each in node.attrs.values())
        role = f"extended_{ops.digest(node.inputs, functions_called)}"
        return self._graph.put(node.renamed(derived_name(node.name, role)))

    def _clone_zip(self, node: Node) -> tuple[Tensor, list[Extra]]:
        stock, zipped = self._spec(node), self.pipelines.zipped(node)
        components: list[Extra] = []
        starts = [at for at, each in enumerate(zipped) if each.position == 0]
        for index, (start, end) in enumerate(zip(starts, [*starts[1:], len(zipped)])):
            extras = [e for e in self._extras[Tensor(node.name)] if start <= e.component < end]
            own = [Extra(each.component - start, each.label) for each in extras]
            node = node.with_input(index, self._view(node.inputs[index], own))
            components += [*(Extra(at, _STOCK) for at in range(start, end)), *extras]
        types, shapes = stock.pick([each.component for each in components])
        types = tuple(
            t if e.label == _STOCK else ops.extra_type(t) for t, e in zip(types, components)
        )
        return self._put_clone(ops.with_spec(node, ops.Spec(types, shapes))), components

    def _mapping(self, node: Node, results: list[Tensor]) -> Node:
        body, taken = self.pipelines.body(node, "f"), self._taken[node.name]
        node = node.with_input(0, self._view(node.inputs[0], list(taken)))
        return body.called_by(node, [*body.elements, *taken.values()], results)

    def _ignoring(self, node: Node, attr: str, extras: Sequence[Extra]) -> Node:
        """Its function gets the extras too, and has no use for them."""
        body = self.pipelines.body(node, attr)
        types = [ops.extra_type(self._graph.dtype(body.elements[e.component])) for e in extras]
        unused = [body.placeholder(f"tfra_compat_element_{at}", t) for at, t in enumerate(types)]
        return body.called_by(node, [*body.elements, *unused], body.results)

    def _grouping(self, node: Node, extras: Sequence[Extra]) -> Node:
        graph, body = self._graph, self.pipelines.body(node, "reduce_func")
        key, window = body.elements
        taken, argument = list(self._extras[window]), window
        if taken:
            argument = body.placeholder("tfra_compat_window", graph.dtype(window))
            self._clones[window] = argument, [*self._stock(window), *taken]
        result = self._view(body.results[0], extras)
        if taken:
            graph.load(self._picking(window.node, window, []))
            node = node.with_input(0, self._view(node.inputs[0], taken))
            node = self._ignoring(node, "key_func", taken)
        return body.called_by(node, [key, argument], [result])
