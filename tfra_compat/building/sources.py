"""The C++ and CUDA sources, as kernels/sources.bzl lists them."""

from __future__ import annotations

import ast
import functools
import hashlib
import shutil
from pathlib import Path

from tfra_compat.building.errors import BuildError

LIST = "kernels/sources.bzl"
NVCC_OPTIONS = "gpu/nvcc_options.txt"
GPU_EXPORTS = "gpu/exports.map"
# Where an installed package has them, from its own folder.
CARRIED = "native/sources"

_PACKAGE = Path(__file__).resolve().parents[1]
_COMPILED = ("TABLE", "CHECKPOINT", "OPS", "REDIS", "GPU", "GPU_DEVICE")
_INCLUDED = ("HEADERS", "STORAGE_HEADERS")


class Sources:
    """The files under `root`, which all paths here are relative to."""

    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            statements = ast.parse((root / LIST).read_bytes()).body
        except OSError as error:
            raise BuildError(f"the op sources are missing. Install again. ({error})") from None
        self._lists: dict[str, list[str]] = {
            ast.unparse(each.targets[0]): ast.literal_eval(each.value)
            for each in statements
            if isinstance(each, ast.Assign)
        }

    @classmethod
    def of_package(cls) -> Sources:
        carried = _PACKAGE / CARRIED
        return cls(carried if carried.is_dir() else _PACKAGE.parent)

    @property
    def is_checkout(self) -> bool:
        return (self.root / "setup.py").exists()

    @property
    def flags(self) -> list[str]:
        return self._lists["FLAGS"]

    def files(self, *lists: str) -> list[str]:
        return sorted({file for name in lists for unit in self.units(name) for file in unit})

    def units(self, name: str) -> list[list[str]]:
        """The files of each pattern in a list."""
        return [self._matching(pattern) for pattern in self._lists[name]]

    def all_files(self) -> list[str]:
        return [*self.files(*_COMPILED, *_INCLUDED), LIST, NVCC_OPTIONS, GPU_EXPORTS]

    @functools.cached_property
    def digest(self) -> str:
        total = hashlib.sha256()
        for name in self.all_files():
            total.update(name.encode() + hashlib.sha256((self.root / name).read_bytes()).digest())
        return total.hexdigest()[:16]

    def copy(self, root: Path) -> Sources:
        for name in self.all_files():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / name, root / name)
        return Sources(root)

    def _matching(self, pattern: str) -> list[str]:
        paths = self.root.glob(pattern)
        # Editors and archives leave hidden files with a source's suffix.
        return sorted(str(path.relative_to(self.root)) for path in paths if path.name[0] != ".")
