"""`tf.contrib.predictor`: a model as a function from a dictionary of arrays to another."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

__all__ = ["from_estimator", "from_saved_model"]

_DEFAULT_SIGNATURE = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


class _Predictor:
    def __init__(
        self, session: Any, graph: tf.Graph, inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        self.session, self.graph = session, graph
        self.feed_tensors = {key: graph.get_tensor_by_name(inputs[key]) for key in inputs}
        self.fetch_tensors = {key: graph.get_tensor_by_name(outputs[key]) for key in outputs}

    def __call__(self, input_dict: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := sorted(input_dict.keys() - self.feed_tensors.keys()):
            raise ValueError(f"the model takes {sorted(self.feed_tensors)}, and not {unknown}")
        given = {key: value for key, value in input_dict.items() if value is not None}
        feeds = {self.feed_tensors[key]: value for key, value in given.items()}
        return self.session.run(self.fetch_tensors, feeds)

    def __repr__(self) -> str:
        return f"<predictor from {self.feed_tensors} to {self.fetch_tensors}>"


def from_saved_model(
    export_dir: Any,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Mapping[str, str] | None = None,
    output_names: Mapping[str, str] | None = None,
    tags: str | None = None,
    graph: tf.Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> _Predictor:
    if (input_names is None) != (output_names is None):
        raise ValueError("give both input_names and output_names, or neither")
    if sum(each is not None for each in (signature_def_key, signature_def, input_names)) > 1:
        raise ValueError("give only one of signature_def_key, signature_def and input_names")
    graph = graph or tf.Graph()
    session = tf.Session(graph=graph, config=config)
    tag_set = [tag.strip() for tag in (tags or tf.saved_model.SERVING).split(",")]
    with graph.as_default():
        saved = tf.saved_model.loader.load(session, tag_set, os.fsdecode(export_dir))
    if input_names is not None and output_names is not None:
        return _Predictor(session, graph, input_names, output_names)
    if signature_def is None:
        signature_def = _signature(saved.signature_def, signature_def_key or _DEFAULT_SIGNATURE)
    return _Predictor(session, graph, *_tensor_names(signature_def))


def from_estimator(
    estimator: tf.estimator.Estimator,
    serving_input_receiver_fn: Callable[[], Any],
    output_key: str | None = None,
    graph: tf.Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> _Predictor:
    """Predicts from the Estimator's latest checkpoint, with no export."""
    graph = graph or tf.Graph()
    with graph.as_default():
        receiver = serving_input_receiver_fn()
        mode = tf.estimator.ModeKeys.PREDICT
        outputs = estimator.model_fn(receiver.features, None, mode, estimator.config).export_outputs
        key = output_key or _DEFAULT_SIGNATURE
        if key not in outputs:
            raise KeyError(f"the model has the outputs {sorted(outputs)}, and not {key!r}")
        signature = outputs[key].as_signature_def(receiver.receiver_tensors)
        creator = tf.train.ChiefSessionCreator(config=config, checkpoint_dir=estimator.model_dir)
        return _Predictor(tf.train.MonitoredSession(creator), graph, *_tensor_names(signature))


def _signature(signatures: Mapping[str, Any], key: str) -> Any:
    # The second is how the estimators of tf.contrib.learn named theirs.
    for name in (key, f"default_input_alternative:{key}"):
        if name in signatures:
            return signatures[name]
    raise ValueError(f"the model has the signatures {sorted(signatures)}, and not {key!r}")


def _tensor_names(signature: Any) -> list[dict[str, str]]:
    return [
        {key: info.name for key, info in side.items()}
        for side in (signature.inputs, signature.outputs)
    ]
