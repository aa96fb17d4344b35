"""Graphs and Sessions that do not depend on what an earlier test left behind."""

import contextlib

import tensorflow.compat.v1 as tf

import tfra_compat


@contextlib.contextmanager
def fresh_graph(install=None, ref_variables=False, control_flow_v2=True):
    """A seeded default graph: on stock TensorFlow, or under `install(**install)`.

    The patches are off again afterwards.
    """
    before = tf.resource_variables_enabled(), tf.control_flow_v2_enabled()
    tfra_compat.uninstall()
    try:
        _set_behaviour(not ref_variables, control_flow_v2)
        if install is not None:
            tfra_compat.install(**install)
        with tf.Graph().as_default() as graph:
            tf.set_random_seed(1)
            yield graph
    finally:
        tfra_compat.uninstall()
        _set_behaviour(*before)


def initialized_session(target="", config=None):
    session = tf.Session(target, config=config)
    session.run([tf.global_variables_initializer(), tf.tables_initializer()])
    return session


def without_graph_rewrites():
    """Grappler takes most of the time of a tiny model, and the oracle has no need of it."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def _set_behaviour(resource_variables, control_flow_v2):
    (tf.enable_resource_variables if resource_variables else tf.disable_resource_variables)()
    (tf.enable_control_flow_v2 if control_flow_v2 else tf.disable_control_flow_v2)()
