"""Compares the export of a swapped table with a static one's: latency, size and memory.

Writing, loading and timing each get a process of their own. Only the writer imports tfra_compat.
With --keep-buckets the table is complete, as after a migration, and becomes an ordinary variable.
The two exports are timed in turns, so that a machine whose speed drifts favours neither.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

_BATCH_SIZES = (1, 512)
_UNSEEN = 0.05
_TURNS, _REQUESTS = 15, 200
_FILL_BYTES = 4 << 20
_MB = 1e6


def _words(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(bytes).astype(object)


def _peak_of(action: Callable[[], object]) -> int:
    """How far the action raises this process's resident memory, in bytes."""

    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text(encoding="ascii")
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", text)[0])

    Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def _write(folder: str, swap: bool, options: argparse.Namespace) -> tuple[int, float]:
    """Trains every word or bucket. Returns the memory and the seconds that exporting takes."""
    import tfra_compat

    if swap:
        tfra_compat.install(strict=True, keep_buckets=options.keep_buckets or None)
    tf.disable_eager_execution()
    words = tf.placeholder(tf.string, [None], "words")
    partitioner = tf.fixed_size_partitioner(options.partitions)
    table = tf.get_variable("table", [options.rows, options.dimension], partitioner=partitioner)
    ids = tf.strings.to_hash_bucket_fast(words, options.rows)
    rows = tf.identity(tf.nn.embedding_lookup(table, ids), "rows")
    scores = tf.identity(tf.layers.dense(tf.layers.dense(rows, 64, tf.nn.relu), 1), "scores")
    step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(rows - 1))
    decisions = [(record.dynamic, record.collision_free) for record in tfra_compat.explain()]
    if decisions != [(swap, swap and not options.keep_buckets)]:
        raise RuntimeError(f"the table is not as asked: {tfra_compat.explain()}")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        count = max(_FILL_BYTES // (4 * options.dimension), 1)
        for start in range(0, options.rows if swap else 0, count):
            numbers = np.arange(start, min(start + count, options.rows))
            session.run(step, {ids: numbers} if options.keep_buckets else {words: _words(numbers)})
        probe = _words(np.linspace(0, options.rows * 1.1, 1000, dtype=np.int64))
        np.savez(f"{folder}.npz", words=probe.astype(bytes), rows=session.run(rows, {words: probe}))
        outputs = {"rows": rows, "scores": scores}
        start_time = time.perf_counter()
        peak = _peak_of(
            lambda: tf.saved_model.simple_save(session, folder, {"words": words}, outputs)
        )
        return peak, time.perf_counter() - start_time


def _open(folder: str) -> Any:
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        tf.saved_model.loader.load(session, ["serve"], folder)
    return session


def _load(folder: str, loader: str) -> int:
    """The memory that loading and a first request take."""
    probe = np.load(f"{folder}.npz")

    def serve() -> None:
        if loader == "v1":
            rows = _open(folder).run("rows:0", {"words:0": probe["words"]})
        else:
            model = tf.saved_model.load_v2(folder)
            rows = model.signatures["serving_default"](tf.constant(probe["words"]))["rows"]
        np.testing.assert_array_equal(rows, probe["rows"])

    return _peak_of(serve)


def _time(folders: list[str], output: str, batch_size: int, rows: int) -> list[float]:
    """The median seconds of a request to each export. No request is sent twice."""
    rng = np.random.default_rng(0)
    sessions = list(map(_open, folders))
    turns: list[list[float]] = [[] for _ in folders]
    for _ in range(_TURNS + 1):
        requests = _words(rng.integers(int(rows / (1 - _UNSEEN)), size=(_REQUESTS, batch_size)))
        for session, medians in zip(sessions, turns):
            seconds = []
            for request in requests:
                start = time.perf_counter()
                session.run(output, {"words:0": request})
                seconds.append(time.perf_counter() - start)
            medians.append(statistics.median(seconds))
    return [statistics.median(medians[1:]) for medians in turns]


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _time_all(folders: list[str], rows: int) -> list[tuple[str, int, float, float]]:
    return [
        (title, size, *_time(folders, output, size, rows))  # type: ignore[misc]
        for title, output in (("lookup alone", "rows:0"), ("with a dense layer", "scores:0"))
        for size in _BATCH_SIZES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--dimension", type=int, default=32)
    parser.add_argument("--partitions", type=int, default=4)
    parser.add_argument("--keep-buckets", action="store_true", help="export a complete table")
    parser.add_argument("--only", choices=["latency", "memory"], help="default: both")
    parser.add_argument("--keep", metavar="FOLDER", help="write the exports here, and keep them")
    options = parser.parse_args()
    if not 1 <= options.partitions <= options.rows or options.dimension < 1:
        parser.error("--dimension must be at least 1, and --partitions from 1 to --rows")

    print(f"\nA table of {options.rows:,} x {options.dimension}, partitions: {options.partitions}")
    with tempfile.TemporaryDirectory(prefix="tfra-compat-serving-") as work:
        static, swapped = (f"{options.keep or work}/{name}" for name in ("static", "swapped"))
        peak, seconds = _apart(_write, swapped, True, options)
        size = sum(each.stat().st_size for each in Path(swapped).rglob("*") if each.is_file())
        print(f"  size on disk       {size / _MB:>8.0f} MB")
        print(f"  writing adds       {peak / _MB:>8.0f} MB, and takes {seconds:.1f} s", flush=True)
        for loader in ("v1", "v2") if options.only != "latency" else ():
            peak = _apart(_load, swapped, loader)
            print(f"  {loader} loading adds    {peak / _MB:>8.0f} MB, {peak / size:.2f}x its size")
        if options.only == "memory":
            return
        _apart(_write, static, False, options)
        print(f"\n  {'microseconds a request':<24}{'batch':>6}{'static':>9}{'swapped':>9}")
        for title, batch, stock, ours in _apart(_time_all, [static, swapped], options.rows):
            print(
                f"  {title:<24}{batch:>6}{stock * 1e6:>9.0f}{ours * 1e6:>9.0f}  {ours / stock:.2f}x"
            )


if __name__ == "__main__":
    main()
