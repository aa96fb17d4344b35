"""How each version of TensorFlow takes the patches, or is refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tfra_compat import versions

CASES = """tested_version_gets_no_warning untested_version_gets_one_warning
    too_old_version_is_refused private_import_is_gone private_module_is_gone private_method_is_gone
    last_patch_meets_another_signature
    tf1_mode_misses_a_private_name every_spelling_gives_the_class_that_it_did""".split()
if not versions.has_estimator():
    CASES += """estimator_is_missing keras_2_is_missing keras_2_is_for_another_release
        keras_3_was_imported_from_tensorflow keras_3_was_used_through_tensorflow
        what_cannot_come_back_is_refused explicit_tables_take_keras_2_and_refuse_keras_3""".split()


def last_line_of_python(*arguments):
    # This process may have set it.
    environment = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def failures(request):
    tests = [
        each
        for each in request.session.items
        if getattr(each, "function", None) is test_first_calls
    ]
    chosen = [each.callspec.params["case"] for each in tests]
    return json.loads(last_line_of_python(Path(__file__).with_name("first_calls.py"), *chosen))


@pytest.mark.parametrize("case", CASES)
def test_first_calls(failures, case):
    assert failures[case] is None, failures[case]


def test_a_script_whose_first_import_is_of_the_estimator_package(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from tensorflow_estimator.python.estimator.canned.dnn import DNNClassifier\n"
        "import tensorflow.compat.v1 as tf\n"
        "from tfra_compat.patches import installation\n"
        "print(installation.is_installed(), tf.estimator.DNNClassifier is DNNClassifier)\n"
    )
    assert last_line_of_python("-m", "tfra_compat", "run", script) == "True True"


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("2.12.0", True), ("2.22.0-rc1", True), ("2.2.0", False), ("2.23.0-dev20270101", False)],
)
def test_a_version_is_tested_by_its_release(version, is_tested):
    assert versions.is_tested(version) == is_tested
