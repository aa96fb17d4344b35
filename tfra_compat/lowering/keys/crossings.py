"""The places where ids leave a graph and come back, as in a TensorArray or a dataset.

Every tensor on the way from a hash to a table gets a *twin*: an int64 tensor of the same shape
that holds `stock value + declared rows * rest`. At the table, that is the key. The twin of an op
that only moves values is a clone of it, and `wide_ids.py` makes those, and the twins of hashes and
of arithmetic, in function bodies too. A crossing says how ids get past an op that cannot be cloned,
and that is no call, branch or loop: `moves.py` knows those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tfra_compat.graph.nodes import Tensor
from tfra_compat.lowering.core.context import Context
from tfra_compat.lowering.discover.tables import Table
from tfra_compat.lowering.keys import in_datasets, tensor_arrays


class Crossing(Protocol):
    """A module with these two functions."""

    def sources(self, context: Context, table: Table, tensor: Tensor) -> list[Tensor]:
        """The tensors of `context.graph` whose elements `tensor` holds. Empty if it cannot tell.

        It may expand bodies into the graph, and changes nothing else. It is asked about the ids of
        all swapped tables, also of those that then keep their buckets.
        """

    def carry(
        self, context: Context, tensor: Tensor, name: str, twin: Callable[[Tensor], Tensor]
    ) -> None:
        """Adds the node `name`, whose first output is the twin of `tensor`.

        `twin` gives the twin of one of its sources, and makes that if need be. All existing tensors
        keep their values. It is not called if a Session already runs `tensor` without this twin.
        Tables that need other twins of the same tensor call it again, with another `name`.
        """


CROSSINGS: tuple[Crossing, ...] = (tensor_arrays, in_datasets)
