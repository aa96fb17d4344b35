"""The systems that are compared. Each imports only what its own environment holds."""

from __future__ import annotations

from typing import Any


def _initializer() -> Any:
    import tensorflow.compat.v1 as tf

    return tf.random_uniform_initializer(-0.05, 0.05)


class Static:
    """Stock TensorFlow's variables."""

    def embed(self, name: str, shape: tuple[int, int], ids: Any) -> Any:
        import tensorflow.compat.v1 as tf

        return tf.nn.embedding_lookup(tf.get_variable(name, shape, initializer=_initializer()), ids)

    def adapt(self, optimizer: Any) -> Any:
        return optimizer

    def check(self, graph: Any) -> None:
        """Raises unless `graph` runs the way that this contender's name says."""


class Swapped(Static):
    """The same model code as `Static`, under this package."""

    def __init__(self) -> None:
        import tfra_compat

        tfra_compat.install()

    def check(self, graph: Any) -> None:
        import tfra_compat

        records = tfra_compat.explain(graph)
        if not records or not all(record.dynamic for record in records):
            raise RuntimeError(f"not every table was swapped: {records}")


class Tfra(Static):
    """TensorFlow Recommenders Addons, with the model rewritten for its API."""

    def __init__(self) -> None:
        from tensorflow_recommenders_addons import dynamic_embedding

        self._api = dynamic_embedding

    def embed(self, name: str, shape: tuple[int, int], ids: Any) -> Any:
        table = self._api.get_variable(name, dim=shape[1], initializer=_initializer())
        return self._api.embedding_lookup_unique(table, ids, name=f"{name}_lookup")

    def adapt(self, optimizer: Any) -> Any:
        return self._api.DynamicEmbeddingOptimizer(optimizer)


CONTENDERS: dict[str, type[Static]] = {"static": Static, "tfra": Tfra, "tfra_compat": Swapped}
