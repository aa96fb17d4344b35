"""Compares TF1 mode with the list of TensorFlow 1.15's names."""

import functools
import importlib
import importlib.util
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as v1
from tf1.in_tf1_mode.check_namespace import run_as

from tfra_compat.tf1.names import finding, listing

HERE = Path(__file__).parent
KINDS = {
    "`tf.*`": r"tensorflow(?!\.python\b|\.contrib\b).*",
    "`tensorflow.python.*`": r"tensorflow\.python\b.*",
    "`tf.contrib.*`": r"tensorflow\.contrib\.\w+",
}
only_on_2_15 = pytest.mark.skipif(
    not v1.__version__.startswith("2.15."), reason="each release has lost other names"
)


def module_called(name):
    if name.startswith("tensorflow.lite"):
        # Only the attribute is TF1's, because TensorFlow imports from this package itself.
        return functools.reduce(lambda each, part: getattr(each, part), name.split(".")[1:], tf)
    return importlib.import_module(name)


@functools.cache
def lost():
    """The error for each name of 1.15 that a program does not get."""
    errors = {}
    for module in listing.modules():
        for name in listing.entries(module):
            try:
                getattr(module_called(module), name)
            except (AttributeError, ImportError) as error:
                errors[module, name] = str(error)
    return errors


def shares():
    for kind, pattern in KINDS.items():
        modules = [each for each in listing.modules() if re.fullmatch(pattern, each)]
        names = [(module, name) for module in modules for name in listing.entries(module)]
        yield kind, sum(each not in lost() for each in names), len(names)


def test_every_name_resolves_or_says_that_we_lack_it():
    assert {name: error for name, error in lost().items() if "tfra_compat" not in error} == {}
    share = {kind: found / total for kind, found, total in shares()}
    assert share["`tf.*`"] > 0.97
    assert share["`tensorflow.python.*`"] > 0.88


@only_on_2_15
def test_the_manual_gives_the_shares():
    page = HERE.parents[2] / "docs/tf1.md"
    if not page.exists():
        pytest.skip("this is a copy of the tests alone")
    rows = [f"| {kind} | {total:,} | {found / total:.0%} |" for kind, found, total in shares()]
    assert "\n".join(rows) in page.read_text()


@only_on_2_15
def test_no_lost_name_is_still_somewhere():
    """Each namesake of a lost class or function has been found to be another thing."""
    defined = set()
    for package in ("tensorflow.python", "tensorflow_estimator.python", "keras"):
        for file in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            if not file.name.startswith("gen_") and "numpy_ops" not in file.parts:
                defined.update(re.findall(rb"\n(?:def|class) ([A-Za-z]\w*)", file.read_bytes()))
    suspects = {
        f"{module.removeprefix('tensorflow.python.')}.{name}"
        for module, name in lost()
        if module.startswith("tensorflow.python.")
        and listing.entries(module)[name].home == module
        and name.encode() in defined
    }
    lines = (HERE / "namesakes.txt").read_text().splitlines()
    judged = [line.split() for line in lines if not line.startswith("#")]
    assert suspects == {f"{module}.{name}" for module, *names in judged for name in names}


def test_what_contrib_provides_is_also_at_its_deep_path():
    compared = 0
    for package in listing.children("tensorflow.contrib"):
        for name, entry in listing.entries(package).items():
            is_deep = entry.home.startswith(f"{package}.") and not entry.is_module
            if is_deep and name in finding.provided(package):
                deep = run_as("__main__", f"from {entry.home} import {entry.name} as x")["x"]
                assert deep is getattr(module_called(package), name), (entry.home, name)
                compared += 1
    assert compared > 200


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "from ~.feature_column.feature_column_lib import DenseFeatures as x",
            "keras.layers.DenseFeatures",
        ),
        ("from ~.training.tracking.util import Checkpoint as x", "compat.v2.train.Checkpoint"),
        ("import ~.training.tracking.util as m; x = m.CheckpointV1", "train.Checkpoint"),
        (
            "from ~.distribute import distribution_strategy_context as m; x = m.get_strategy",
            "distribute.get_strategy",
        ),
        ("from ~.ops.control_flow_ops import *; x = while_loop", "while_loop"),
        ("from ~.ops.variables import VariableV1 as x", "Variable"),
        ("from ~ import GraphDef as x", "GraphDef"),
        ("from ~.keras.layers import BatchNormalization as x", "keras.layers.BatchNormalization"),
        ("from ~.keras.layers import *; x = Dense", "keras.layers.Dense"),
        ("from ~.keras import backend; x = backend.learning_phase", "keras.backend.learning_phase"),
        ("from ~.keras.optimizer_v2.adam import Adam as x", "keras.optimizers.Adam"),
        (
            "from ~.keras.preprocessing.text import Tokenizer as x",
            "keras.preprocessing.text.Tokenizer",
        ),
        ("from ~.ops.rnn_cell_impl import GRUCell as x", "nn.rnn_cell.GRUCell"),
        ("from tensorflow.contrib.rnn import LayerRNNCell as x", "nn.rnn_cell.GRUCell.__base__"),
        ("from tensorflow.contrib.framework import TensorSpec as x", "TensorSpec"),
    ],
)
def test_private_name_is_the_public_object(statement, expected):
    found = run_as("trainer", statement.replace("~", "tensorflow.python"))["x"]
    assert found is eval(f"tf.{expected}")


