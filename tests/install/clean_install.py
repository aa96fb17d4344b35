"""Installs the package in a new environment outside the checkout, and trains an Estimator there.

Each form of the package meets another kind of user:

    wheel   made beside TensorFlow 2.15.1, installed beside 2.22. One of several jobs builds the ops
    sdist   no TensorFlow. pip adds one, and the first job builds the ops
    git     tensorflow-cpu 2.15.1. pip builds the ops against it, and no job has to
    source  any one release, with any installer, from a copy of the working tree. Then tests run
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILDING = "This happens once"
INSTALLERS = {"pip": [], "venv-isolation": ["pip==26.3.*"], "uv": []}
TABLE = "dnn/input_from_feature_columns/input_layer/item_embedding/embedding_weights"


class Environment:
    def __init__(self, folder, python):
        self.folder = folder
        self.cache = folder / "cache"
        # It is about to be emptied.
        if folder.exists() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").exists():
            sys.exit(f"{folder} is not a virtual environment")
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        self.variables = {**os.environ, "TFRA_COMPAT_CACHE": str(self.cache), "NVCC": "none"}
        self.variables.pop("PYTHONPATH", None)
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.variables.update(VIRTUAL_ENV=str(folder), UV_SYSTEM_CERTS="1")

    def start(self, program, *arguments, **options):
        command = [self.folder / "bin" / program, *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=self.variables, text=True, **options)

    def output(self, program, *arguments):
        process = self.start(program, *arguments, stdout=subprocess.PIPE)
        text = process.communicate()[0]
        assert process.returncode == 0, text
        return text

    def packages(self):
        listed = json.loads(self.output("python", "-m", "pip", "list", "--format=json"))
        return {each["name"].lower().replace("_", "-"): each["version"] for each in listed}

    def prepare(self, *requirements):
        """Installs what the user is to have already. pip takes minutes to resolve 2.12."""
        self.install("uv==0.14.*")
        self.output("uv", "pip", "install", "--quiet", *requirements)

    def install(self, *requirements, installer="pip"):
        """Returns the packages that are new, having checked that none was replaced."""
        before = self.packages()
        if installer == "uv":
            self.output("uv", "pip", "install", *requirements)
        else:
            feature = [] if installer == "pip" else [f"--use-feature={installer}"]
            self.output("python", "-m", "pip", "install", "--no-compile", *feature, *requirements)
        after = self.packages()
        assert before.items() <= after.items(), before.items() - after.items()
        return {name: version for name, version in after.items() if name not in before}

    def train(self, jobs):
        """Starts them together, and returns how many built the ops."""
        script = shutil.copy(Path(__file__).with_name("legacy_job.py"), self.folder)
        folders = [Path(tempfile.mkdtemp(prefix="job-", dir=self.folder)) for _ in range(jobs)]
        processes = []
        for folder in folders:
            command = ["run", "--strict", f"--report={folder}/report.json", script]
            with open(folder / "out", "w") as out, open(folder / "log", "w") as log:
                processes.append(
                    self.start("tfra-compat", *command, folder, stdout=out, stderr=log)
                )
        statuses = [process.wait() for process in processes]
        logs = [(folder / "log").read_text() for folder in folders]
        for folder, status, log in zip(folders, statuses, logs):
            assert status == 0, log
            (table,) = json.loads((folder / "report.json").read_text())["tables"]
            assert (table["name"], table["dynamic"]) == (TABLE, True), table
            accuracy = float((folder / "out").read_text())
            assert accuracy == 1, accuracy
        return sum(BUILDING in log for log in logs)

    def library(self):
        return Path(self.output("tfra-compat", "doctor", "--print-library").strip())


def make(hook, folder):
    """In the checkout, where the objects of `make install` are."""
    program = f"import build_backend, sys; build_backend.{hook}(sys.argv[1], {{'quiet': 'true'}})"
    subprocess.run([sys.executable, "-c", program, folder], cwd=ROOT, check=True)
    (archive,) = folder.iterdir()
    return archive


def check_wheel(environment, arguments):
    environment.install("tensorflow==2.22.*", "tf-keras==2.22.*", *arguments.also)
    environment.install(make("build_wheel", environment.folder / "dist"))
    assert environment.packages()["tensorflow"].startswith("2.22.")
    assert list(environment.folder.glob("lib/*/site-packages/tfra_compat/native/_ops.so"))
    assert environment.train(jobs=3) == 1
    assert environment.library().is_relative_to(environment.cache)


def check_sdist(environment, arguments):
    assert "tensorflow" in environment.install(
        make("build_sdist", environment.folder / "dist"), *arguments.also
    )
    assert environment.train(jobs=1) == 1
    assert environment.library().is_relative_to(environment.cache)


def check_git(environment, arguments):
    environment.install("tensorflow-cpu==2.15.1", *arguments.also)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    added = environment.install("--no-cache-dir", f"git+{ROOT.as_uri()}@{head}")
    assert added.keys() <= {"tfra-compat", "tf-slim", "tomli"}, added
    assert environment.train(jobs=1) == 0
    assert "site-packages" in environment.library().parts


def check_source(environment, arguments):
    release, installer = arguments.release, arguments.installer
    needs_keras_2 = tuple(map(int, release.split("."))) > (2, 15)
    # tf-keras can only be added beside the distribution that it names.
    tensorflow = "tensorflow" if needs_keras_2 else "tensorflow-cpu"
    tools = ["pytest", "pytest-xdist", *INSTALLERS[installer], *arguments.also]
    environment.prepare(f"{tensorflow}=={release}.*", *tools)
    print(f"Beside {tensorflow} {environment.packages()[tensorflow]}, with {installer}", flush=True)

    # A copy, so that other builds can go on in the checkout.
    source = environment.folder / "source"
    unwanted = shutil.ignore_patterns(".*", "build", "bazel-*", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=unwanted)
    # uv does not let a build see the environment.
    is_blind = installer == "uv"
    extras = [*arguments.extras, *(["tensorflow"] if is_blind and needs_keras_2 else [])]
    requirement = f"{source}[{','.join(extras)}]" if extras else source
    added = environment.install(requirement, installer=installer)
    assert added.get("tf-keras", "").startswith(f"{release}.") == needs_keras_2, added
    assert environment.train(jobs=1) == is_blind

    # Only the installed package is left to import.
    shutil.rmtree(source / "tfra_compat")
    variables = {"PYTHONPATH": str(source / "tests"), "PYTEST_PLUGINS": "with_estimator"}
    command = [environment.folder / "bin/python", "-m", "pytest", "-q", *arguments.pytest]
    subprocess.run(command, cwd=source, env={**environment.variables, **variables}, check=True)


CHECKS = {"wheel": check_wheel, "sdist": check_sdist, "git": check_git, "source": check_source}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("form", choices=CHECKS)
    parser.add_argument("--python", default=sys.executable, help="for the new environment")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make it here, and keep it")
    parser.add_argument("--also", nargs="*", default=[], help="more packages to install")
    parser.add_argument("--release", default="2.15", help="of TensorFlow, for source")
    parser.add_argument("--installer", choices=INSTALLERS, default="pip", help="for source")
    parser.add_argument("--extras", nargs="*", default=[], help="for source")
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, default=[], help="for source")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfra_compat-clean-") as temporary:
        folder = (arguments.keep or Path(temporary, "a new environment")).resolve()
        CHECKS[arguments.form](Environment(folder, arguments.python), arguments)
    print(
        f"Installed from the {arguments.form}, the package swaps and trains an Estimator's table."
    )


if __name__ == "__main__":
    main()
