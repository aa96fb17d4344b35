"""The systems that are compared. Each imports only what its own environment holds."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any


def _initializer() -> Any:
    import tensorflow.compat.v1 as tf

    return tf.random_uniform_initializer(-0.05, 0.05)


class Static:
    """Stock TensorFlow's variables. A table has one partition on each parameter server."""

    def __init__(self, servers: int = 0) -> None:
        self._servers = servers

    def embed(self, name: str, shape: tuple[int, int], ids: Any) -> Any:
        import tensorflow.compat.v1 as tf

        partitioner = tf.min_max_variable_partitioner(self._servers) if self._servers else None
        table = tf.get_variable(name, shape, initializer=_initializer(), partitioner=partitioner)
        return tf.nn.embedding_lookup(table, ids)

    def adapt(self, optimizer: Any) -> Any:
        return optimizer

    def check(self, graph: Any) -> None:
        """Raises unless `graph` runs the way that this contender's name says."""


class Swapped(Static):
    """The same model code as `Static`, under this package."""

    def __init__(self, servers: int = 0, **options: Any) -> None:
        import tfra_compat

        super().__init__(servers)
        tfra_compat.install(**options)

    def check(self, graph: Any) -> None:
        import tfra_compat

        records = tfra_compat.explain(graph)
        if not records or not all(record.dynamic for record in records):
            raise RuntimeError(f"not every table was swapped: {records}")


class CollisionFree(Swapped):
    def check(self, graph: Any) -> None:
        import tfra_compat

        records = tfra_compat.explain(graph)
        if not records or not all(record.collision_free for record in records):
            raise RuntimeError(f"not every table lost its buckets: {records}")


class Tfra(Static):
    """TensorFlow Recommenders Addons, with the model rewritten for its API."""

    def __init__(self, servers: int = 0, package: str = "tensorflow_recommenders_addons") -> None:
        self._api = importlib.import_module(f"{package}.dynamic_embedding")
        self._devices = [f"/job:ps/replica:0/task:{task}/CPU:0" for task in range(servers)]

    def embed(self, name: str, shape: tuple[int, int], ids: Any) -> Any:
        table = self._api.get_variable(
            name, ids.dtype, dim=shape[1], initializer=_initializer(), devices=self._devices or None
        )
        return self._api.embedding_lookup_unique(table, ids, name=f"{name}_lookup")

    def adapt(self, optimizer: Any) -> Any:
        return self._api.DynamicEmbeddingOptimizer(optimizer)


CONTENDERS: dict[str, Callable[[int], Static]] = {
    "static": Static,
    "tfra": Tfra,
    "tfra_compat": Swapped,
    "tfra_compat_buckets": functools.partial(Swapped, keep_buckets=True),
    "tfra_compat_keys": CollisionFree,
    "tfra_compat_explicit": functools.partial(Tfra, package="tfra_compat"),
    "tfra_compat_lazy": functools.partial(Swapped, lazy_adam=True),
    "tfra_compat_unfused": functools.partial(Swapped, fuse=False),
}