def test_names_that_easyrec_uses():
    from tensorflow.python.training.saver import BaseSaverBuilder
    from tensorflow.python.util.tf_export import estimator_export

    weights = tf.get_variable("weights", [1])
    assert BaseSaverBuilder.OpListToDict([weights], False) == {"weights": weights}
    assert estimator_export("estimator.twice")(lambda x: 2 * x)(3) == 6


def test_a_file_does_not_hide_the_function_of_its_name():
    importlib.import_module("tensorflow.contrib.framework.python.ops.arg_scope")
    from tensorflow.contrib.framework.python.ops import arg_scope

    assert arg_scope is tf.contrib.framework.arg_scope


def test_model_of_private_keras_names_updates_its_batch_norm():
    from tensorflow.python.keras.layers import BatchNormalization, Input
    from tensorflow.python.keras.models import Model

    inputs, norm = Input([1]), BatchNormalization(momentum=0.5)
    model = Model(inputs, norm(inputs))
    model.compile("sgd", "mse")
    model.train_on_batch(np.array([[2.0], [6.0]]), np.zeros([2, 1]))
    assert tf.keras.backend.get_value(norm.moving_mean) == [2]


def test_a_users_patch_of_private_keras_holds():
    from tensorflow.python.keras import layers

    with mock.patch.object(layers, "Dense", "patched"):
        assert layers.Dense == "patched"
    assert layers.Dense is tf.keras.layers.Dense


def test_libraries_see_tensorflow_as_it_is():
    source = "from tensorflow.python.keras.layers import Dense"
    assert run_as("keras", source)["Dense"].__module__.startswith("tensorflow.python.keras")
    with pytest.raises(ImportError, match="cannot import name 'vector'"):
        run_as("keras", "from tensorflow.python.framework.tensor_shape import vector")
    with pytest.raises(ImportError, match="No module named"):
        run_as("keras", "import tensorflow.python.feature_column.dense_features")


@pytest.mark.parametrize(
    "path",
    [
        "contrib.seq2seq",
        "contrib.rnn.NASCell",
        "contrib.opt.Misspelt",
        "contrib.learn.python.learn.estimators.dnn",
        "contrib.layers.python.layers.embedding_ops.scattered_embedding_lookup",
        "python.framework.common_shapes.conv2d_shape",
        "python.ops.tensor_forest_ops",
        "data.experimental.StatsAggregator",
    ],
)
def test_every_form_of_import_says_what_we_lack(path):
    module, _, name = f"tensorflow.{path}".rpartition(".")
    message = rf"{re.escape(path)} is .*tfra_compat"
    with pytest.raises(ImportError, match=message):
        run_as("__main__", f"from {module} import {name}")
    with pytest.raises(AttributeError, match=message):
        run_as("__main__", f"import {module} as found; found.{name}")


@pytest.mark.parametrize("path", ["contrib.seq2seq", "python.ops.tensor_forest_ops"])
def test_a_program_can_probe_for_a_module(path):
    module, _, name = f"tensorflow.{path}".rpartition(".")
    assert not hasattr(importlib.import_module(module), name)
    assert importlib.util.find_spec(f"tensorflow.{path}") is None
    for statement in ("import {}", "import {}.more as x", "from {} import *", "from {} import x"):
        with pytest.raises(ModuleNotFoundError, match=rf"{re.escape(path)} is .*tfra_compat"):
            run_as("__main__", statement.format(f"tensorflow.{path}"))
