"""Has v2 loops, branches and calls return a table's gradient as ids and rows, and not dense.

The gradient of a While adds that of each round to a loop variable of the table's size. Two lists
take the place of that variable, and the dense gradient is made from them after the loop.
"""

from __future__ import annotations

import copy

import tensorflow.compat.v1 as tf

from tfra_compat.graph import constants, functions
from tfra_compat.graph.graph import is_in_body
from tfra_compat.graph.nodes import INT64, Node, Tensor
from tfra_compat.lowering.restate import segments
from tfra_compat.lowering.restate.draft import Draft, Shape, Slices

_VARIANT: int = tf.variant.as_datatype_enum
_REASON = "it would be a swapped table's gradient for all its declared rows"


class Calls:
    """For the gradients of one variable.

    Attributes:
      made: The dense gradients that now stand for outputs of calls, and what they are made of.
    """

    def __init__(self, draft: Draft, shape: Shape, dtype: int) -> None:
        self._draft, self._graph = draft, draft.graph
        self._shape, self._dtype = shape, dtype
        self.made: dict[Tensor, Slices] = {}
        self._converted: dict[Tensor, Slices] = {}

    # Matching

    def scatters(self, tensor: Tensor) -> list[Node] | None:
        """The ops that scatter rows into a dense gradient. None if it has any other term."""
        return self._scatters(self._terms(tensor))

    def _scatters(self, terms: list[Tensor]) -> list[Node] | None:
        found = []
        for term in terms:
            node = self._graph[term]
            if node.op == "UnsortedSegmentSum":
                found.append(node)
                continue
            inner = self._terms_inside(node, term.port)
            more = None if inner is None else self._scatters([e for each in inner for e in each])
            if more is None:
                return None
            found += more
        return found

    def _terms(self, tensor: Tensor) -> list[Tensor]:
        """What a sum is made of, without its zeros."""
        node = self._graph[tensor]
        if node.op in ("AddN", "Identity", "_Retval"):
            return [term for each in node.inputs for term in self._terms(each)]
        return [] if constants.is_zero(self._graph, tensor) else [tensor]

    def _terms_inside(self, call: Node, port: int) -> list[list[Tensor]] | None:
        """Those of each branch. For a loop, those that it starts with, and those of a round."""
        graph = self._graph
        # A function that is called by its own name has no list of types to extend.
        if not functions.is_call(graph, call) or call.op in graph.functions:
            return None
        functions.expand(graph, call)
        terms = [self._terms(each.inputs[0]) for each in functions.results(graph, call, port)]
        if not functions.is_loop(call):
            return terms
        in_condition, so_far = (
            Tensor(each.name) for each in functions.arguments(graph, call, port)
        )
        if terms[0].count(so_far) != 1 or graph.consumers(in_condition):
            return None
        [result] = functions.results(graph, call, port)
        readers = graph.descendants([so_far.node], stop=lambda node: node.op == "_Retval")
        if any(
            graph[each].op not in ("AddN", "Identity")
            for each in readers - {so_far.node, result.name}
        ):
            return None
        return [self._terms(call.inputs[port]), [each for each in terms[0] if each != so_far]]

    # Editing

    def slices(self, tensor: Tensor, near: Node, role: str, frame: Tensor) -> Slices:
        """Of a gradient that `scatters` accepted."""
        return self._join(self._terms(tensor), near, role, frame)

    def _join(self, terms: list[Tensor], near: Node, role: str, frame: Tensor) -> Slices:
        pieces = []
        for term in terms:
            node = self._graph[term]
            if node.op == "UnsortedSegmentSum":
                scope = self._draft.scope(node, "flat", node.inputs[1])
                source = self._graph[self._graph.skip_identities(node.inputs[1])]
                if source.op in segments.GRADIENTS:
                    segments.lift_range_check(self._graph, source)
                rows = scope.reshape("rows", node.inputs[0], self._shape[1:])
                pieces.append(Slices(scope.reshape("ids", node.inputs[1], []), rows))
            else:
                pieces.append(self.convert(term))
        frame = pieces[0].ids if pieces else frame
        return self._draft.scope(near, role, frame).joined(pieces, self._shape[1:], self._dtype)

    def convert(self, output: Tensor) -> Slices:
        """Empties an output of a call that `scatters` accepted, and serves those that read it."""
        if output in self._converted:
            return self._converted[output]
        graph, call = self._graph, self._graph[output]
        terms = self._terms_inside(call, output.port)
        assert terms is not None
        convert = self._convert_loop if functions.is_loop(call) else self._convert_branches
        slices = self._converted[output] = convert(call, output.port, terms)
        forget_shape(self._draft, output)
        scope = self._draft.scope(call, f"gradient_{output.port}", slices.ids)
        dense = scope.add("dense", "UnsortedSegmentSum", *scope.dense_inputs(slices, self._shape))
        for user, position in graph.consumers(output):
            graph.relay(user.name, position, dense)
        if not is_in_body(call.name):
            self.made[self._draft.shaped(dense, self._shape)] = slices
            self._draft.superseded.add(dense.node)
            graph.unfetchable[output] = graph.unfeedable[output] = _REASON
        return slices

    def _empty(self, near: Node, port: int) -> Tensor:
        return self._draft.scope(near, f"gradient_{port}", near.inputs[0]).constant(
            "none", [], self._dtype
        )

    def _convert_branches(self, call: Node, port: int, terms: list[list[Tensor]]) -> Slices:
        graph, results = self._graph, functions.results(self._graph, call, port)
        inner = []
        for result, each in zip(results, terms):
            near = beside(result)
            inner.append(self._join(each, near, "gradient", result.inputs[0]))
            graph.relay(result.name, 0, self._empty(near, port))
        ids = functions.add_result(graph, call.name, [each.ids for each in inner], INT64)
        rows = functions.add_result(graph, call.name, [each.rows for each in inner], self._dtype)
        shaped = self._draft.shaped
        return Slices(shaped(ids, [None]), shaped(rows, [None, *self._shape[1:]]))

    def _convert_loop(self, loop: Node, port: int, terms: list[list[Tensor]]) -> Slices:
        graph, (at_first, each_round) = self._graph, terms
        [result] = functions.results(graph, loop, port)
        added = self._join(each_round, beside(result), "gradient", result.inputs[0])
        lists = Slices(
            self._collect(loop, f"gradient_{port}/ids", added.ids, ()),
            self._collect(loop, f"gradient_{port}/rows", added.rows, self._shape[1:]),
        )
        graph.relay(result.name, 0, Tensor(functions.arguments(graph, loop, port)[1].name))
        if at_first:
            first = self._join(at_first, loop, f"gradient_{port}/first", loop.inputs[0])
            scope = self._draft.scope(loop, f"gradient_{port}/all", lists.ids)
            lists = scope.joined([first, lists], self._shape[1:], self._dtype)
        empty = self._empty(loop, port)
        for argument in functions.arguments(graph, graph[loop.name], port):
            graph.relay(argument.name, 0, empty)
        # Zeros take their shape from the forward loop, whose order is kept.
        (graph.relay if is_in_body(loop.name) else graph.rewire)(loop.name, port, empty)
        return lists

    def _collect(self, loop: Node, role: str, tensor: Tensor, row_shape: Shape) -> Tensor:
        """The rows that a tensor of the body has in all rounds."""
        graph, dtype = self._graph, self._graph.dtype(tensor)
        scope = self._draft.scope(loop, role, loop.inputs[0])
        shape, unlimited = scope.constant("shape", [-1, *row_shape]), scope.constant("limit", -1)
        empty = scope.add("empty", "EmptyTensorList", shape, unlimited, element_dtype=dtype)
        port = functions.add_argument(graph, loop.name, "tfra_compat_list", empty, _VARIANT)
        [result] = functions.results(graph, graph[loop.name], port)
        longer = graph.add(beside(result), "push", "TensorListPushBack", result.inputs[0], tensor)
        graph.relay(result.name, 0, longer)
        inputs = Tensor(loop.name, port), shape, scope.constant("lengths", [], INT64)
        joined = scope.add("joined", "TensorListConcatV2", *inputs, element_dtype=dtype)
        return self._draft.shaped(joined, [None, *row_shape])


def beside(result: Node) -> Node:
    """To name the nodes that serve a `_Retval`, whose own name no function could hold."""
    return result._replace(name=result.name.replace("#", "result_"))


def forget_shape(draft: Draft, output: Tensor) -> None:
    """A call declares the shapes of its outputs."""
    call = draft.graph[output]
    shapes = copy.deepcopy(call.attr("output_shapes"))
    if shapes.list.shape:
        shapes.list.shape[output.port].CopyFrom(tf.TensorShape(None).as_proto())
        draft.graph.put(call._replace(attrs={**call.attrs, "output_shapes": shapes}))
