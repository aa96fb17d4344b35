"""What a program may do around its first `install`. Each needs a TensorFlow that is untouched.

Run as a script, this imports TensorFlow once, forks for each function that is named, and prints
their failures as JSON.
"""

import contextlib
import importlib
import json
import logging
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import tensorflow as tf
import tensorflow.compat.v1 as v1
from tensorflow.python.client.session import BaseSession
from tensorflow.python.ops import embedding_ops
from tensorflow.python.util import tf_export

import tfra_compat
from tfra_compat import versions
from tfra_compat.building import releases
from tfra_compat.patches import ledger


def state():
    owners = [tf, v1, tf.compat.v1, v1.data.experimental, BaseSession, embedding_ops, tf_export]
    # Importing `tensorflow.compat.v2` by that name sets an attribute, as it does for anyone.
    attributes = [{k: id(v) for k, v in vars(each).items() if k != "compat"} for each in owners]
    finders = list(sys.meta_path)
    return attributes, finders, dict(os.environ), dict(tf_export.API_ATTRS), ledger.active()


@contextlib.contextmanager
def refused(error, message):
    before = state()
    with pytest.raises(error, match=message):
        yield
    assert state() == before


def unsupported(cause):
    return refused(versions.UnsupportedTensorFlow, f"{tf.__version__}.*{cause}.*2.12 to 2.22")


def warnings_from_installing():
    with mock.patch.object(logging.getLogger("tfra_compat"), "handle") as handle:
        for _ in range(2):
            tfra_compat.install()
            assert tfra_compat.explain(tf.Graph()) == []
            tfra_compat.uninstall()
    messages = [call.args[0].getMessage() for call in handle.call_args_list]
    return [each for each in messages if "untested" in each]


def tested_version_gets_no_warning():
    assert warnings_from_installing() == []


def untested_version_gets_one_warning():
    # Another number would also want other packages, or another build of the ops.
    with mock.patch.object(releases, "NEWEST", (2, 0)):
        [warning] = warnings_from_installing()
    assert f"TensorFlow {tf.__version__} is untested" in warning


def too_old_version_is_refused():
    sentence = "TensorFlow 2.11.1 is too old for tfra_compat, which supports 2.12 to 2.22.$"
    with (
        mock.patch.object(tf, "__version__", "2.11.1"),
        refused(versions.UnsupportedTensorFlow, sentence),
    ):
        importlib.import_module("tfra_compat.internals")


def private_import_is_gone():
    del sys.modules["tensorflow.python.framework.tensor_util"].try_evaluate_constant
    with unsupported("try_evaluate_constant"):
        tfra_compat.install()


def private_module_is_gone():
    sys.modules["tensorflow.python.training.saving.saveable_object"] = None
    with unsupported("saveable_object"):
        tfra_compat.install()


def private_method_is_gone():
    del tf.Graph._attr_scope
    with unsupported("Graph._attr_scope"):
        tfra_compat.install()


def last_patch_meets_another_signature():
    with (
        mock.patch.object(v1.train.Scaffold, "finalize", lambda: None),
        unsupported(r"Scaffold.finalize takes \[\]"),
    ):
        tfra_compat.install()
    tfra_compat.install()
    assert "estimator" in vars(tf)


def tf1_mode_misses_a_private_name():
    from tfra_compat import tf1

    del sys.modules["tensorflow.python.training.saving.saveable_object_util"].op_list_to_dict
    with pytest.raises(versions.UnsupportedTensorFlow, match="op_list_to_dict"):
        tf1.install()
    assert ledger.active() == {}
    assert tf.executing_eagerly()
    assert not hasattr(tf, "Session")


