"""`tf.contrib.distribute`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

__all__ = ["CollectiveAllReduceStrategy", "MirroredStrategy", "ParameterServerStrategy"]


class MirroredStrategy(tf.distribute.MirroredStrategy):
    """TensorFlow's strategy, which can also be given a number of GPUs."""

    def __init__(
        self,
        devices: Sequence[str] | None = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: Any = None,
        auto_shard_dataset: bool = False,
        cross_tower_ops: Any = None,
    ) -> None:
        if auto_shard_dataset:
            raise NotImplementedError(
                "tfra_compat's tf.contrib.distribute.MirroredStrategy cannot honour "
                "auto_shard_dataset=True; call Dataset.shard in the input function"
            )
        if sum(each is not None for each in (devices, num_gpus, num_gpus_per_worker)) > 1:
            raise ValueError("give only one of devices, num_gpus and num_gpus_per_worker")
        if cross_device_ops is not None and cross_tower_ops is not None:
            raise ValueError("give only one of cross_device_ops and cross_tower_ops")
        gpus = num_gpus_per_worker if num_gpus is None else num_gpus
        if gpus is not None:
            devices = [f"/device:GPU:{index}" for index in range(gpus)] or ["/device:CPU:0"]
        super().__init__(devices, cross_device_ops or cross_tower_ops)

    def make_dataset_iterator(self, dataset: tf.data.Dataset) -> Any:
        # contrib gave every replica a whole batch, where TensorFlow's own splits one batch.
        return self.make_input_fn_iterator(lambda _: dataset)


class ParameterServerStrategy(tf.distribute.experimental.ParameterServerStrategy):
    def __init__(self, num_gpus_per_worker: int = 0) -> None:
        super().__init__(_cluster_with(num_gpus_per_worker))

    def make_dataset_iterator(self, dataset: tf.data.Dataset) -> Any:
        # As in MirroredStrategy.
        return self.make_input_fn_iterator(lambda _: dataset)


class CollectiveAllReduceStrategy(tf.distribute.experimental.MultiWorkerMirroredStrategy):
    def __init__(
        self,
        num_gpus_per_worker: int = 0,
        communication: Any = tf.distribute.experimental.CollectiveCommunication.AUTO,
    ) -> None:
        super().__init__(communication, _cluster_with(num_gpus_per_worker))


def _cluster_with(gpus: int) -> Any:
    """The cluster of TF_CONFIG. TensorFlow's own strategies would take every GPU that they find."""
    config = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        config.cluster_spec(),
        task_type=config.task_type,
        task_id=config.task_id,
        num_accelerators={"GPU": gpus},
        rpc_layer=config.rpc_layer,
    )
