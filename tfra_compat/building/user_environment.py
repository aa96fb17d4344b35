"""The environment that the package is being installed into, seen from inside a build.

pip hides it from the build with two variables, but runs the build with its interpreter. So a child
without those variables sees the user's own TensorFlow, and no second one has to be installed.
"""

from __future__ import annotations

import json
import os
import site
import subprocess
import sys

from tfra_compat.building import target
from tfra_compat.building.errors import BuildError

_LIST_PACKAGES = """
import importlib.metadata, importlib.util, json
found = {}
for name in ("tensorflow", "tf_keras"):
    spec = importlib.util.find_spec(name)
    # An uninstall can leave an empty folder, which has no origin.
    if spec and spec.origin:
        try: found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError: found[name] = ""
print(json.dumps(found))
"""


def is_hidden_by_pip() -> bool:
    """Other installers build in an environment of their own, or hide nothing."""
    visible = {os.path.realpath(path) for path in sys.path}
    own = {os.path.realpath(path) for path in site.getsitepackages()}
    return "PYTHONNOUSERSITE" in os.environ and visible.isdisjoint(own)


def tensorflow() -> target.Target:
    result = _python(target.__file__)
    for line in result.stdout.splitlines():
        if line.startswith(target.ANSWER):
            return target.Target(**json.loads(line.removeprefix(target.ANSWER)))
    cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
    raise BuildError(f"TensorFlow does not import: {cause}")


def packages() -> dict[str, str]:
    """The versions of tensorflow and tf_keras. "" is one by another name, like tensorflow-cpu."""
    result = _python("-c", _LIST_PACKAGES)
    result.check_returncode()
    return json.loads(result.stdout.splitlines()[-1])


def missing_requirements(installed: dict[str, str]) -> list[str]:
    """What pip can add to these `packages` without replacing any."""
    if "tensorflow" not in installed:
        return ["tfra-compat[tensorflow]"]
    if installed["tensorflow"].startswith("2.22.") and "tf_keras" not in installed:
        return ["tf-keras==2.22.*"]
    return []


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if is_hidden_by_pip() else ()
    variables = {name: value for name, value in os.environ.items() if name not in hiding}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
