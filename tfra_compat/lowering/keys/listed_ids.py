"""Tells the ids of a vocabulary or of boundaries from integers that may be buckets already."""

from __future__ import annotations

from collections.abc import Iterable

from tfra_compat.graph import key_flow
from tfra_compat.graph.graph import Graph
from tfra_compat.graph.nodes import Tensor
from tfra_compat.graph.walk import walk
from tfra_compat.lowering.keys.origins import Path

_LISTS = ("Bucketize", "LookupTableFindV2")
# Padding, and the sizes from which a bucketized column computes the offset of each element.
_NO_IDS = {"Const", "LookupTableSizeV2", "ZerosLike", *key_flow.SHAPE_OPS}
_OFFSETTING = "Add AddV2 Cast Identity Mul Pack Range Reshape StridedSlice Tile".split()


def are_listed(graph: Graph, origins: Iterable[Path]) -> bool:
    """Whether a table's ids all come from such lists, moved by offsets at most."""

    def earlier(tensor: Tensor) -> tuple[Tensor, ...]:
        return graph[tensor].inputs if graph[tensor].op in _OFFSETTING else ()

    has_list = False
    for path in origins:
        ends = [graph[e].op for e in walk([path.tensor, *path.added], earlier) if not earlier(e)]
        sources = [op for op in ends if op not in _NO_IDS]
        if len(sources) > 1 or (sources and sources[0] not in _LISTS):
            return False
        has_list |= bool(sources)
    return has_list
