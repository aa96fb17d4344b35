"""Runs the library's trial (gpu/trial.h) on each GPU, in a process of its own."""

from __future__ import annotations

import dataclasses
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tfra_compat.cli.checks.child import ANSWER, Child, NoAnswer
from tfra_compat.cli.checks.finding import NOTE, Finding

# Seconds. On a recent card, the driver first has to compile the kernels.
PATIENCE = 180.0
CHECK_DRIVER = "Check NVIDIA's driver with nvidia-smi, and look for Xid errors in dmesg."

_TRIAL = f"""
import ctypes, json, sys
trial = ctypes.CDLL(sys.argv[1]).TfraCompatTryGpu
trial.restype = ctypes.c_char_p
report = trial(int(sys.argv[2])).decode(errors="replace")
print("\\n{ANSWER}" + json.dumps(report), flush=True)
"""


class _Fault(NamedTuple):
    cause: str
    remedy: str


def examine(library: Finding, seen: list[int], tensorflow_version: str) -> Finding:
    """Adds to the finding on the library. `seen` has CUDA's number for each GPU of TensorFlow's."""
    count = f"{len(seen) or 'no'} GPU{'s' if len(seen) > 1 else ''}"
    details, remedies = [f"{library.detail}. TensorFlow sees {count}"], [library.remedy]
    # Where TensorFlow sees none, CUDA can say why.
    tried = (seen or [0]) if library.path else []
    with ThreadPoolExecutor(len(tried) or 1) as pool:
        faults = list(pool.map(functools.partial(_try, library.path or ""), tried))
    for number, fault in zip(tried, faults):
        details.append(
            fault.cause if fault else f"a small table on GPU {number} gives the right rows"
        )
        remedies += [fault.remedy] if fault else []
    if not seen:
        extra = f"'tensorflow[and-cuda]=={tensorflow_version}'"
        remedies.append(f"To see a GPU, TensorFlow needs NVIDIA's driver and {extra}.")
    status = library.status if seen and not any(faults) else NOTE
    return dataclasses.replace(
        library, status=status, detail=_each_once(details), remedy=_each_once(remedies)
    )


def _try(library: str, number: int) -> _Fault | None:
    with Child([sys.executable, "-I", "-S", "-c", _TRIAL, library, str(number)]) as child:
        try:
            report = child.answer(PATIENCE)
        except NoAnswer as fate:
            return _Fault(f"on GPU {number}, {fate}", CHECK_DRIVER)
    cause, _, remedy = report.partition("\n")
    return _Fault(cause, f"{remedy}.") if report else None


def _each_once(lines: list[str]) -> str:
    return "\n".join(dict.fromkeys(filter(None, lines)))
