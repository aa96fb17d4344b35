"""A serving process. It has TensorFlow, and never imports this package.

It is run as a script, and answers the pickled calls on its input until that ends.
"""

import contextlib
import io
import os
import pickle
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow.compat.v1 as tf

DEFAULT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def _names(signature, request):
    """A sparse input is given as its indices, values and shape."""
    feeds = {}
    for key, value in request.items():
        info = signature.inputs[key]
        if info.name:
            feeds[info.name] = value
        else:
            feeds.update(_sparse_feeds(info.coo_sparse, value))
    return {key: info.name for key, info in signature.outputs.items()}, feeds


def _sparse_feeds(info, value):
    names = info.indices_tensor_name, info.values_tensor_name, info.dense_shape_tensor_name
    return zip(names, value)


@contextlib.contextmanager
def _loaded(folder, tags):
    with tf.Session(graph=tf.Graph()) as session:
        yield session, tf.saved_model.loader.load(session, list(tags), folder)


def v1_loader(folder, requests, signature=DEFAULT, tags=("serve",)):
    with _loaded(folder, tags) as (session, meta):
        return [session.run(*_names(meta.signature_def[signature], each)) for each in requests]


def by_name(folder, fetches, feeds):
    with _loaded(folder, ["serve"]) as (session, _):
        return session.run(fetches, feeds)


def threads(folder, requests, signature=DEFAULT):
    """Sends every request many times at once, and returns the answers of a round."""
    with _loaded(folder, ["serve"]) as (session, meta), ThreadPoolExecutor(4) as pool:
        calls = [_names(meta.signature_def[signature], each) for each in requests]
        answers = list(pool.map(lambda call: session.run(*call), calls * 20))
    np.testing.assert_equal(answers, answers[: len(calls)] * 20)
    return answers[: len(calls)]


def _call(function, request):
    arguments = {}
    for key, value in request.items():
        if isinstance(value, tuple):
            arguments.update(zip((f"{key}_indices", f"{key}_values", f"{key}_dense_shape"), value))
        else:
            arguments[key] = value
    specs = function.structured_input_signature[1]
    results = function(**{key: tf.constant(arguments[key], specs[key].dtype) for key in specs})
    return {key: value.numpy() for key, value in results.items()}


def v2_loader(folder, requests, signature=DEFAULT):
    model = tf.saved_model.load_v2(folder)
    return [_call(model.signatures[signature], each) for each in requests]


def frozen(folder, requests, signature=DEFAULT):
    with _loaded(folder, ["serve"]) as (session, meta):
        calls = [_names(meta.signature_def[signature], each) for each in requests]
        outputs = [name.partition(":")[0] for name in calls[0][0].values()]
        setup = [op.name for op in tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)]
        graph_def = tf.graph_util.convert_variables_to_constants(
            session, meta.graph_def, outputs + setup
        )
    assert not any(node.op in ("VarHandleOp", "VariableV2") for node in graph_def.node)
    with tf.Session(graph=tf.Graph()) as session:
        tf.import_graph_def(graph_def, name="")
        session.run(setup)
        kept = {f"{node.name}:0" for node in graph_def.node}
        return [
            session.run(fetches, {name: feeds[name] for name in feeds.keys() & kept})
            for fetches, feeds in calls
        ]


def frozen_function(folder, requests, signature=DEFAULT):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = tf.saved_model.load_v2(folder)
    function = model.signatures[signature]
    constant = convert_variables_to_constants_v2(function)
    assert not constant.captured_inputs
    results = (constant(*map(tf.constant, each.values())) for each in requests)
    names = sorted(function.structured_outputs)
    return [{name: value.numpy() for name, value in zip(names, each)} for each in results]


def saved_again(folder, requests, signature=DEFAULT):
    """As a tool that loads an export, adds to it and writes it out."""
    with tempfile.TemporaryDirectory() as copy:
        with _loaded(folder, ["serve"]) as (session, meta):
            builder = tf.saved_model.Builder(copy)
            builder.add_meta_graph_and_variables(
                session,
                ["serve"],
                dict(meta.signature_def),
                saver=tf.train.Saver(saver_def=meta.saver_def),
            )
            builder.save()
        return v1_loader(copy, requests, signature)


def saved_model_cli(folder, requests, signature=DEFAULT):
    from tensorflow.python.tools import saved_model_cli as cli

    answers = []
    for request in requests:
        with tempfile.TemporaryDirectory() as work, contextlib.redirect_stdout(io.StringIO()):
            np.savez(f"{work}/in.npz", **request)
            inputs = ";".join(f"{key}={work}/in.npz[{key}]" for key in request)
            flags = {"dir": folder, "tag_set": "serve", "signature_def": signature}
            flags.update(inputs=inputs, outdir=f"{work}/out")
            sys.argv = ["saved_model_cli", "run", *(f"--{k}={v}" for k, v in flags.items())]
            with tf.Graph().as_default(), contextlib.suppress(SystemExit):
                cli.main()
            files = os.listdir(f"{work}/out")
            answers.append({each[:-4]: np.load(f"{work}/out/{each}") for each in files})
    return answers


def _serve():
    # TensorFlow may print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        name, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            answer = None, globals()[name](*args, **kwargs)
            assert "tfra_compat" not in sys.modules
        except Exception:
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
