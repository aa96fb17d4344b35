"""Writes tfra_compat/tf1/names/tensorflow_1_15.txt.gz. Run it on a real TensorFlow 1.15.5.

listing.py, beside that file, describes the format.
"""

import ast
import collections
import gzip
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import tensorflow as tf

LISTING = Path(__file__).resolve().parents[2] / "tfra_compat/tf1/names/tensorflow_1_15.txt.gz"
# The packages of tf.contrib whose files are listed too. Of the others, only the top is.
CONTRIB = """data distribute estimator feature_column framework layers learn lookup losses metrics
    opt predictor rnn slim tpu training""".split()
# TensorFlow's tests and build tools, and second copies that a generator wrote.
LEFT_OUT = re.compile(
    r"_test$|_test_|test_base|benchmark|combinations|model_collection|memory_tests|_internal$"
    r"|\.(kernel_tests|examples|test|testing)\.|(keras|tools|estimator)\.api\b"
)
GENERATED = re.compile(r"_eager_fallback$|_swigregister$|_dot_|^_(HAS_DYNAMIC|allowed_symbols)")
SHARED_BY_PYTHON = (int, float, str, bytes, tuple, frozenset, type(None))


def dotted(name):
    return re.sub(r"^tensorflow_core\b", "tensorflow", name)


def import_all():
    root = Path(sys.modules["tensorflow_core"].__file__).parent
    files = [*root.glob("python/**/*.py"), *root.glob("contrib/*/__init__.py")]
    files += [file for each in CONTRIB for file in root.glob(f"contrib/{each}/**/*.py")]
    modules = {}
    for file in sorted({root / "contrib/__init__.py", *files}):
        name = ".".join(["tensorflow", *file.relative_to(root).with_suffix("").parts])
        name = name.replace(".__init__", "")
        if not LEFT_OUT.search(name):
            try:
                modules[name] = importlib.import_module(name)
            except ImportError as error:
                print("cannot import", name, error)
    # Some attributes, such as tf.contrib.summary, are a file of the package of their name.
    for name, each in members(modules["tensorflow.contrib"]).items():
        if isinstance(each, ModuleType) and f"tensorflow.contrib.{name}" in modules:
            modules[f"tensorflow.contrib.{name}"] = each
    return modules


def members(module):
    names = set(dir(module)) | set(vars(module))
    return {
        name: getattr(module, name)
        for name in sorted(names)
        if not name.startswith(("__", "_tf_api", "_tfmw", "_estimator_api", "_keras_api"))
        and not GENERATED.search(name)
        and type(getattr(module, name, None)).__module__ not in ("__future__", "typing")
        and hasattr(module, name)
    }


def public_api(module, path):
    """Each public module's path below `tf`, with its members that are not modules."""
    found = {name: each for name, each in members(module).items() if not name.startswith("_")}
    yield path, {name: each for name, each in found.items() if not isinstance(each, ModuleType)}
    for name, each in found.items():
        is_api = isinstance(each, ModuleType) and re.search(r"\b_?api\b", each.__name__)
        if is_api and name not in ("v1", "v2") and name not in path:
            yield from public_api(each, (*path, name))


def key(name, value):
    """Equal for two bindings of one object."""
    return (name if isinstance(value, SHARED_BY_PYTHON) else "", id(value))


def bound_by(module):
    """For each name that the module's own source binds: 0 by `def` or `class`, 1 otherwise."""
    ranks, nodes = {}, list(ast.parse(Path(module.__file__).read_bytes()).body)
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            ranks[node.name] = 0
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ranks.setdefault(node.id, 1)
        else:
            nodes.extend(ast.iter_child_nodes(node))
    return ranks


def public_paths(api, contents):
    """For each object, its shortest path below `tf`, or else all its paths in tf.contrib."""
    paths = collections.defaultdict(list)
    for group in (api, dict(public_api(tf.compat.v2, ("compat", "v2")))):
        for path in sorted(group, key=len):
            for name, value in group[path].items():
                # A number or a word says nothing of which constant it is.
                if not isinstance(value, SHARED_BY_PYTHON):
                    paths.setdefault(key(name, value), [".".join([*path, name])])
    in_core = set(paths)
    for package in CONTRIB:
        for name, value in contents[f"tensorflow.contrib.{package}"].items():
            if key(name, value) not in in_core:
                paths[key(name, value)].append(f"contrib.{package}.{name}")
    return paths


class Origins:
    """Finds the module and the name under which an object was made."""

    def __init__(self, modules, contents, paths):
        self._contents, self._paths, self._homes = contents, paths, {}
        self._ranks = {name: bound_by(module) for name, module in modules.items()}
        for rank in (0, 1):
            for module in sorted(modules, key=lambda each: ".contrib" in each):
                for name, value in contents[module].items():
                    if self._ranks[module].get(name) == rank:
                        self._homes.setdefault(key(name, value), (module, name))

    def of(self, module, name, value):
        """None for what is not TensorFlow's, and for a package's own files."""
        if isinstance(value, ModuleType):
            parent, _, last = dotted(value.__name__).rpartition(".")
            is_listed = parent.startswith("tensorflow") and not name.startswith("_")
            is_file = parent == module or module == "tensorflow.contrib"
            return (parent, f"{last}/") if is_listed and not (is_file and name == last) else None
        if isinstance(value, SHARED_BY_PYTHON) and name in self._ranks.get(module, [name]):
            return module, name
        if inspect.isclass(value) or inspect.isroutine(value):
            home, own_name = dotted(getattr(value, "__module__", None) or ""), value.__name__
            if home and "tensorflow" not in home and not self._paths[key(name, value)]:
                return None
            # TensorFlow mirrors the files of Estimator's package.
            mirror = home.replace("tensorflow_estimator", "tensorflow")
            if mirror != home and self._contents.get(mirror, {}).get(own_name) is value:
                return mirror, own_name
            is_outside = home.startswith(("tensorflow_estimator", "tensorflow.core"))
            if is_outside and getattr(sys.modules.get(home), own_name, None) is value:
                return home, own_name
        return self._homes.get(key(name, value), None if name[0] == "_" else (module, name))


def main():
    assert tf.__version__ == "1.15.5"
    modules = import_all()
    contents = {name: members(module) for name, module in modules.items()}
    api = dict(public_api(tf, ()))
    paths = public_paths(api, contents)
    origins = Origins(modules, contents, paths)
    contents.update({".".join(["tensorflow", *path]): api[path] for path in api})

    lines = []
    for module in sorted(contents):
        by_home = collections.defaultdict(list)
        for name, value in contents[module].items():
            home, own_name = origins.of(module, name, value) or (None, None)
            if (home, own_name) == (module, name):
                by_home["."].append(":".join([name, *paths[key(name, value)]]))
            elif home:
                by_home[home].append(
                    own_name if name == own_name.rstrip("/") else f"{name}={own_name}"
                )
        lines += [module, *(" ".join(["", home, *by_home[home]]) for home in sorted(by_home))]
    with gzip.GzipFile(LISTING, "wb", mtime=0) as file:
        file.write("\n".join(lines).encode())


if __name__ == "__main__":
    main()
