"""The import hook against the real TensorFlow, whose import cycles a fake cannot show."""

import json

import pytest

TRAIN = """
import tensorflow.compat.v1 as v1
with v1.Graph().as_default():
    rows = v1.nn.embedding_lookup(v1.get_variable("words", [100000, 4]), [1, 2])
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(rows)
"""


def swapped(project, source, *flags):
    project.write("train.py", source + TRAIN)
    project.output(*flags, "--report=report.json", "train.py")
    report = json.loads((project.folder / "report.json").read_text())
    return {table["name"]: table["dynamic"] for table in report["tables"]}


@pytest.mark.parametrize(
    "first_import",
    [
        "import keras",
        "from tensorflow_estimator.python.estimator import estimator",
        "import tfra_compat; tfra_compat.explain()",
    ],
)
def test_tensorflow_imported_by_another_library(project, first_import):
    assert swapped(project, first_import) == {"words": True}


@pytest.mark.parametrize("first_import", ["pass", "import tf_slim"])
def test_tf1_holds_from_the_scripts_first_import(project, first_import):
    source = f"{first_import}; import tensorflow as tf; tf.placeholder(tf.int64); tf.contrib.slim"
    assert swapped(project, source, "--tf1") == {"words": True}
