"""The environment that pip is installing the package into, seen from inside a build.

A child process looks at it, so that the ops compile against the user's own TensorFlow and no second
one has to be installed. pip hides it in one of two ways:

- With two variables, while it runs the build with the user's interpreter. The child goes without.
- With `venv-isolation`, in a virtual environment of its own. From Python 3.11 on, that records the
  interpreter that made it, and the child is started with that one.

Other installers leave no such trace, and may use one build for many environments.
"""

from __future__ import annotations

import json
import os
import re
import site
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tfra_compat.building import releases, target
from tfra_compat.building.errors import BuildError

_LIST_PACKAGES = """
import importlib.metadata, importlib.util, json
found = {}
for name in ("tensorflow", "tensorflow-cpu", "tf_keras", "numpy"):
    spec = importlib.util.find_spec(name.partition("-")[0])
    # An uninstall can leave an empty folder, which has no origin.
    if spec and spec.origin:
        try: found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError: found[name] = ""
print(json.dumps(found))
"""


def is_hidden_by_pip() -> bool:
    return _is_hidden_by_variables() or _maker_of_pips_venv() is not None


def tensorflow() -> target.Target:
    result = _python(target.__file__)
    for line in result.stdout.splitlines():
        if line.startswith(target.ANSWER):
            return target.Target(**json.loads(line.removeprefix(target.ANSWER)))
    cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
    raise BuildError(f"TensorFlow does not import: {cause}")


def packages() -> dict[str, str]:
    """The versions of those that matter. "" is one that was installed under another name."""
    result = _python("-c", _LIST_PACKAGES)
    result.check_returncode()
    return json.loads(result.stdout.splitlines()[-1])


def refusal(installed: dict[str, str]) -> str | None:
    version = installed.get("tensorflow") or installed.get("tensorflow-cpu")
    return releases.refusal(version) if version else None


def missing_requirements(installed: dict[str, str]) -> list[str]:
    """What pip can add to these `packages` without replacing any."""
    if "tensorflow" not in installed:
        return ["tfra-compat[tensorflow]"]
    # tf-keras requires `tensorflow`, which would overwrite one of another name.
    if not (version := installed["tensorflow"]) or "tf_keras" in installed:
        return []
    if releases.LAST_WITH_ESTIMATOR < releases.release_of(version) <= releases.NEWEST:
        return [releases.keras_2_requirement(version)]
    return []


def pins(installed: dict[str, str], extras: Iterable[str]) -> list[str]:
    """Has each extra keep these `packages`, where pip would upgrade them to suit its own."""
    kept = [f"{name}=={installed[name]}" for name in ("numpy", "tensorflow") if installed.get(name)]
    return [f'{each}; extra == "{extra}"' for extra in extras for each in kept]


def _is_hidden_by_variables() -> bool:
    visible = {os.path.realpath(path) for path in sys.path}
    own = {os.path.realpath(path) for path in site.getsitepackages()}
    return "PYTHONNOUSERSITE" in os.environ and visible.isdisjoint(own)


def _maker_of_pips_venv() -> str | None:
    settings = Path(sys.prefix, "pyvenv.cfg")
    if not settings.parent.name.startswith("pip-build-env-") or not settings.exists():
        return None
    found = re.search(r"^command = (.+?) -m venv ", settings.read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE") if _is_hidden_by_variables() else ()
    variables = {name: value for name, value in os.environ.items() if name not in hiding}
    command = [_maker_of_pips_venv() or sys.executable, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
