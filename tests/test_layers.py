"""Imports and includes follow the table of layers in docs/architecture.md."""

import ast
import graphlib
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["benchmarks", "estimator_demos", "gpu", "kernels", "patches", "tfra_compat"]

PRIVATE_MODULE = re.compile(
    r"(tensorflow|tensorflow_estimator|keras|tf_keras)\.(python|core|compiler|src|_\w*[^_\W])\b"
)
TENSORFLOW_HEADER = re.compile(r"(tensorflow|tsl|xla|absl|google|third_party|unsupported|Eigen)/")
MAY_IMPORT_PRIVATE_MODULES = ("tfra_compat/internals.py", "tfra_compat/tf1/")
MAY_USE_THE_LEDGER = ("patches/", "tfra_compat/tf1/")
FOLDERS_WITHOUT_IMPORT_CIRCLES = ["tfra_compat/dynamic_embedding", "tfra_compat/lowering"]


def read_layers():
    """The number of each path's row. A bare file name is in tfra_compat/."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = page.split("\n## Layers\n")[1].split("\n## ")[0]
    return {
        path if "/" in path else f"tfra_compat/{path}": row
        for row, cell in enumerate(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
        for path in re.findall("`(.*?)`", cell)
    }


LAYERS = read_layers()


def layer_of(path):
    path = "tests/" if "/tests/" in path else path
    return LAYERS.get(max(filter(path.startswith, LAYERS), key=len, default=None))


def imports(path, source):
    """Dotted names, also those imported in functions, for type checkers and by `import_module`."""
    package = re.sub("^patches", "tfra_compat/patches", path).split("/")[:-1]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            for each in node.names:
                yield ".".join(filter(None, [*base, node.module, each.name]))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


def file_of(name):
    """The file of ours that a dotted name is defined in, if any."""
    parts = re.sub(r"^tfra_compat\.patches\b", "patches", name).split(".")
    stems = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
    return first_file(stem + end for stem in stems for end in (".py", "/__init__.py"))


def first_file(paths):
    return next((path for path in paths if (ROOT / path).is_file()), None)


def faults(path, source):
    if layer_of(path) is None:
        yield "is in no layer"
        return
    if path.endswith(".py"):
        names = list(imports(path, source))
        files = list(map(file_of, names))
        if not path.startswith(MAY_IMPORT_PRIVATE_MODULES):
            yield from (
                f"imports the private {each}" for each in filter(PRIVATE_MODULE.match, names)
            )
        if "patches/ledger.py" in files and not path.startswith(MAY_USE_THE_LEDGER):
            yield "uses the ledger"
    else:
        names = re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', source, re.MULTILINE)
        files = [first_file([os.path.normpath(f"{path}/../{each}"), each]) for each in names]
        if layer_of(path) > LAYERS["kernels/ops/"]:
            yield from (f"includes {each}" for each in filter(TENSORFLOW_HEADER.match, names))
    for file in filter(None, files):
        if layer_of(file) is not None and layer_of(file) < layer_of(path):
            yield f"reaches up to {file}"


def test_every_source_file_keeps_to_the_layers():
    sources = {
        file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8")
        for folder in FOLDERS
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".cc", ".cu", ".h")
    }
    assert {path.split("/")[0] for path in sources} == set(FOLDERS)
    assert [f"{path} {fault}" for path in sources for fault in faults(path, sources[path])] == []


def import_circle(sources):
    """Some of these files that import each other in a circle, or None."""
    imported = {path: set(map(file_of, imports(path, sources[path]))) for path in sources}
    try:
        graphlib.TopologicalSorter(imported).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_modules_import_each_other_in_a_circle():
    found = [sorted((ROOT / folder).rglob("*.py")) for folder in FOLDERS_WITHOUT_IMPORT_CIRCLES]
    assert all(found)
    sources = {
        file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8")
        for files in found
        for file in files
    }
    assert import_circle(sources) is None


@pytest.mark.parametrize("hiding", ["", "if TYPE_CHECKING: ", "def f(): "])
def test_a_circle_is_seen(hiding):
    sources = {
        "tfra_compat/options.py": "from tfra_compat import records",
        "tfra_compat/records.py": f"{hiding}from .options import Options",
    }
    assert set(import_circle(sources)) == set(sources)


def test_every_layer_exists():
    assert [path for path in LAYERS if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("path", "source", "fault"),
    [
        ("tfra_compat/new.py", "", "is in no layer"),
        ("tfra_compat/lowering/a.py", "def f(): import tfra_compat.serving", "reaches up"),
        ("tfra_compat/lowering/a.py", "from ..patches import report", "reaches up"),
        ("tfra_compat/lowering/a.py", "from tfra_compat import install", "reaches up"),
        ("tfra_compat/lowering/uses/a.py", "from ..keys import buckets", "reaches up"),
        ("tfra_compat/graph/a.py", "from tfra_compat.lowering.core import plans", "reaches up"),
        ("patches/a.py", "importlib.import_module('tfra_compat.tf1')", "reaches up"),
        ("patches/a.py", "from tensorflow import python", "imports the private"),
        ("tfra_compat/cli/a.py", "from tfra_compat.patches.ledger import Set", "uses the ledger"),
        ("kernels/table/a.h", '#include "gpu/tfra_gpu.h"', "reaches up"),
        ("kernels/table/a.h", '#include "../ops/support.h"', "reaches up"),
        ("kernels/ops/a.cc", '#include "kernels/tests/testing.h"', "reaches up"),
        ("gpu/a.cu", "#include <tensorflow/core/framework/op.h>", "includes tensorflow"),
    ],
)
def test_each_kind_of_fault_is_seen(path, source, fault):
    [found] = faults(path, source)
    assert found.startswith(fault)