def every_spelling_gives_the_class_that_it_did():
    # Neither has chosen a Keras yet.
    import keras  # noqa: F401
    from tensorflow import keras as taken_early

    tfra_compat.install()
    tfra_compat.uninstall()
    import tensorflow.compat.v2 as v2
    from tensorflow import estimator
    from tensorflow.compat.v1.estimator import DNNClassifier as V1Classifier
    from tensorflow.compat.v1.keras.layers import DenseFeatures
    from tensorflow.estimator import DNNClassifier
    from tensorflow.estimator.export import PredictOutput
    from tensorflow.keras.layers import Dense
    from tensorflow.python.estimator.canned.head import _Head
    from tensorflow.python.training import training_ops
    from tensorflow_estimator.python.estimator.canned import dnn, head

    for each in (tf, v2, tf.compat.v2, v1.compat.v2):
        assert each.estimator.DNNClassifier is dnn.DNNClassifierV2
    for each in (v1, tf.compat.v1, v2.compat.v1):
        assert each.estimator.DNNClassifier is dnn.DNNClassifier
    assert estimator.DNNClassifier is DNNClassifier is dnn.DNNClassifierV2
    assert (V1Classifier, _Head) == (dnn.DNNClassifier, head._Head)
    assert PredictOutput is tf.estimator.export.PredictOutput
    assert callable(training_ops.resource_apply_adam)

    assert Dense is tf.keras.layers.Dense is taken_early.layers.Dense
    for each in (DenseFeatures, v1.layers.Dense, v1.nn.rnn_cell.GRUCell):
        assert issubclass(each, tf.keras.layers.Layer)
    assert tf.optimizers.legacy.SGD(0.5).learning_rate == 0.5
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tensorflow.estimator.missing")


def estimator_is_missing():
    sys.modules["tensorflow_estimator"] = None
    with refused(ImportError, "pip install tensorflow-estimator==2.15.0"):
        tfra_compat.install()


def keras_2_is_missing():
    sys.modules["tf_keras"] = None
    with refused(ImportError, r"not installed. Run: pip install --no-deps 'tf-keras==2\.\d+\.\*'"):
        tfra_compat.install()


def keras_2_is_for_another_release():
    with (
        mock.patch("importlib.metadata.version", return_value="2.15.1"),
        refused(ImportError, r"but 2\.15\.1 is installed"),
    ):
        tfra_compat.install()


def keras_3_was_imported_from_tensorflow():
    importlib.import_module("tensorflow.keras.layers")
    with refused(RuntimeError, "TF_USE_LEGACY_KERAS=1"):
        tfra_compat.install()


def keras_3_was_used_through_tensorflow():
    tf.optimizers.Adam()
    with refused(RuntimeError, "TF_USE_LEGACY_KERAS=1"):
        tfra_compat.install()


def what_cannot_come_back_is_refused():
    tfra_compat.install()
    from tensorflow.python.distribute.distribute_config import DistributeConfig

    with pytest.raises(NotImplementedError, match="use_tpu=False"):
        v1.estimator.tpu.TPUEstimator(lambda features, params: None)
    with pytest.raises(NotImplementedError, match="no longer has AdagradParameters"):
        v1.tpu.experimental.AdagradParameters(0.1)
    with pytest.raises(NotImplementedError, match="no longer has CheckpointInputPipelineHook"):
        tf.data.experimental.CheckpointInputPipelineHook(None)
    with pytest.raises(NotImplementedError, match="remote_cluster"):
        tf.estimator.RunConfig(experimental_distribute=DistributeConfig(None, None, {"worker": []}))


def explicit_tables_take_keras_2_and_refuse_keras_3():
    import keras
    import tf_keras

    from tfra_compat import dynamic_embedding as de

    layer = de.keras.layers.Embedding(1, initializer="zeros", name="rows")
    model = tf_keras.Sequential([layer])
    model.compile(de.DynamicEmbeddingOptimizer(tf_keras.optimizers.SGD(0.25)), "mse")
    model.train_on_batch(tf.constant([7], tf.int64), tf.constant([[1.0]]))
    assert layer.params.lookup(tf.constant([7], tf.int64)).numpy().tolist() == [[0.5]]
    assert ledger.active() == {}

    class Model(keras.Model):
        def call(self, ids):
            return layer(ids)

    for mistake in (
        lambda: de.DynamicEmbeddingOptimizer(keras.optimizers.SGD()),
        lambda: layer(keras.Input([], dtype="int64")),
        lambda: Model()(tf.constant([7], tf.int64)),
        lambda: tf.keras.Sequential([de.keras.layers.Embedding(1)]),
    ):
        with pytest.raises((TypeError, RuntimeError), match=r"Keras 3.*TF_USE_LEGACY_KERAS=1"):
            mistake()
    with tf.GradientTape() as tape:
        rows = layer(tf.constant([7], tf.int64))
    with pytest.raises(Exception, match="dynamic table"):
        keras.optimizers.SGD().apply([tape.gradient(rows, layer.shadow)], [layer.shadow])


def _failure_of(name):
    try:
        globals()[name]()
    except BaseException:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    failures = {}
    for name in sys.argv[1:]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            failures[name] = child.submit(_failure_of, name).result()
    print(json.dumps(failures))
