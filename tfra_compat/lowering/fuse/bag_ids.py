"""Fuses what a safe sparse lookup does to its ids, from the feature to the distinct ids.

TensorFlow writes that as below. kernels/ops/bag_ops.cc says what bags and entries are.

indices, values = the places and values of a dense feature that are not '' or -1      (optional)
ids             = hash(values)                                                        (optional)
indices, shape  = SparseReshape(indices, shape), which leaves a matrix as it is
keep the entries whose id is at least 0, and then those whose weight is above 0       (optional)
SparseFillEmptyRows, once for the ids and once for the weights
Unique
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tfra_compat.checkpoints.key_fields import STRING_HASHES
from tfra_compat.graph import constants
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import FLOAT, INT32, INT64, STRING, Node, Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.fuse.chains import Chain, Sizes, masks_of

_FILLED = ("SparseFillEmptyRows", "indices", "values", "shape", "default")
_KEPT = ("GatherV2", "all", ("Reshape", ("Where", "mask"), -1), 0)
_VALID = ("GreaterEqual", "ids", 0)
_VALID_WITH_WEIGHTS = ("LogicalAnd", _VALID, ("Fill", ("Shape", "weights"), [True]))
_FIRST_COLUMN = ("StridedSlice", "source", [0, 0], [0, 1], [1, 1])
_PRESENT = ("GatherNd", "feature", ("Where", ("NotEqual", "feature", "missing")))
_MISSING = {STRING: b"", FLOAT: 0.0, INT32: -1, INT64: -1}
# They take any value, so they may also be given those that stand for none.
_ELEMENTWISE = ("AsString", "Cast", *STRING_HASHES)


class Bags(NamedTuple):
    """What the fused op gives, and the stock tensors that hold the same."""

    prepare: Node
    batch_size: int | str
    positions: Tensor
    numbers: set[Tensor]
    is_empty: Tensor
    weights: list[Tensor]
    needs_bags: bool


class _Pruning(NamedTuple):
    # The last to be applied comes first.
    masks: list[Tensor]
    compared: Tensor
    weights: list[Tensor]


class _Layout(NamedTuple):
    inputs: list[Tensor]
    batch_size: int | str
    needs_bags: bool = False


def fuse(chain: Chain, unique: Node, same_sign: Mapping[Tensor, Tensor]) -> Bags | None:
    graph = chain.graph
    filled = chain.match(unique.inputs[0], _FILLED)
    pruning = filled and _pruning(chain, filled["values"])
    if not filled or not pruning or unique.inputs[0].port != 1:
        return None
    indices, ids = (_unpruned(chain, filled[name], pruning.masks) for name in ("indices", "values"))
    if not indices or not ids or (graph.dtype(ids), unique.attr("out_idx").type) != (INT64, INT32):
        return None
    # A widened lookup has the chain twice, and takes only its ids from the clone.
    if chain.skip_identities(pruning.compared) != chain.skip_identities(same_sign.get(ids, ids)):
        return None

    shape, ids = chain.skip_identities(filled["shape"]), chain.skip_identities(ids)
    layout = _layout(chain, indices, shape)
    # The graph may have built in a batch size that the last batch does not have.
    is_fixed = constants.is_fixed(graph, layout.inputs[1]) and isinstance(layout.batch_size, int)
    if dense := _dense_feature(chain, layout.inputs, ids, unique):
        layout, ids = layout._replace(inputs=dense[:1]), dense[1]
    dense_weights = pruning.weights and _feature_of(chain, chain.skip_identities(*pruning.weights))
    prepare = chain.add(
        unique,
        "bags",
        "TfraCompatPrepareBags",
        ids,
        filled["default"],
        layout.inputs,
        [dense_weights] if dense_weights else pruning.weights,
        bag_count=layout.batch_size if is_fixed else -1,
        dense_weights=bool(dense_weights),
        only_positive_weights=len(pruning.masks) == 2,
    )
    distinct, positions, numbers, is_empty, *weights = chain.put(prepare, Tensor(unique.name))
    chain.replace(unique.name, [distinct, positions])

    columns = set()
    for fill in _fills(chain, pruning.masks, indices, shape):
        for column, _ in list(chain.readers(Tensor(fill.name), _FIRST_COLUMN)):
            if masks_of(graph[column]) == [1, 1, 2, 0, 0]:
                chain.replace(column.node, [numbers])
                columns.add(column)
        chain.redirect(Tensor(fill.name, 2), is_empty)
        if [_unpruned(chain, fill.inputs[1], pruning.masks)] == pruning.weights and chain.match(
            fill.inputs[3], [1.0]
        ):
            chain.redirect(Tensor(fill.name, 1), weights[0])
    positions = Tensor(unique.name, 1)
    return Bags(
        graph[prepare.name],
        layout.batch_size,
        positions,
        columns,
        is_empty,
        weights,
        layout.needs_bags,
    )


def _pruning(chain: Chain, values: Tensor) -> _Pruning | None:
    masks: list[Tensor] = []
    while len(masks) < 2 and (kept := chain.match(values, _KEPT)):
        masks.append(kept["mask"])
        values = kept["all"]
        if len(masks) == 1 and (valid := chain.match(masks[0], _VALID)):
            return _Pruning(masks, valid["ids"], [])
        if valid := chain.match(masks[-1], _VALID_WITH_WEIGHTS):
            weights = valid["weights"]
            if len(masks) == 2:
                positive = chain.match(masks[0], ("Greater", "weights", [0.0]))
                if not positive or _unpruned(chain, positive["weights"], masks[1:]) != weights:
                    return None
            is_float = chain.graph.dtype(weights) == FLOAT
            return _Pruning(masks, valid["ids"], [weights]) if is_float else None
    return None


def _unpruned(chain: Chain, tensor: Tensor, masks: list[Tensor]) -> Tensor | None:
    for mask in masks:
        kept = chain.match(tensor, _KEPT, mask=mask)
        if not kept:
            return None
        tensor = kept["all"]
    return tensor


def _fills(chain: Chain, masks: list[Tensor], indices: Tensor, shape: Tensor) -> list[Node]:
    """Those that fill the same entries, whatever their values."""
    graph = chain.graph

    def onward(name: str) -> list[str]:
        passes = name == masks[0].node or graph[name].op in ("GatherV2", "Reshape", "Where")
        return [user.name for user in graph.users(name)] if passes else []

    return [
        graph[name]
        for name in sorted(walk([masks[0].node], onward))
        if (found := chain.match(Tensor(name), _FILLED))
        and _unpruned(chain, found["indices"], masks) == indices
        and chain.skip_identities(found["shape"]) == shape
    ]


def _layout(chain: Chain, indices: Tensor, shape: Tensor) -> _Layout:
    """The indices and the shape, from before the reshapes that change nothing."""
    graph = chain.graph
    reshapes: list[Node] = []
    while graph[indices].op == "SparseReshape" and indices.port == 0 and len(reshapes) < 2:
        reshapes.append(graph[indices])
        indices = reshapes[-1].inputs[0]
    while reshapes:
        if layout := _before(chain, reshapes, shape):
            return layout
        indices = Tensor(reshapes.pop().name)
    chain.values.clear()
    sizes = _name_sizes(chain, shape)
    return _Layout([indices, shape], sizes[0] if sizes else f"{shape}[0]")


def _before(chain: Chain, reshapes: list[Node], shape: Tensor) -> _Layout | None:
    """`reshapes` has the last one first."""
    chain.values.clear()
    inputs = reshapes[-1].inputs[:2]
    sizes, needs_bags = _name_sizes(chain, inputs[1]), False
    if not sizes:
        return None
    for reshape in reversed(reshapes):
        given, wanted = map(chain.value, reshape.inputs[1:])
        if given != sizes or wanted not in (sizes, (sizes[0], -1)):
            return None
        needs_bags |= wanted != sizes
        chain.values[Tensor(reshape.name, 1)] = sizes
        chain.nodes.add(reshape.name)
    return _Layout(list(inputs), sizes[0], needs_bags) if chain.value(shape) == sizes else None


def _name_sizes(chain: Chain, shape: Tensor) -> Sizes | None:
    """The two elements of the shape of a matrix."""
    graph, node = chain.graph, chain.graph[shape]
    if node.op == "Shape" and graph.shape(node.inputs[0]).rank == 2:
        chain.shapes[node.inputs[0]] = _shape_of(chain, node.inputs[0])
    elif node.op != "Const" and graph.shape(shape).rank == 1 and graph.shape(shape)[0] == 2:
        chain.values[shape] = (f"{shape}[0]", f"{shape}[1]")
    sizes = chain.value(shape)
    return sizes if sizes and len(sizes) == 2 else None


def _shape_of(chain: Chain, tensor: Tensor) -> Sizes:
    sizes = enumerate(chain.graph.shape(tensor).as_list())
    return tuple(f"shape({tensor})[{axis}]" if size is None else size for axis, size in sizes)


def _feature_of(chain: Chain, values: Tensor) -> Tensor | None:
    """The dense feature, if these are all of its values that do not stand for none."""
    graph = chain.graph
    found = chain.match(values, _PRESENT)
    if not found or graph.dtype(values) not in _MISSING or not graph.shape(found["feature"]).rank:
        return None
    missing = found["missing"]
    if graph[missing].op == "Cast" and graph.dtype(graph[missing].inputs[0]) == INT32:
        chain.nodes.add(missing.node)
        missing = graph[missing].inputs[0]
    return found["feature"] if chain.match(missing, [_MISSING[graph.dtype(values)]]) else None


def _dense_feature(
    chain: Chain, layout: list[Tensor], ids: Tensor, near: Node
) -> list[Tensor] | None:
    """The matrix that the sparse ids were taken from, and an id for each of its values."""
    graph, (indices, shape) = chain.graph, layout
    steps = []
    while graph[ids].op in _ELEMENTWISE:
        steps.append(graph[ids])
        ids = graph[ids].inputs[0]
    feature = _feature_of(chain, ids)
    if not feature or graph[ids].inputs[1] != indices or graph.shape(feature).rank != 2:
        return None
    if graph.dtype(feature) == FLOAT:
        return None
    if chain.value(shape) != _shape_of(chain, feature):
        return None
    expanded = graph[feature]
    if expanded.op == "ExpandDims" and constants.integer(graph, expanded.inputs[1]) in (-1, 1):
        chain.nodes.add(expanded.name)
        feature = expanded.inputs[0]
    ids = feature
    for number, step in enumerate(reversed(steps)):
        chain.nodes.add(step.name)
        clone = step.renamed(derived_name(near.name, f"ids_{number}")).with_input(0, ids)
        ids = graph.put(clone)
    return [feature, ids]
