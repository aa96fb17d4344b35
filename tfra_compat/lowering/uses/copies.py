"""Finds where a run can give or take a copy of a table in place of its declared rows.

These look at the nodes that a Session already runs, since only a run shows what is fetched or fed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tfra_compat.checkpoints import Geometry
from tfra_compat.graph.graph import derived_name
from tfra_compat.graph.nodes import Node, Tensor, dims_of
from tfra_compat.graph.order import edges_of
from tfra_compat.graph.walk import walk
from tfra_compat.storage_location import StorageLocation

# By op, the first of its inputs that take a copy.
_TAKERS = {"TfraCompatAssign": 1, "TfraCompatInitialize": 2}


class Copier(NamedTuple):
    """A node to add and fetch in place of a whole read."""

    node: Node
    table: str
    shape: tuple[int, ...]
    # The tensors from the read to the fetch. A run that feeds one does not fetch the table.
    skipped: frozenset[str]


def copier(nodes: Mapping[str, Node], fetched: Tensor) -> Copier | None:
    node, skipped = nodes[fetched.node], {str(fetched)}
    while node.op == "Identity" and not node.controls:
        skipped.add(str(node.inputs[0]))
        node = nodes[node.inputs[0].node]
    if node.op != "TfraCompatReadDeclaredRows" or not (column := _own_column(nodes, node)):
        return None
    twin = node.renamed(derived_name(node.name, "copy"))._replace(op="TfraCompatReadOrCopy")
    row_shape = dims_of(node.attr("row_shape").shape) or ()
    geometry = Geometry(column.attr("declared_rows").i, column.attr("shards").i, "div")
    shape = (geometry.rows_in(column.attr("shard").i), *row_shape)
    return Copier(twin, column.attr("table_name").s.decode(), shape, frozenset(skipped))


def read_as_rows(
    nodes: Mapping[str, Node], fed: Collection[Tensor], wanted: Iterable[Tensor]
) -> set[Tensor]:
    """Those of `fed` that a run takes for something other than to assign them to a table."""
    wanted = list(wanted)
    found = {each for each in wanted if each in fed}

    def earlier(name: str) -> list[str]:
        return [edge.node for edge in edges_of(nodes[name]) if edge not in fed]

    for node in map(nodes.__getitem__, walk((each.node for each in wanted), earlier)):
        takes_copies = node.op in _TAKERS and _own_column(nodes, node)
        others = node.inputs[: _TAKERS[node.op]] if takes_copies else node.inputs
        found.update(each for each in others if each in fed)
    return found


def _own_column(nodes: Mapping[str, Node], node: Node) -> Node | None:
    """None for a table in Redis, where a copy would roll back the rows of other jobs."""
    node = nodes[node.inputs[0].node]
    while node.op == "Identity":
        node = nodes[node.inputs[0].node]
    is_shared = StorageLocation(node.attr("storage").s.decode()).is_redis
    return node if node.op == "TfraCompatColumn" and not is_shared else None
