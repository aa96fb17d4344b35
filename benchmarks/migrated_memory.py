"""The resident memory of a table that comes from a static checkpoint, beside stock TensorFlow's.

Each figure is from a process of its own, less what that process took before the restore.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.contenders import Static, Swapped

_SHAPE = (1_000_000, 16)
_FEW = 1000
_STEPS = 20
_STOCK_BYTES = 3 * 4 * _SHAPE[0] * _SHAPE[1]


class _Job:
    def __init__(self, contender: Static) -> None:
        tf.disable_eager_execution()
        tf.reset_default_graph()
        self._ids = tf.placeholder(tf.int64, [None])
        loss = tf.reduce_sum(tf.square(contender.embed("table", _SHAPE, self._ids) - 1))
        self._step = tf.train.AdamOptimizer().minimize(loss)
        self.initializer = tf.global_variables_initializer()
        self.saver = tf.train.Saver()
        contender.check(tf.get_default_graph())
        self.session = tf.Session()

    def train(self, rows: int, steps: int) -> None:
        ids = np.arange(0, _SHAPE[0], _SHAPE[0] // rows)
        for _ in range(steps):
            self.session.run(self._step, {self._ids: ids})


def _write_static(folder: str) -> None:
    job = _Job(Static())
    job.session.run(job.initializer)
    for name, rows in (("few", _FEW), ("all", _SHAPE[0])):
        job.train(rows, 2)
        job.saver.save(job.session, f"{folder}/{name}")


def _status(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


def _measure(contender: Callable[[], Static], source: str, target: str) -> list[float]:
    """Bytes once restored, at the peak of the restore and after training, and its seconds."""
    job = _Job(contender())
    job.session.run(tf.no_op())
    # Resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    idle, start = _status("RssAnon"), time.perf_counter()
    idle_with_code = _status("VmRSS")
    job.saver.restore(job.session, source)
    seconds, restored = time.perf_counter() - start, _status("RssAnon") - idle
    peak = _status("VmHWM") - idle_with_code
    job.train(_FEW, _STEPS)
    trained = _status("RssAnon") - idle
    if target:
        job.saver.save(job.session, target)
    return [restored, peak, trained, seconds]


def _drop_untouched(source: str, target: str) -> None:
    from tfra_compat.cli import main as command

    if command(["convert", source, target, "--to", "dynamic", "--drop-untouched"]):
        raise RuntimeError("the conversion failed")


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="tfra-compat-migrated-") as folder:
        _in_a_new_process(_write_static, folder)
        # With the most that the table may take of stock's size: once restored, and after training.
        cases = [
            ("stock", Static, "few", "", np.inf, np.inf),
            (f"{_FEW:,} rows trained", Swapped, "few", "again", 0.45, 0.45),
            ("  from its own checkpoint", Swapped, "again", "", 0.45, 0.45),
            ("all rows trained", Swapped, "all", "", 1.05, np.inf),
            ("untouched rows dropped", Swapped, "dropped/few", "", 0.1, 0.1),
        ]
        print(
            f"\n{_SHAPE[0]:,} x {_SHAPE[1]} under Adam, {_STOCK_BYTES / 1e6:.0f} MB of floats\n"
            f"  {'MB':<26}{'restored':>10}{'its peak':>10}{'trained':>10}{'seconds':>10}"
        )
        too_large = []
        for name, contender, source, target, most, most_later in cases:
            if source == "dropped/few":
                _in_a_new_process(_drop_untouched, f"{folder}/few", f"{folder}/dropped")
            restored, peak, trained, seconds = _in_a_new_process(
                _measure, contender, f"{folder}/{source}", target and f"{folder}/{target}"
            )
            sizes = "".join(f"{each / 1e6:10.0f}" for each in (restored, peak, trained))
            print(f"  {name:<26}{sizes}{seconds:10.2f}", flush=True)
            if restored > most * _STOCK_BYTES or trained > most_later * _STOCK_BYTES:
                too_large.append(name.strip())
    if too_large:
        sys.exit(f"error: these take too much memory: {', '.join(too_large)}")


if __name__ == "__main__":
    main()
