"""The values that passes hand to each other. Nothing is edited until every table has a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from tfra_compat.checkpoints.key_fields import KeyField
from tfra_compat.graph.nodes import Node, Tensor
from tfra_compat.lowering.discover.aliases import Use
from tfra_compat.lowering.discover.tables import Obstacle, Table


class Rewrite(NamedTuple):
    """How a planner would serve some uses of a table. It is applied if the table is swapped."""

    uses: Collection[Use]
    apply: Callable[[], object]
    # The op at which the table is then read, if that is not the one that uses its value.
    reads_at: str | None = None
    # Whether it has made sure itself that no update comes between a value and its use.
    keeps_order: bool = False
    # The ops whose output has all rows, and which a program is likely to fetch.
    whole_reads: tuple[str, ...] = ()


class Plan(NamedTuple):
    table: Table
    # The first is the reason that the user is given.
    obstacles: tuple[Obstacle, ...]
    rewrites: tuple[Rewrite, ...] = ()
    # The ops that read all its rows.
    whole_reads: tuple[str, ...] = ()


class Choice(NamedTuple):
    """How a table was swapped."""

    strategy: str
    wide: bool
    columns: frozenset[str]
    # For a wide table, why one of its fields keeps them.
    why_buckets: str = ""
    fields: frozenset[KeyField] = frozenset()


class Stored(NamedTuple):
    """A whole variable of a table, among the tensors of an op that saves or restores many."""

    number: int
    # In the checkpoint.
    name: bytes
    variable: str
    # For a restore, the ops from there to the variable. The last one assigns.
    way: tuple[Node, ...] = ()
    # For a slot that starts as a copy of a variable, and from that variable's checkpoint if it has
    # no value yet: that variable.
    copy_of: str = ""


class Restore(NamedTuple):
    """An op that reads a looked-up variable, or its slots, from a checkpoint.

    Attributes:
      name: The variable's name in the checkpoint.
      reshard: What the op does unless it is fed.
      switch: The constant to feed. None for a static variable, which reads tensors as stock does.
      may_grow: It also takes a variable that was saved with fewer rows.
    """

    op: str
    table: Table
    prefix: Tensor
    name: bytes
    reshard: str
    switch: Tensor | None
    has_vocabulary: bool = False
    may_grow: bool = False
