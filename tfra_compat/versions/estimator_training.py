"""Runs an Estimator with a distribution strategy on the cluster of TF_CONFIG.

Estimator imports this as `tensorflow.python.distribute.estimator_training`, which fixes the public
names. The coordinator that starts servers and sets up strategies is still TensorFlow's own.
"""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tfra_compat import versions
from tfra_compat.internals import distribute_coordinator, distribute_coordinator_context

_EVERY_TASK_RUNS_THE_PROGRAM = distribute_coordinator.CoordinatorMode.INDEPENDENT_WORKER


def init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Completes a `RunConfig` that names a strategy."""
    if config._experimental_distribute:
        _adopt_strategies(config, config._experimental_distribute)
    cluster = tf.train.ClusterSpec(tf_config.get("cluster", {}))
    # A cluster with a "master" is of the older kind, which Estimator runs by itself.
    if config._train_distribute and cluster and "master" not in cluster.jobs:
        # Each task learns its role later, from the coordinator.
        config._init_distributed_setting_from_environment_var({})
        config._cluster_spec = cluster
        config._distribute_coordinator_mode = _EVERY_TASK_RUNS_THE_PROGRAM
    else:
        config._init_distributed_setting_from_environment_var(tf_config)
        config._maybe_overwrite_session_config_for_distributed_training()
        config._distribute_coordinator_mode = None


def should_run_distribute_coordinator(config: Any) -> bool:
    mode = getattr(config, "_distribute_coordinator_mode", None)
    return mode == _EVERY_TASK_RUNS_THE_PROGRAM and bool(config.cluster_spec)


def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any, executor_cls: Any) -> None:
    def train(strategy: Any) -> None:
        own = _for_this_task(estimator)
        own._config._train_distribute = own._train_distribution = strategy
        own.train(train_spec.input_fn, hooks=list(train_spec.hooks), max_steps=train_spec.max_steps)

    def evaluate(strategy: Any) -> None:
        own = _for_this_task(estimator)
        own._config._eval_distribute = own._eval_distribution = strategy
        executor_cls(own, train_spec, eval_spec)._start_continuous_evaluation()

    config = estimator.config
    distribute_coordinator.run_distribute_coordinator(
        worker_fn=train,
        strategy=config.train_distribute,
        eval_fn=evaluate,
        eval_strategy=config.eval_distribute,
        mode=_EVERY_TASK_RUNS_THE_PROGRAM,
        session_config=config.session_config,
    )


def estimator_train(*_: Any) -> NoReturn:
    raise ValueError(
        "With a distribution strategy and a cluster in TF_CONFIG, call "
        "tf.estimator.train_and_evaluate in place of Estimator.train or Estimator.evaluate"
    )


estimator_evaluate = estimator_train


def _adopt_strategies(config: Any, experimental: Any) -> None:
    if experimental.remote_cluster:
        raise NotImplementedError(
            f"tfra_compat: on TensorFlow {versions.running()}, one client cannot drive a "
            "remote_cluster. Run the program on every task, with TF_CONFIG"
        )
    for name in ("train_distribute", "eval_distribute"):
        if strategy := getattr(experimental, name):
            if getattr(config, name):
                raise ValueError(f"{name} is given both directly and in experimental_distribute")
            setattr(config, f"_{name}", strategy)


def _for_this_task(estimator: Any) -> Any:
    """A copy that knows its place in the cluster, and does not call the coordinator again."""
    task = distribute_coordinator_context.get_current_worker_context()
    cluster, job = task.cluster_spec, task.task_type
    own = copy.deepcopy(estimator)
    config = own._config
    config._distribute_coordinator_mode = config._service = None
    config._task_type, config._task_id, config._is_chief = job, task.task_id, task.is_chief
    config._master = config._evaluation_master = task.master_target

    # The evaluator is outside the cluster. In it, ids go to the chief first and to servers last.
    config._cluster_spec = tf.train.ClusterSpec({}) if job == "evaluator" else cluster
    sizes = {name: len(tasks) for name, tasks in config._cluster_spec.as_dict().items()}
    order = sorted(sizes, key=lambda name: (name != "chief", name == "ps", name))
    config._num_ps_replicas = sizes.get("ps", 0)
    config._num_worker_replicas = sizes.get("chief", 0) + sizes.get("worker", 0)
    if job == "evaluator":
        config._global_id_in_cluster = None
    else:
        earlier = order[: order.index(job)] if job else []
        config._global_id_in_cluster = sum(map(sizes.__getitem__, earlier)) + (task.task_id or 0)
    return own
