"""How the suite runs. Nothing here may import TensorFlow: the launcher's tests run without it."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

# Many short tests that wait for nothing. Run last, they let all workers finish together.
_SHORT_TESTS = Path(__file__).with_name("swap")


def pytest_configure(config):
    # At the default of 700, a tenth of the time goes to walking graphs that are still in use.
    gc.set_threshold(50_000)
    # Many containers set this, and each of hundreds of processes would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Otherwise the files with the fewest tests go last, and those hold the longest ones.
    config.option.loadscopereorder = False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, because tests that wait for servers leave theirs idle."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return cores + 1


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent == _SHORT_TESTS)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """Estimators, AutoGraph and killed processes leave files behind. pytest clears these away."""
    folder = str(tmp_path_factory.mktemp("tmp", numbered=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", folder)
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture
def quick_children(monkeypatch):
    """Calms the collector in the Python programs that a test starts, as it is calmed here."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "harness/startup"), os.pathsep)


@pytest.fixture(scope="session")
def namespaces():
    """For the tests of `plan`'s sandbox. Many containers forbid what it needs."""
    command = "unshare --user --map-root-user --mount --net true"
    if subprocess.run(command, shell=True, capture_output=True).returncode:
        pytest.skip("this machine allows no namespaces")
