"""An export reads a table in Redis where it is, through the one op of ours that is ever stored."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfra_compat import native
from tfra_compat.graph.nodes import Node
from tfra_compat.serving import lookup
from tfra_compat.serving.layout import Layout
from tfra_compat.storage_location import StorageLocation


def is_live(column: Node) -> bool:
    return StorageLocation(column.attr("storage").s.decode()).is_redis


class Reader(lookup.Reader):
    def __init__(self, layout: Layout, column: Node) -> None:
        super().__init__(layout, {})
        self._column = column

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        attr = self._column.attr
        return native.ops.TfraCompatRedisFind(
            keys=keys,
            url=attr("storage").s,
            table_name=attr("stored_name").s,
            dtype=self._layout.dtype,
            row_shape=self._layout.row_shape,
            declared_rows=attr("declared_rows").i,
            wide=attr("wide").b,
        )
