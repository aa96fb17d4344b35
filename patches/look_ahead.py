"""Lets an Estimator's training graph see what its evaluation and prediction graphs will need.

Those are built in scratch graphs, which never run. They get a copy of the training input's ops,
since a second call of `input_fn` might move on to the next file.
"""

from __future__ import annotations

import copy
import functools
import logging
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import ESTIMATOR_MODULE
from tfra_compat.lowering.core.outlook import Needs, Outlook
from tfra_compat.options import Options
from tfra_compat.patches.ledger import OnImport, Wrap, require
from tfra_compat.patches.side_effects import undone
from tfra_compat.patches.user_graph import UserGraph

_log = logging.getLogger("tfra_compat")
# On a graph that an Estimator trains.
_TRAINING = "_tfra_compat_training"
_OTHER_MODES = {"eval": "evaluation", "infer": "prediction"}

# By Estimator, and then by variable.
_known: weakref.WeakKeyDictionary[Any, dict[str, Needs]] = weakref.WeakKeyDictionary()


def patches() -> list[OnImport]:
    return [OnImport(ESTIMATOR_MODULE, _patches_of)]


def _patches_of(module: Any) -> list[Wrap]:
    require(module.Estimator, "_create_and_assert_global_step", ["self", "graph"])
    parameters = ["self", "features", "labels", "mode", "config"]
    return [Wrap(module.Estimator, "_call_model_fn", parameters, _note_training)]


def _note_training(
    original: Callable[..., Any], estimator: Any, features: Any, labels: Any, mode: str, config: Any
) -> Any:
    graph = tf.get_default_graph()
    # One Estimator's model_fn may call another's, and the outer one is the job.
    if mode == "train" and not hasattr(graph, _TRAINING):
        # Many a model_fn pops its features.
        setattr(graph, _TRAINING, (estimator, _copied(features), _copied(labels)))
    return original(estimator, features, labels, mode, config)


def _copied(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        inputs = copy.copy(inputs)
        inputs.update({key: _copied(value) for key, value in inputs.items()})
    return list(inputs) if type(inputs) is list else inputs


def outlook_of(graph: tf.Graph, options: Options) -> Outlook:
    if not hasattr(graph, _TRAINING):
        return Outlook()
    estimator, *inputs = getattr(graph, _TRAINING)

    def needs(name: str) -> Needs:
        if estimator not in _known:
            _known[estimator] = _needs_of_other_modes(estimator, graph, inputs, options)
        return _known[estimator].get(name, Needs())

    @functools.cache
    def resumed() -> str | None:
        return estimator.latest_checkpoint()

    return Outlook(needs, resumed)


def _needs_of_other_modes(
    estimator: Any, graph: tf.Graph, inputs: list[Any], options: Options
) -> dict[str, Needs]:
    found: dict[str, Needs] = {}
    for mode, word in _OTHER_MODES.items():
        try:
            with tempfile.TemporaryDirectory() as folder, undone(estimator._model_fn):
                scratch = UserGraph(_build(estimator, mode, graph, inputs, folder), options)
                scratch.read_new_ops()
        # The program may never use this mode, or give it other features.
        except (Exception, SystemExit):
            _log.debug("tfra_compat: cannot build %s from the training input", word, exc_info=True)
            continue
        for name, needs in scratch.lowering.needs().items():
            pairs = zip(found.get(name, Needs()), needs)
            found[name] = Needs(*(old or (new and f"in {word}, {new}") for old, new in pairs))
    return found


def _build(estimator: Any, mode: str, graph: tf.Graph, inputs: list[Any], folder: str) -> tf.Graph:
    with tf.Graph().as_default() as scratch:
        features, labels = _imported(graph, inputs)
        estimator._create_and_assert_global_step(scratch)
        config = estimator.config.replace(model_dir=folder)
        estimator._call_model_fn(features, labels if mode == "eval" else None, mode, config)
    return scratch


def _imported(graph: tf.Graph, inputs: Any) -> Any:
    """The same inputs in the default graph, with the ops behind them: a hash may be among those."""
    leaves = tf.nest.flatten(inputs, expand_composites=True)
    names = [each.op.name for each in leaves if isinstance(each, tf.Tensor)]
    tf.import_graph_def(tf.graph_util.extract_sub_graph(graph.as_graph_def(), names), name="")

    def twin_of(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor):
            return leaf
        twin = tf.get_default_graph().get_tensor_by_name(leaf.name)
        twin.set_shape(leaf.shape)
        return twin

    return tf.nest.map_structure(twin_of, inputs, expand_composites=True)
