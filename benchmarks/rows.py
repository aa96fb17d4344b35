"""Time and peak memory of `tfra-compat rows`, for a tenth of a table's string ids and for all."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time

_DIMENSION = 16
_BATCH_SIZE = 100_000
# By how much ten times the ids may raise the peak.
_GROWTH_LIMIT = 1.5


def _train(folder: str, count: int) -> None:
    import tensorflow.compat.v1 as tf

    import tfra_compat

    tfra_compat.install()
    with tf.Graph().as_default(), tf.Session() as session:
        first = tf.placeholder(tf.int64, [])
        users = "user-" + tf.as_string(first + tf.range(_BATCH_SIZE, dtype=tf.int64))
        table = tf.get_variable("users", [100_000, _DIMENSION])
        rows = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(users, 100_000))
        step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.nn.l2_loss(rows))
        saver = tf.train.Saver()
        session.run(tf.global_variables_initializer())
        for start in range(0, count, _BATCH_SIZE):
            session.run(step, {first: start})
        saver.save(session, os.path.join(folder, "model.ckpt"))


def _dump(folder: str, count: int) -> int:
    """Returns the peak, in bytes."""
    ids, out = (os.path.join(folder, f"{count}.{each}") for each in ("txt", "npz"))
    with open(ids, "w") as file:
        file.writelines(f"user-{each}\n" for each in range(count))
    arguments = ["-m", "tfra_compat", "rows", folder, "--table=users", "--ids", ids, "--out", out]
    start = time.perf_counter()
    child = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit("the command failed")
    seconds, peak = time.perf_counter() - start, usage.ru_maxrss * 1024
    print(f"{count:,} ids: {seconds:.1f} s, peak {peak / 1e6:,.0f} MB", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=10_000_000)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return _train(arguments.train, arguments.ids)
    with tempfile.TemporaryDirectory() as folder:
        training = ["-m", "benchmarks.rows", f"--ids={arguments.ids}", f"--train={folder}"]
        subprocess.run([sys.executable, *training], check=True)
        few, many = (_dump(folder, count) for count in (arguments.ids // 10, arguments.ids))
    if many > _GROWTH_LIMIT * few:
        sys.exit(f"the peak grew by more than {_GROWTH_LIMIT} times")


if __name__ == "__main__":
    main()
