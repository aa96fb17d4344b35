"""When the swap is installed, and in which processes."""

import venv

import pytest

pytestmark = pytest.mark.usefixtures("fake_tensorflow")

COUNT_INSTALLS = "import sys; print(len(sys.modules['tensorflow'].calls))"


@pytest.mark.parametrize(
    "route",
    [
        "import tensorflow",
        "from tensorflow.python import ops",
        "import importlib; importlib.import_module('tensorflow')",
        "import importlib.util; importlib.util.find_spec('tensorflow'); import tensorflow",
        "import importlib, tensorflow, keras; importlib.reload(keras)",
        "import threading; t = threading.Timer(0, exec, ['import keras']); t.start(); t.join()",
        "try: import tf_slim\nexcept ImportError: pass",
    ],
)
def test_every_route_installs_once(project, route):
    project.write("tensorflow/python/ops.py", "")
    project.write("keras.py", "import tensorflow")
    project.write("tf_slim.py", "import tensorflow, something_missing")
    project.write("train.py", f"{route}\n{COUNT_INSTALLS}")
    assert project.output("train.py") == "1\n"


def test_the_script_sets_its_environment_first(project):
    with (project.folder / "tensorflow/__init__.py").open("a") as file:
        file.write("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    project.write("train.py", "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '3'; import keras")
    project.write("keras.py", "import tensorflow")
    assert project.output("train.py") == "3\n"


def test_a_library_that_imports_tensorflow_is_whole_before_the_swap(project):
    project.write("keras.py", "import tensorflow; print(len(tensorflow.calls))")
    project.write("train.py", f"import keras\n{COUNT_INSTALLS}")
    assert project.output("train.py") == "0\n1\n"


def test_tensorflow_keeps_its_own_loader(project):
    project.write("train.py", "import tensorflow as tf; print(type(tf.__spec__.loader).__name__)")
    assert project.output("train.py") == "SourceFileLoader\n"


def test_a_failed_import_of_tensorflow_is_the_scripts_error(project):
    project.write("tensorflow/__init__.py", "raise ImportError('no libcuda')")
    project.write("train.py", "try: import tensorflow\nexcept ImportError as e: print(repr(e))")
    assert project.output("train.py") == "ImportError('no libcuda')\n"


def test_a_failed_install_stops_the_script(project):
    project.write("tensorflow/__init__.py", "import tfra_compat; tfra_compat.install = None")
    project.write("train.py", "import tensorflow; print('training')")
    result = project.run("train.py")
    assert (result.returncode, result.stdout) == (1, "")


def test_tf1_comes_after_the_swap_and_only_on_request(project):
    project.write("train.py", "import tensorflow as tf; print(tf.calls[1:])")
    assert project.output("--tf1", "train.py") == "['tf1']\n"
    assert project.output("train.py") == "[]\n"


def test_an_interpreter_that_ignores_the_environment_still_swaps(project):
    project.write("train.py", f"import tensorflow\n{COUNT_INSTALLS}")
    assert project.python("-I", "-m", "tfra_compat", "run", "train.py").stdout == "1\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_workers_are_swapped(project, method):
    project.write(
        "train.py",
        f"""
        import multiprocessing
        import tensorflow as tf
        def work():
            return [call["strict"] for call in tf.calls]
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(work))
        """,
    )
    assert project.output("--strict", "train.py") == "[True]\n"


def test_subprocesses_are_swapped_and_a_nested_run_has_its_own_options(project):
    project.write("worker.py", "import tensorflow as tf; print([c['include'] for c in tf.calls])")
    project.write(
        "train.py",
        """
        import subprocess, sys
        subprocess.run([sys.executable, "worker.py"])
        subprocess.run([sys.executable, "-m", "tfra_compat", "run", "--include=in", "worker.py"])
        """,
    )
    assert project.output("--include=out", "train.py") == "[['out']]\n[['in']]\n"


def test_a_child_in_another_environment_says_that_it_stays_static(project):
    venv.create(project.folder / "other", symlinks=True)
    project.write("tool/tensorflow.py", "")
    project.write("tool/main.py", "import tensorflow; print('ran')")
    project.write("train.py", "import os; os.system('other/bin/python tool/main.py')")
    result = project.run("train.py")
    assert result.stdout == "ran\n"
    assert "other/bin/python has no tfra_compat, so its tables stay static" in result.stderr
