"""Lets an Estimator's training graph see what its evaluation and prediction graphs will need.

Those are built in a forked copy of the process, and never run. They get a copy of the training
input's ops, since a second call of `input_fn` might take the next file from a shared queue.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import tempfile
import time
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tfra_compat.internals import ESTIMATOR_MODULE
from tfra_compat.lowering.core.outlook import Needs, Outlook
from tfra_compat.options import Options
from tfra_compat.patches import forking, report
from tfra_compat.patches.ledger import OnImport, Wrap, require
from tfra_compat.patches.user_graph import UserGraph

# On a graph that an Estimator trains.
_TRAINING = "_tfra_compat_training"
_INPUT_OPS = "_tfra_compat_input_ops"
# On a graph of any mode: the names of the tensors that `model_fn` returned.
_OUTPUTS = "_tfra_compat_outputs"
_MODE = "_tfra_compat_mode"
_INPUT = "training_input"
_OTHER_MODES = {"eval": "evaluation", "infer": "prediction"}
# The other modes may take this long, and this many times as long as building the training graph.
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 60, 10

_is_exporting = contextvars.ContextVar("is_exporting", default=False)
# By Estimator: the options that it was last asked under, and its needs by variable.
_known: weakref.WeakKeyDictionary[Any, tuple[Options, dict[str, Needs]]]
_known = weakref.WeakKeyDictionary()


def patches() -> list[OnImport]:
    return [OnImport(ESTIMATOR_MODULE, _patches_of)]


def _patches_of(module: Any) -> list[Wrap]:
    require(module.Estimator, "_create_and_assert_global_step", ["self", "graph"])
    parameters = ["self", "features", "labels", "mode", "config"]
    return [
        Wrap(module.Estimator, "_call_model_fn", parameters, _note_graph),
        Wrap(module.Estimator, "_add_meta_graph_for_mode", ["self"], _note_export),
    ]


def mode_of(graph: tf.Graph) -> str:
    """As a record has it."""
    return getattr(graph, _MODE, "")


def _note_export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _is_exporting.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_exporting.reset(token)


def _note_graph(
    original: Callable[..., Any], estimator: Any, features: Any, labels: Any, mode: str, config: Any
) -> Any:
    graph = tf.get_default_graph()
    # One Estimator's model_fn may call another's, and the outer one is the job.
    if not mode_of(graph):
        named = "predict" if mode == "infer" else mode
        setattr(graph, _MODE, "export" if _is_exporting.get() else named)
    if mode == "train" and not hasattr(graph, _TRAINING):
        setattr(graph, _INPUT_OPS, {op.name for op in graph.get_operations()})
        # Many a model_fn pops its features.
        setattr(graph, _TRAINING, (time.monotonic(), estimator, _copied(features), _copied(labels)))
    spec = original(estimator, features, labels, mode, config)
    setattr(graph, _OUTPUTS, {each.name for each in _outputs(spec) if isinstance(each, tf.Tensor)})
    return spec


def _outputs(spec: Any) -> list[Any]:
    predictions = spec.predictions
    # `flatten` sorts keys, and several heads may use both tuples and strings.
    predicted = list(predictions.values()) if isinstance(predictions, dict) else predictions
    exported = [vars(each) for each in (spec.export_outputs or {}).values()]
    leaves = tf.nest.flatten([predicted, exported], expand_composites=True)
    return list(filter(tf.is_tensor, leaves))


def _copied(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        inputs = copy.copy(inputs)
        inputs.update({key: _copied(value) for key, value in inputs.items()})
    return list(inputs) if type(inputs) is list else inputs


def outlook_of(graph: tf.Graph, options: Options) -> Outlook:
    if not hasattr(graph, _TRAINING):
        return Outlook(outputs=getattr(graph, _OUTPUTS, ()))
    start, estimator, *inputs = getattr(graph, _TRAINING)

    def needs(name: str) -> Needs:
        if estimator not in _known or _known[estimator][0] != options:
            ask = functools.partial(_needs_of_other_modes, estimator, graph, inputs, options)
            seconds = _PATIENCE_SECONDS + _PATIENCE_FACTOR * (time.monotonic() - start)
            _known[estimator] = options, _in_a_copy(ask, seconds)
        return _known[estimator][1].get(name, Needs())

    @functools.cache
    def resumed() -> str | None:
        return estimator.latest_checkpoint()

    return Outlook(needs, resumed, inputs=getattr(graph, _INPUT_OPS))


def _in_a_copy(ask: Callable[[str], dict[str, Needs]], seconds: float) -> dict[str, Needs]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return forking.call(functools.partial(ask, folder), seconds)
    except forking.NoAnswer as error:
        message = (
            f"could not build model_fn for evaluation and prediction in advance: {error}. If they "
            "read a hashed table whole, train with keep_buckets=True"
        )
        report.warn_once(message, message)
        return {}


def _needs_of_other_modes(
    estimator: Any, graph: tf.Graph, inputs: list[Any], options: Options, folder: str
) -> dict[str, Needs]:
    found: dict[str, Needs] = {}
    for mode, word in _OTHER_MODES.items():
        build = functools.partial(_build, estimator, mode, graph, inputs)
        try:
            scratch = UserGraph(_sparing_the_model_dir(build, estimator.config, folder), options)
            scratch.read_new_ops()
        # The program may never use this mode, or give it other features.
        except (Exception, SystemExit):
            continue
        for name, needs in scratch.lowering.needs().items():
            found[name] = found.get(name, Needs()).beside(needs, word)
    return found


def _sparing_the_model_dir(build: Callable[[Any], tf.Graph], config: Any, folder: str) -> tf.Graph:
    """`model_fn` gets the real directory only if it misses a file of that in the empty `folder`."""
    try:
        return build(config.replace(model_dir=folder))
    except Exception as error:
        if folder not in str(error):
            raise
        return build(config)


def _build(estimator: Any, mode: str, graph: tf.Graph, inputs: list[Any], config: Any) -> tf.Graph:
    with tf.Graph().as_default() as scratch:
        estimator._create_and_assert_global_step(scratch)
        features, labels = _imported(graph, inputs)
        spec = estimator._call_model_fn(features, labels if mode == "eval" else None, mode, config)
        # To return a tensor is to use it, though no op shows that.
        for output in _outputs(spec):
            tf.raw_ops.DeepCopy(x=output, name="output_of_model_fn")
    return scratch


def _imported(graph: tf.Graph, inputs: Any) -> Any:
    """The same inputs in the default graph, with the ops behind them: a hash may be among those."""
    leaves = tf.nest.flatten(inputs, expand_composites=True)
    names = [each.op.name for each in leaves if isinstance(each, tf.Tensor)]
    tf.import_graph_def(tf.graph_util.extract_sub_graph(graph.as_graph_def(), names), name=_INPUT)

    def twin_of(leaf: Any) -> Any:
        if not isinstance(leaf, tf.Tensor):
            return leaf
        twin = tf.get_default_graph().get_tensor_by_name(f"{_INPUT}/{leaf.name}")
        twin.set_shape(leaf.shape)
        return twin

    return tf.nest.map_structure(twin_of, inputs, expand_composites=True)
