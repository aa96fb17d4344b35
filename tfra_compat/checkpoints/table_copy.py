"""The fetched value of a table that an array cannot hold, or holds only at great cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfra_compat.checkpoints.partitions import scratch_session
from tfra_compat.native import ops


class TableCopy(np.lib.mixins.NDArrayOperatorsMixin):
    """One variable of a table, as it was when it was fetched. It can be assigned to a table.

    It is no ndarray, so that nothing can take its bytes for the rows. Any use of its numbers first
    turns it into the array of the declared rows, or raises if that would drop a key.
    """

    def __init__(
        self,
        table: str,
        shape: tuple[int, ...],
        packed: np.ndarray,
        refusal: Callable[[], Exception] | None,
    ) -> None:
        self.shape = shape
        self._table, self._refusal = table, refusal
        self._value, self._is_packed = packed, True

    @property
    def packed(self) -> np.ndarray | None:
        """As kernels/ops/column_copy.h has it. None once there is an array, which may be edited."""
        return self._value if self._is_packed else None

    def _rows(self) -> np.ndarray:
        if self._refusal:
            raise self._refusal()
        if self._is_packed:
            with scratch_session() as session:
                fed = tf.placeholder(self._value.dtype)
                rows = ops.tfra_compat_rows_of_copy(fed, self._table)
                self._value, self._is_packed = session.run(rows, {fed: self._value}), False
        return self._value

    def copy(self, order: Any = "C") -> TableCopy | np.ndarray:
        if not self._is_packed:
            return self._value.copy(order)
        return TableCopy(self._table, self.shape, self._value, self._refusal)

    def __copy__(self) -> TableCopy | np.ndarray:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> TableCopy | np.ndarray:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Whoever reads the pickle expects an array, and may not have this package."""
        return self._rows().__reduce_ex__(protocol)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self._rows(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_unpacked, kwargs["out"]))
        return getattr(ufunc, method)(*map(_unpacked, inputs), **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Also `dtype`, so that Keras fails before it adds a variable of zeros to an HDF5 file."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self._rows(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._rows()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._rows()[index] = value

    def __bool__(self) -> bool:
        return bool(self._rows())

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        if not self._is_packed:
            return repr(self._value)
        return f"<tfra_compat: a copy of the table '{self._table}', declared as {self.shape}>"


def _unpacked(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, TableCopy) else value
