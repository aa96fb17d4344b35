"""Times lookups and training steps on tables in Redis, beside TFRA's, on a server of its own.

In a trial, each contender is a fresh process on a fresh server. They take turns at short passes, so
that all meet the same changes in the machine's speed. No batch is used twice, because a cache would
hold all of it.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE
from typing import Any, NamedTuple, NoReturn

import numpy as np

_ROOT = Path(__file__).resolve().parent.parent
_HOST, _ROWS, _PASSES, _ZIPF_WARM_UP = "127.0.0.1", 1_000_000, 7, 200
_KINDS, _ANSWER = ("lookup", "step"), "milliseconds: "


class Workload(NamedTuple):
    tables: int
    dimension: int
    batch_size: int
    zipf: bool

    def __str__(self) -> str:
        ids = f"{self.batch_size:,} {'Zipf' if self.zipf else 'uniform'} ids"
        return f"{self.tables} x (1M x {self.dimension}), batches of {ids}, Adagrad"

    def batches(self, random: np.random.Generator, count: int) -> np.ndarray:
        shape = (count, self.tables, self.batch_size)
        ranks = random.zipf(1.1, shape) if self.zipf else random.integers(_ROWS, size=shape)
        return np.random.default_rng(0).permutation(_ROWS)[ranks % _ROWS]

    def warm_up(self, random: np.random.Generator) -> np.ndarray:
        """Gives every uniform id a row. Zipf ids keep bringing new ones."""
        if self.zipf:
            return self.batches(random, _ZIPF_WARM_UP)
        shape = (_ROWS // self.batch_size + 1, self.tables, self.batch_size)
        return np.resize(random.permutation(_ROWS), shape)


WORKLOADS = {"big": Workload(1, 32, 16_384, False), "ctr": Workload(26, 16, 1024, True)}

# Gives, for a table's name and its ids, the rows to train through and the rows only to read.
Embed = Callable[[str, Any], tuple[Any, Any]]


def _ours(
    port: int, dimension: int, initializer: Any, folder: str, settings: str = ""
) -> tuple[Embed, Any]:
    import tensorflow.compat.v1 as tf

    import tfra_compat

    options = tfra_compat.TableOptions(storage=f"redis://{_HOST}:{port}?timeout_ms=60000{settings}")
    tfra_compat.install(tables={"": options}, strict=True)

    def embed(name: str, ids: Any) -> tuple[Any, Any]:
        table = tf.get_variable(name, (_ROWS, dimension), initializer=initializer)
        rows = tf.nn.embedding_lookup(table, ids)
        return rows, rows

    return embed, lambda optimizer: optimizer


def _tfra(port: int, dimension: int, initializer: Any, folder: str) -> tuple[Embed, Any]:
    import tensorflow.compat.v1 as tf
    from tensorflow_recommenders_addons import dynamic_embedding as de

    settings = {
        "redis_connection_mode": 2,
        "redis_host_ip": [_HOST],
        "redis_host_port": [port],
        "redis_connect_timeout": 60_000,
        "redis_socket_timeout": 60_000,
        "model_lib_abs_dir": folder,
    }
    (path := Path(folder, "tfra.json")).write_text(json.dumps(settings))
    creator = de.RedisTableCreator(de.RedisTableConfig(redis_config_abs_dir=str(path)))

    def embed(name: str, ids: Any) -> tuple[Any, Any]:
        table = de.get_variable(name, dim=dimension, initializer=initializer, kv_creator=creator)
        # Its fastest read: distinct ids, and no copy into a trainable variable.
        distinct, places = tf.unique(ids)
        trained = de.embedding_lookup_unique(table, ids, name=f"{name}_lookup")
        return trained, tf.gather(table.lookup(distinct), places)

    return embed, de.DynamicEmbeddingOptimizer


CONTENDERS: dict[str, Callable[..., tuple[Embed, Any]]] = {
    "tfra": _tfra,
    "tfra_compat": _ours,
    "no cache": functools.partial(_ours, settings="&cache_mb=0"),
}


def _measure(contender: str, workload: Workload, steps: int, port: int, folder: str) -> None:
    """Warms up, and then times a pass for each line of input, which names its kind."""
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    random = np.random.default_rng(1)
    warm_up = workload.warm_up(random)
    initializer = tf.random_uniform_initializer(-0.05, 0.05)
    embed, adapt = CONTENDERS[contender](port, workload.dimension, initializer, folder)
    ids = tf.placeholder(tf.int64, warm_up.shape[1:])
    trained, read = zip(*(embed(f"table_{i}", each) for i, each in enumerate(tf.unstack(ids))))
    loss, loss_read = (tf.reduce_sum(tf.square(tf.stack(rows) - 1)) for rows in (trained, read))
    train = adapt(tf.train.AdagradOptimizer(0.05)).minimize(loss)
    with tf.Session() as session:

        def one_pass(fetch: Any, batches: np.ndarray) -> None:
            start = time.perf_counter()
            for batch in batches:
                session.run(fetch, {ids: batch})
            print(f"{_ANSWER}{1000 * (time.perf_counter() - start) / len(batches)}", flush=True)

        fetches = {"lookup": tf.group(*read), "step": train}
        session.run(tf.global_variables_initializer())
        before, _ = session.run([loss_read, fetches["lookup"]], {ids: warm_up[0]})
        one_pass(train, warm_up)
        for kind in sys.stdin:
            one_pass(fetches[kind.strip()], workload.batches(random, steps))
        if not session.run(loss_read, {ids: warm_up[0]}) < before:
            raise RuntimeError("the model did not learn")


@contextlib.contextmanager
def _server(program: str, folder: str) -> Iterator[int]:
    # A bound socket that does not listen keeps the port for Redis.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_HOST, 0))
        port = holder.getsockname()[1]
        command = [program, "--bind", _HOST, "--port", str(port), "--save", ""]
        with subprocess.Popen(command, cwd=folder, stdout=PIPE, text=True) as process:
            try:
                if not any("Ready to accept" in line for line in process.stdout or ()):
                    sys.exit(f"{program} did not start")
                yield port
            finally:
                process.kill()


@contextlib.contextmanager
def _started(
    arguments: argparse.Namespace, workload: str, contender: str
) -> Iterator[Callable[[str], float]]:
    """Gives a function that times one pass of a kind."""
    python = arguments.tfra_python if contender == "tfra" else sys.executable
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        port = stack.enter_context(_server(arguments.server, folder))
        log = stack.enter_context(open(Path(folder, "log"), "w"))
        command = [python, "-m", "benchmarks.redis_tables", f"--steps={arguments.steps}"]
        command += ["--trial", contender, workload, str(port), folder]
        process = stack.enter_context(
            subprocess.Popen(command, cwd=_ROOT, stdin=PIPE, stdout=PIPE, stderr=log, text=True)
        )

        def fail() -> NoReturn:
            sys.exit(f"{contender} failed on {workload}:\n{Path(log.name).read_text()[-3000:]}")

        def answer() -> float:
            for line in process.stdout or ():
                if line.startswith(_ANSWER):
                    return float(line.removeprefix(_ANSWER))
            fail()

        def one_pass(kind: str) -> float:
            print(kind, file=process.stdin, flush=True)
            return answer()

        answer()
        yield one_pass
        process.communicate()
        if process.returncode != 0:
            fail()


def _times(arguments: argparse.Namespace, workload: str) -> dict[tuple[str, str], list[float]]:
    """Those of all passes, by kind and contender."""
    times = collections.defaultdict(list)
    for _ in range(arguments.rounds):
        with contextlib.ExitStack() as stack:
            passes = {
                name: stack.enter_context(_started(arguments, workload, name))
                for name in CONTENDERS
            }
            for kind, number in itertools.product(_KINDS, range(_PASSES)):
                for name in sorted(CONTENDERS, reverse=number % 2 == 1):
                    times[kind, name].append(passes[name](kind))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.redis_tables", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=20, help="batches in a pass")
    parser.add_argument("--rounds", type=int, default=2, help="trials of each contender")
    parser.add_argument("--server", default=str(_ROOT / ".venv-redis/bin/redis-server"))
    parser.add_argument("--tfra-python", default=str(_ROOT / ".venv-tfra/bin/python"))
    parser.add_argument("--trial", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    if arguments.trial:
        contender, workload, port, folder = arguments.trial
        return _measure(contender, WORKLOADS[workload], arguments.steps, int(port), folder)
    for program in (arguments.server, arguments.tfra_python):
        if shutil.which(program) is None:
            parser.error(f"no program at {program!r}; `make bench-redis` installs one")

    for workload in arguments.workloads:
        print(f"{workload}: {WORKLOADS[workload]}", flush=True)
        measured = _times(arguments, workload)
        for kind in _KINDS:
            times = {name: statistics.median(measured[kind, name]) for name in CONTENDERS}
            cells = (
                f"{name} {ms:6.2f} ms ({times['tfra'] / ms:.2f}x)" for name, ms in times.items()
            )
            print(f"  {kind:<6}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
