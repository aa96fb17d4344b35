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


def initialised_first(folder, requests, signature=DEFAULT):
    """As a tool that imports the graph, runs its initializers and only then restores it."""
    from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

    meta = get_meta_graph_def(folder, "serve")
    with tf.Graph().as_default(), tf.Session() as session:
        saver = tf.train.import_meta_graph(meta)
        session.run(tf.global_variables_initializer())
        assert not session.run(tf.report_uninitialized_variables()).size
        saver.restore(session, f"{folder}/variables/variables")
        return [session.run(*_names(meta.signature_def[signature], each)) for each in requests]


def lite(folder, requests, signature=DEFAULT):
    """The converter's default allows only TensorFlow Lite's built-in ops."""
    import tensorflow

    converted = tensorflow.lite.TFLiteConverter.from_saved_model(folder).convert()
    run = tf.lite.Interpreter(model_content=converted).get_signature_runner(signature)
    return [run(**each) for each in requests]


def tuned_in_a_session(folder, requests, signature=DEFAULT, scope=None):
    """The answers after a step down their sum, on the trainable variables in `scope`."""
    with _loaded(folder, ["serve"]) as (session, meta):
        calls = [_names(meta.signature_def[signature], each) for each in requests]
        outputs = map(session.graph.get_tensor_by_name, calls[0][0].values())
        loss, variables = sum(map(tf.reduce_sum, outputs)), tf.trainable_variables(scope)
        step = tf.train.GradientDescentOptimizer(1.0).minimize(loss, var_list=variables)
        session.run(step, calls[0][1])
        return [session.run(*call) for call in calls]


def tuned_under_a_tape(folder, requests, signature=DEFAULT):
    """Likewise, after `tf.saved_model.load`."""
    model = tf.saved_model.load_v2(folder)
    function, variables = model.signatures[signature], [e for e in model.variables if e.trainable]
    with tf.GradientTape() as tape:
        outputs = function(**{key: tf.constant(value) for key, value in requests[0].items()})
        loss = sum(map(tf.reduce_sum, outputs.values()))
    gradients = tape.gradient(loss, variables)
    tf.train.GradientDescentOptimizer(1.0).apply_gradients(zip(gradients, variables))
    return [_call(function, each) for each in requests]


def under_a_new_layer(folder, requests, signature=DEFAULT):
    """The gradients of factors on the answers, which are the answers' sums."""
    model, factor = tf.saved_model.load_v2(folder), tf.Variable(1.0, use_resource=True)

    @tf.function(autograph=False)
    def gradients(request):
        with tf.GradientTape(persistent=True) as tape:
            outputs = model.signatures[signature](**request)
            sums = {key: tf.reduce_sum(each * factor) for key, each in outputs.items()}
        return {key: tape.gradient(each, factor) for key, each in sums.items()}

    requests = tf.nest.map_structure(tf.constant, requests)
    return tf.nest.map_structure(np.array, list(map(gradients, requests)))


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
