"""Finds how the values that a model is given reach a table's rows, with buckets or without."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tfra_compat.checkpoints import value_fields
from tfra_compat.checkpoints.key_fields import MODULO, KeyField
from tfra_compat.checkpoints.value_fields import LEAST, MOST, ValueField
from tfra_compat.graph import accesses, constants, families, key_flow
from tfra_compat.graph.nodes import INT32, INT64, STRING, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import buckets, in_datasets, moves, operands
from tfra_compat.lowering.keys.fields import Fields
from tfra_compat.lowering.keys.id_bounds import Bounds, IdBounds
from tfra_compat.lowering.keys.origins import Path, Way

# The model makes these ids up: it samples, predicts or pads.
_NO_INPUTS = re.compile(
    r".*CandidateSampler|Arg(Max|Min)|TopK|Range|Where|RandomUniformInt|Multinomial|ZerosLike|OnesLike"
    r"|TfraCompatTableCall"
)
_COMPUTED = re.compile(
    r"(Abs|Add|AddV2|AddN|Sub|Mul|Neg|Maximum|Minimum|ClipByValue|\w*Div|\w*Mod|Bitwise\w+|\w+Shift"
    r"|Bitcast|Bucketize|\w+erBound|Sum|TfraCompatRoute\w+)$"
)
_MASKING = families.ELEMENTWISE | {"LogicalAnd", "LogicalNot", "LogicalOr"}
_VALUE_TYPES = (INT32, INT64, STRING)
_ANY, _ANY_INT32 = Bounds(LEAST, MOST), Bounds(-(2**31), 2**31 - 1)


class _WholeWay(Way):
    """Goes through every dataset and queue, as no key has to travel beside the ids."""

    def __init__(self, context: Context, table: Table) -> None:
        super().__init__(context, table)
        self.verdict = lambda tensor: in_datasets.Verdict()  # type: ignore[assignment]
        self._bounds = IdBounds(context.graph, ())

    def _onward(self, path: Path) -> Iterator[Path]:
        for each in super()._onward(path):
            kept = self._kept(path.tensor, each.tensor)
            if kept != _ANY and not each.is_local and not each.added and each.scale > 0:
                least = each.scale * kept.least + min(each.offsets.values)
                most = each.scale * kept.most + max(each.offsets.values)
                each = each._replace(least=max(each.least, least), most=min(each.most, most))
            yield each

    def _kept(self, tensor: Tensor, source: Tensor) -> Bounds:
        """The ids that arrive as they are. A cast wraps others, and a default replaces them."""
        graph, node = self._graph, self._graph[tensor]
        if node.op == "Cast" and graph.dtype(tensor) == INT32 != graph.dtype(source):
            return _ANY_INT32
        if node.op not in ("Select", "SelectV2") or source not in node.inputs[1:]:
            return _ANY
        holds = source == node.inputs[1]
        least, most = kept = self._bounds.given(node.inputs[0], holds, source)
        if kept == self._bounds.of(source):
            return _ANY
        # As in `where(ids > 0, ids, 0)`, which keeps 0 too.
        default = self._bounds.of(node.inputs[1 + holds])
        return Bounds(
            least - (default == (least - 1, least - 1)), most + (default == (most + 1, most + 1))
        )

    def _find_moved_from(self, tensor: Tensor) -> list[Tensor]:
        graph, pipelines = self._graph, self._context.datasets.pipelines
        if queued := key_flow.enqueued(graph, tensor):
            return queued
        supplies = pipelines.supplies(tensor).values()
        if not supplies:
            return super()._find_moved_from(tensor)
        inlets = list(dict.fromkeys(each for supply in supplies for each in supply.inlets))
        pipelines.infer_shapes(inlets)
        return inlets


def fields_of(context: Context, table: Table) -> list[ValueField]:
    """Of a swapped table, before its buckets are removed."""
    graph, way = context.graph, _WholeWay(context, table)
    found: dict[KeyField, ValueField] = {}
    for node, position, name in list(accesses.row_accesses(graph)):
        if name != table.name or node.op != "TfraCompatFind":
            continue
        for path in way.origins(node.inputs[position]):
            for each in _fields_at(context, table, way, path):
                known = found.get(each.field, each)
                found[each.field] = known._replace(
                    obstacle=known.obstacle or each.obstacle,
                    least=min(known.least, each.least),
                    most=max(known.most, each.most),
                    masked=tuple(sorted({*known.masked, *each.masked})),
                )
    fields = sorted(found.values(), key=lambda each: each.field.first)
    return fields or [value_fields.of_keys(table.rows, wide=False)]


def _fields_at(context: Context, table: Table, way: Way, path: Path) -> Iterator[ValueField]:
    graph = context.graph
    node, where = graph[path.tensor], graph.describe(path.tensor.node)
    if _is_made_up(context, path):
        return
    if hashed := list(Fields(graph, table, None).bucket_fields(path)):
        origin = _name_of_values(context, path.tensor)
        if any(operands.is_size(graph, x) for each in path.steps for x in graph[each].inputs):
            origin += ", for values that are not in the vocabulary"
        for field in hashed:
            obstacle = value_fields.obstacle_of(field)
            if field.first < path.least or field.end - 1 > path.most:
                obstacle = f"a later op clamps the buckets of {where}"
            ways = way.origins(node.inputs[0], of_a_shard=False) if field.kind == MODULO else ()
            given = [each for each in ways if not _is_made_up(context, each)]
            for earlier in given:
                obstacle = obstacle or _why_not_given(context, earlier, with_steps=True)
            least, most = _limits(given)
            masked = _masked_values(context, way, path.tensor)
            yield ValueField(field, origin, obstacle, least=least, most=most, masked=masked)
        return
    obstacle = _why_not_given(context, path)
    if path.is_local:
        obstacle = f"{where} gives positions in a partition"
    elif path.added:
        obstacle = f"the model adds an offset to {where}, and computes it while it runs"
    least, most = _limits([path])
    for offset in sorted(set(path.offsets.values)):
        field = KeyField(max(offset, 0), table.rows, scale=path.scale, offset=offset)
        yield ValueField(field, node.name.rpartition("|")[2], obstacle, least=least, most=most)


def _masked_values(context: Context, way: Way, hashed: Tensor) -> tuple[str, ...]:
    """The constants that its values are compared with, to choose between the hash and padding."""
    graph = context.graph
    found: set[str] = set()
    on_the_way = {each.node for each in way.earlier}
    for values in _values_of(context, hashed):
        for node, position in graph.consumers(values):
            if node.op not in ("Equal", "NotEqual") or graph.dtype(values) not in _VALUE_TYPES:
                continue
            constant = constants.value_of(graph, node.inputs[1 - position])
            reached = graph.descendants([node.name], stop=lambda each: each.op not in _MASKING)
            masks = (name for name in reached & on_the_way if graph[name].op in _MASKING)
            if constant is not None and any(masks):
                found.update(map(value_fields.as_text, constant.reshape(-1).tolist()))
    return tuple(sorted(found))


def _limits(paths: list[Path]) -> Bounds:
    least = min((each.least for each in paths), default=LEAST)
    most = max((each.most for each in paths), default=MOST)
    return Bounds(int(max(least, LEAST)), int(min(most, MOST)))


def _is_made_up(context: Context, path: Path) -> bool:
    graph, node = context.graph, context.graph[path.tensor]
    is_padding = constants.uniform_value(node) is not None or moves.is_empty(graph, path.tensor)
    return is_padding or bool(_NO_INPUTS.match(node.op))


def _why_not_given(context: Context, path: Path, with_steps: bool = False) -> str:
    """Empty if these are the integers that the program reads, as far as its graph shows."""
    graph = context.graph
    tensor = path.steps[0] if with_steps and path.steps else path.tensor
    op, where = graph[tensor].op, graph.describe(tensor.node)
    if op.startswith("LookupTableFind"):
        return f"its ids come from the vocabulary of {where}"

    def earlier(each: Tensor) -> list[Tensor]:
        inputs = () if graph[each].op in key_flow.SHAPE_OPS else graph[each].inputs
        return [source for source in inputs if graph.dtype(source) in (INT32, INT64)]

    # An op that is not known here may hand on buckets, or the ids of a vocabulary.
    hides_source = any(
        buckets.counts(graph, each) is not None or graph[each].op.startswith("LookupTableFind")
        for each in walk([tensor], earlier)
    )
    return f"its ids are computed by {where}" if _COMPUTED.match(op) or hides_source else ""


def _name_of_values(context: Context, hashed: Tensor) -> str:
    """A placeholder's, or else that of the hash, which under a feature column has the feature's."""
    sources = map(context.graph.__getitem__, _values_of(context, hashed))
    names = (each.name for each in sources if each.op == "Placeholder")
    return next(names, hashed.node).rpartition("|")[2]


def _values_of(context: Context, hashed: Tensor) -> Iterator[Tensor]:
    """The tensors that hold what a hash gets, from the hash back."""
    graph = context.graph

    def earlier(tensor: Tensor) -> list[Tensor]:
        is_text = graph[tensor].op == "AsString"
        return list(graph[tensor].inputs) if is_text else key_flow.source_tensors(graph, tensor)

    return iter(walk(graph[hashed].inputs[:1], earlier))
