"""The aliases that NumPy had in the days of TensorFlow 1.15, such as `np.float`."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np

from tfra_compat.patches import ledger

_GROUP = "tf1 numpy"

# Those that NumPy 2 removed, and their other names.
_RENAMED = """Inf=inf Infinity=inf NAN=nan NaN=nan PINF=inf infty=inf cfloat=complex128
    complex_=complex128 float_=float64 longfloat=longdouble string_=bytes_ unicode_=str_ bool8=bool_
    alltrue=all cumproduct=cumprod product=prod round_=round row_stack=vstack sometrue=any
    mat=asmatrix trapz=trapezoid typeDict=sctypeDict"""


def install(undo: ExitStack) -> None:
    aliases = {
        **{each.__name__: each for each in (bool, complex, float, int, object, str)},
        "long": int,
        "unicode": str,
        "NINF": -np.inf,
        "asscalar": lambda a: a.item(),
    }
    present = vars(np)
    for old, new in (pair.split("=") for pair in _RENAMED.split()):
        if new in present:
            aliases[old] = present[new]
    missing = [ledger.Set(np, name, aliases[name]) for name in aliases if name not in present]
    ledger.apply(_GROUP, missing)
    undo.callback(ledger.undo, _GROUP)
